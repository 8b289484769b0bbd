// The instruction sets, and which of them this machine can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace umbel {

struct Set {
  const char* name;
  const Kernels& kernels;
  const Products& products;
};

// Best first. AMX is among them only `with_untried`, because no hardware or emulator has run it.
std::vector<std::string> instruction_sets(bool with_untried);

// Also knows the emulated sets, which are for tests.
Set set_named(const std::string& name);

}  // namespace umbel
