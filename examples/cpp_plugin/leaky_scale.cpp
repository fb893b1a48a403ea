// A plugin built against the bare header. It replaces Relu, and implements an op of its own.
#include <cstdint>
#include <cstring>
#include <new>

#include "ms_dispatch/kernel.h"

namespace {

int64_t element_count(const MsdTensor &tensor) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < tensor.ndim; axis++) count *= tensor.shape[axis];
  return count;
}

// The kernels are registered as float32 and contiguous, so that is all that they are given.
template <class Function>
int map_elements(MsdCall *call, Function function) {
  const auto *x = static_cast<const float *>(call->inputs[0].data);
  auto *y = static_cast<float *>(call->outputs[0].data);
  const int64_t count = element_count(call->outputs[0]);
  for (int64_t index = 0; index < count; index++) y[index] = function(x[index]);
  return MSD_OK;
}

int run_relu(void *, MsdCall *call) {
  return map_elements(call, [](float x) { return x < 0 ? 0 : x; });
}

// What one LeakyScale node keeps of its attributes.
struct LeakyScale {
  float gain = 1;
  float slope = 0;

  static int create(const MsdAttribute *attributes, int32_t count, void **state) {
    LeakyScale node;
    for (const MsdAttribute *each = attributes; each != attributes + count; each++) {
      if (each->kind == MSD_STRING || each->count != 1) return MSD_FAILED;
      const double value = each->kind == MSD_FLOATS ? *static_cast<const double *>(each->values)
                                                    : *static_cast<const int64_t *>(each->values);
      if (!std::strcmp(each->name, "gain")) node.gain = static_cast<float>(value);
      if (!std::strcmp(each->name, "slope")) node.slope = static_cast<float>(value);
    }
    *state = new (std::nothrow) LeakyScale(node);
    return *state ? MSD_OK : MSD_FAILED;
  }

  static int run(void *state, MsdCall *call) {
    const LeakyScale node = *static_cast<const LeakyScale *>(state);
    if (node.slope < 0) {
      call->error = "the slope must not be negative";
      return MSD_FAILED;
    }
    return map_elements(call, [node](float x) { return node.gain * (x < 0 ? node.slope * x : x); });
  }

  static void destroy(void *state) { delete static_cast<LeakyScale *>(state); }
};

MsdKernel describe(const char *name, const char *op, int (*run)(void *, MsdCall *)) {
  MsdKernel kernel = {};
  kernel.abi_version = MSD_ABI_VERSION;
  kernel.size = sizeof(MsdKernel);
  kernel.name = name;
  kernel.run = run;
  kernel.op = op;
  kernel.precision = "float32";
  return kernel;
}

MsdKernel describe_leaky_scale() {
  MsdKernel kernel = describe("leaky_scale_cpp", "example::LeakyScale", LeakyScale::run);
  kernel.create = LeakyScale::create;
  kernel.destroy = LeakyScale::destroy;
  return kernel;
}

}  // namespace

extern "C" const MsdKernel *msd_plugin_kernels(int32_t *count) {
  static const MsdKernel kernels[] = {describe("relu_cpp", "Relu", run_relu),
                                      describe_leaky_scale()};
  *count = sizeof kernels / sizeof *kernels;
  return kernels;
}
