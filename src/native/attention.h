// Splits attention into tasks.
#pragma once

#include "cpu.h"

namespace umbel {

void run_attention(Cpu& cpu, const Attention& job, Index kv_heads);

}  // namespace umbel
