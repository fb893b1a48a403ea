// A kernel with an attribute, in a pybind11 module.
#include <pybind11/pybind11.h>

#include <cstring>
#include <new>

#include "ms_dispatch/extension.h"

namespace py = pybind11;

namespace {

// The state of a node is its gain.
int create(const MsdAttribute *attributes, int32_t count, void **state) {
  if (count != 1 || std::strcmp(attributes->name, "gain") != 0) return MSD_FAILED;
  if (attributes->kind == MSD_STRING || attributes->count != 1) return MSD_FAILED;
  const double gain = attributes->kind == MSD_FLOATS
                          ? *static_cast<const double *>(attributes->values)
                          : *static_cast<const int64_t *>(attributes->values);
  *state = new (std::nothrow) double(gain);
  return *state ? MSD_OK : MSD_FAILED;
}

int run(void *state, MsdCall *call) {
  const double gain = *static_cast<const double *>(state);
  const MsdTensor &out = call->outputs[0];
  const auto *x = static_cast<const double *>(call->inputs[0].data);
  auto *y = static_cast<double *>(out.data);
  int64_t count = 1;
  for (int32_t axis = 0; axis < out.ndim; axis++) count *= out.shape[axis];
  for (int64_t index = 0; index < count; index++) y[index] = gain * x[index];
  return MSD_OK;
}

}  // namespace

PYBIND11_MODULE(scaling, module) {
  MsdKernel kernel = {};
  kernel.name = "scale_pybind11";
  kernel.run = run;
  kernel.create = create;
  kernel.destroy = [](void *state) { delete static_cast<double *>(state); };
  PyObject *scale = msd_described_kernel(&kernel);
  if (!scale) throw py::error_already_set();
  module.attr("scale") = py::reinterpret_steal<py::object>(scale);
}
