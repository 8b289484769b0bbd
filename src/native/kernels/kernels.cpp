// Compiled once per instruction set, with UMBEL_SET naming it.
#include "attention.h"
#include "plain.h"
#include "product.h"
#include "recurrent.h"
#include "rowwise.h"

#define UMBEL_QUOTE_(name) #name
#define UMBEL_QUOTE(name) UMBEL_QUOTE_(name)

namespace umbel::sets {

extern const Kernels UMBEL_SET = {
    .name = UMBEL_QUOTE(UMBEL_SET),
    .product = product,
    .plain_product = plain_product,
    .attention = attention,
    .scan = scan,
    .turn = turn,
    .convolve = convolve,
    .round_bf16 = round_bf16,
    .round_pairs = kHasPairProducts ? round_pairs : nullptr,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rope_angles = rope_angles,
    .rope = rope,
    .gate = gate,
    .log_softmax = log_softmax,
    .peak = peak,
};

}  // namespace umbel::sets
