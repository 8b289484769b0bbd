// What a kernel set offers. Plain data only: this header is compiled with every set's flags.
//
// The rule behind every kernel: an output is reduced in an order fixed by the weights' shapes and
// the token's depth. How rows and columns are split into tiles and tasks never changes a bit.
#pragma once

#include <stdint.h>

namespace umbel {

using Index = int64_t;

constexpr int kLanes = 16;                     // columns of a strip; lanes of every horizontal sum
constexpr int kPanelStrips = 4;
constexpr int kPanel = kPanelStrips * kLanes;  // output columns of one task
constexpr int kBlock = 128;                    // inputs summed in one chain before joining the total
constexpr int kTileRows = 6;
constexpr int kPage = kPanel;                  // tokens in a page of keys and values

enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid, kTanh };

// Rows of floats, `stride` floats apart.
struct Rows {
  float* data;
  Index count, width, stride;
};

// Weights as [panel][block][strip][step][lane] of 32-bit words. A word is one fp32 weight or, if
// `paired`, the bf16 weights of two consecutive inputs.
struct Packed {
  const uint32_t* words;
  const float* bias;  // padded to whole panels, or null
  Index inputs, outputs;
  Index steps;  // words per output
  bool paired;
};

// out = residual + activation(x·weight) ⊙ (x·up); `residual.data` and `up` may be null.
struct Product {
  Rows x, residual, out;
  const Packed* weight;
  const Packed* up;
  Activation activation;
  bool x_paired;  // x went through `round_pairs`
};

// A page holds, for each key/value head, keys as [strip][channel][lane = token], then values as
// [strip][token][lane = channel].
struct Query {
  float* const* pages;  // of the row's path
  Index depth;
};

struct Attention {
  Rows q, out;
  const Query* queries;
  Index group;  // query heads per key/value head
  Index head_dim;
  Index padded_dim;  // head_dim in whole strips
  Index window;      // 0: the whole path
  float scale;
};

struct Kernels {
  const char* name;
  // Scratch: (kBlock + 2 · rows) · kPanel floats. `next_panel` is only a hint for prefetching.
  void (*product)(const Product&, Index first_row, Index rows, Index panel, Index next_panel, float* scratch);
  // Scratch: rows · group · (2 · padded_dim + 2 · kLanes) + kTileRows · kPage floats.
  void (*attention)(const Attention&, Index first_row, Index rows, Index kv_head, float* scratch);
  void (*round_bf16)(const float* x, Index width, float* out);
  // Null unless the set multiplies bf16 pairs directly. Writes ceil(width / 2) words.
  void (*round_pairs)(const float* x, Index width, float* out);
  void (*rms_norm)(const float* x, const float* weight, Index width, float epsilon, float* out);
  void (*rope_angles)(float position, const float* frequencies, Index pairs, float scale, float* out);
  void (*rope)(const float* x, const float* angles, Index pairs, Index head_dim, float* out);
  // out = activation(x) ⊙ factor; `factor` may be null.
  void (*gate)(const float* x, const float* factor, Index width, Activation, float* out);
  void (*log_softmax)(const float* x, Index width, float* out);
  // Multiply-adds in registers; returns the operations done.
  double (*peak)(Index rounds, bool bf16);
};

}  // namespace umbel
