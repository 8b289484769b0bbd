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
constexpr int kSegment = 16 * kPage;           // keys in one softmax; segments may run on different threads

enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid, kTanh, kExp, kSoftplus, kHeavyTail, kGelu };

// Rows of floats, `stride` floats apart.
struct Rows {
  float* data;
  Index count, width, stride;
};

// What a 32-bit word holds: one fp32 number, the bf16 numbers of two consecutive inputs, or four int8 numbers.
enum class Form { kFloats, kPairs, kBytes };

constexpr int kSpread = 64;        // inputs that are mixed before they are rounded to bytes
constexpr int kSpreadSteps = kSpread / 4;
constexpr int kMostTileRows = 16;  // that any set reads at once, so rounded rows need that much room after them

// Weights as [panel][block][strip][step][lane] of words. A block of bytes is its kPanel scales, then
// [spread][strip][step][lane].
struct Packed {
  const uint32_t* words;
  const float* bias;  // padded to whole panels, or null
  Index inputs, outputs;
  Index steps;  // words per output
  Form form;
};

// out = residual + activation(x·weight) ⊙ (x·up); `residual.data` and `up` may be null.
struct Product {
  Rows x, residual, out;
  const Packed* weight;
  const Packed* up;
  Activation activation;
  Form form;  // of x
};

// out += a·b, where a[row][step] is at row · row_stride + step · step_stride.
struct PlainProduct {
  const float* a;
  Index row_stride, step_stride;
  Rows b, out;
};

// A page holds, for each key/value head, keys as [strip of channels][strip of tokens][channel][lane = token], then
// values as [strip of channels][token][lane = channel].
struct Query {
  float* const* pages;   // of the row's path
  Index oldest, newest;  // depths of the keys that it sees
};

struct Attention {
  Rows q, out;
  const Query* queries;
  Index group;  // query heads per key/value head
  Index head_dim;
  Index padded_dim;  // head_dim in whole strips
  float scale;
};

// The queries of some rows that share a key/value head.
struct Batch {
  Index first_row, rows, kv_head;
};

// Per head and token: S ← decay · S + k ⊗ u, then out = Sᵀq + skip · v. The rule decides u.
enum class Rule {
  kPlain,      // u = strength · v
  kDelta,      // u = strength · (v − decay · Sᵀk)
  kTrapezoid,  // as kPlain, and S also gains carry · k ⊗ v of the token before
};

// A head's state is S, in an order private to the kernel set; with kTrapezoid, the last k and v follow.
struct Scan {
  Rule rule;
  Rows q, k, v, out;
  Rows decay, strength, carry;  // one column per head
  const float* skip;            // one per head, or null
  Index group;                  // heads that share a q and a k
  Index key_dim, value_dim;
  Index padded_dim;  // value_dim in whole strips
};

// Per head and token: φ ← φ + π · step · speeds, then adjacent pairs of q + bias and k + bias turn by φ.
// A head's state is φ, in whole strips. `out` holds all heads' q, then all heads' k.
struct Turn {
  Rows q, k, out;
  Rows step, speeds;  // one column per head; one per pair
  const float *q_bias, *k_bias;
  Index group, dim;
};

// The kernels that gain from instructions for narrow numbers.
struct Products {
  // Scratch: (kBlock + 2 · rows) · kPanel floats. `next_panel` is only a hint for prefetching.
  void (*product)(const Product&, Index first_row, Index rows, Index panel, Index next_panel, float* scratch);
  Form bf16_form;  // kPairs if the set multiplies them directly
  void (*round_bf16)(const float* x, Index width, float* out);
  // Writes 16 words for each kSpread inputs, or part of them; then, for each block, its scale and −128 × its sum.
  void (*round_bytes)(const float* x, Index width, float* out);
  // Multiply-adds in registers; returns the operations done.
  double (*peak)(Index rounds, Form);
};

struct Kernels {
  void (*plain_product)(const PlainProduct&, Index first_row, Index rows, Index panel);
  // The steps of attention. For each query, `q` holds padded_dim floats, and a part 2 · kLanes more.
  void (*gather_queries)(const Attention&, Batch, float* q);
  void (*attend_segment)(const Attention&, Batch, Index segment, const float* q, float* part);
  void (*merge_segment)(const Attention&, Batch, float* part, float* earlier_parts);
  void (*scatter_outputs)(const Attention&, Batch, float* all_parts);
  // Both advance one head's state, in place, over consecutive tokens of a path.
  void (*scan)(const Scan&, Index head, Index first_row, Index rows, float* state);
  void (*turn)(const Turn&, Index head, Index first_row, Index rows, float* state);
  // `inputs` are the rows under the taps, oldest first; `weights` is [tap][channel]; `bias` may be null.
  void (*convolve)(const float* const* inputs, const float* weights, const float* bias, Index taps, Index width,
                   Activation, float* out);
  void (*rms_norm)(const float* x, const float* weight, Index width, float epsilon, float offset, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, Index width, float epsilon, float* out);
  void (*rope_angles)(float position, const float* frequencies, Index pairs, float scale, float* out);
  void (*rope)(const float* x, const float* angles, Index pairs, Index head_dim, Index width, float* out);
  // out = activation(x) ⊙ factor; `factor` may be null.
  void (*gate)(const float* x, const float* factor, Index width, Activation, float* out);
  void (*log_softmax)(const float* x, Index width, float* out);
  // Sums a multiple of 256 floats as fast as memory gives them.
  float (*read_through)(const float* x, Index count);
};

}  // namespace umbel
