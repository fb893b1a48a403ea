// What the processor can do.
#pragma once

#include <vector>

namespace msd {

struct IsaLevel {
  const char *name;
  bool supported;
};

// Every level that is built for this architecture, lowest first.
std::vector<IsaLevel> isa_levels();

// Whether a core can add two vectors of floats in the cycle in which it multiplies two more.
bool has_separate_adders();

}  // namespace msd
