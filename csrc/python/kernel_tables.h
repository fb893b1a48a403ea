// The built-in kernels of every source file and ISA level.
#pragma once

#include <vector>

#include "ms_dispatch/kernel.h"

namespace msd {

struct KernelTable {
  const char *source;
  const char *level;
  const MsdKernel *kernels;  // ends with one that has no name
};

std::vector<KernelTable> kernel_tables();

}  // namespace msd
