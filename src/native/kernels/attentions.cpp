// The table of attention in bf16 and int8.
// It is compiled once for each instruction set that does them in its own way, with UMBEL_SET naming the set.
#include <type_traits>

#include "rounded_attention.h"

namespace umbel::attentions {

extern const RoundedAttentions UMBEL_SET = {
    .bf16 = rounded_attention<std::conditional_t<kHasBf16Products, Bf16Pages, WideBf16Pages>>(),
    .int8 = rounded_attention<Int8Pages>(),
};

}  // namespace umbel::attentions
