// Kernels that call code which knows nothing of the kernel ABI. ms_dispatch/foreign lowers to them.
#pragma once

#include <cstdint>
#include <utility>

#include "ms_dispatch/kernel.h"
#include "python/api.h"

namespace msd {

// Naming an op tells the executor that the code is not ours, and so cannot be interrupted.
inline MsdKernel foreign_kernel(const char *name, int (*run)(void *, MsdCall *)) {
  MsdKernel kernel{MSD_ABI_VERSION, sizeof(MsdKernel), name, run};
  kernel.op = "";
  return kernel;
}

// Calls any C function of pointers and numbers. Null where the calling convention is unknown.
const MsdKernel *c_function_kernel();

// Runs a ufunc's inner loop over tensors of one shape.
const MsdKernel *ufunc_kernel();

// The addresses of the function and of the data of the loop for `ufunc.types[index]`.
std::pair<uintptr_t, uintptr_t> ufunc_loop(PyObject *ufunc, int index);

}  // namespace msd
