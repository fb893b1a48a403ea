// The `_native` module: ISA levels, kernel tables and plugins.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "python/kernel_tables.h"
#include "python/module.h"
#include "runtime/cpu.h"

namespace py = pybind11;

namespace {

// A type code, its bits, a shape and strides.
using TensorGeometry = std::tuple<uint8_t, uint8_t, std::vector<int64_t>, std::vector<int64_t>>;
using TensorGeometries = std::vector<std::optional<TensorGeometry>>;

uintptr_t address_of(const MsdKernel *kernel) { return reinterpret_cast<uintptr_t>(kernel); }

py::list isa_levels() {
  py::list levels;
  for (const auto &level : msd::isa_levels()) {
    levels.append(py::make_tuple(level.name, level.supported));
  }
  return levels;
}

py::list builtin_kernels() {
  py::list found;
  for (const auto &table : msd::kernel_tables()) {
    for (const MsdKernel *kernel = table.kernels; kernel->name; kernel++) {
      found.append(py::make_tuple(kernel->name, table.source, table.level, address_of(kernel)));
    }
  }
  return found;
}

std::vector<MsdTensor> without_data(const TensorGeometries &geometries) {
  std::vector<MsdTensor> tensors;
  for (const auto &geometry : geometries) {
    MsdTensor tensor{nullptr, {1, 0}, -1, {}, nullptr, nullptr, 0};
    if (geometry) {
      const auto &[code, bits, shape, strides] = *geometry;
      tensor.ndim = static_cast<int32_t>(shape.size());
      tensor.dtype = {code, bits, 1};
      tensor.shape = shape.data();
      tensor.strides = strides.data();
    }
    tensors.push_back(tensor);
  }
  return tensors;
}

int64_t workspace_bytes(uintptr_t address, const TensorGeometries &inputs,
                        const TensorGeometries &outputs, const std::vector<int64_t> &params,
                        int32_t thread_count) {
  const auto *kernel = reinterpret_cast<const MsdKernel *>(address);
  if (!kernel->workspace) return 0;
  const auto read = without_data(inputs), written = without_data(outputs);
  const MsdThreads threads{thread_count, nullptr, nullptr};
  MsdCall call{};
  call.inputs = read.data();
  call.outputs = written.data();
  call.input_count = static_cast<int32_t>(read.size());
  call.output_count = static_cast<int32_t>(written.size());
  call.params = params.data();
  call.param_count = static_cast<int32_t>(params.size());
  call.threads = &threads;
  return kernel->workspace(nullptr, &call);
}

void check_descriptor(const MsdKernel &kernel) {
  if (kernel.abi_version != MSD_ABI_VERSION) {
    throw py::value_error("it was built for ABI version " + std::to_string(kernel.abi_version) +
                          ", and this ms_dispatch has version " + std::to_string(MSD_ABI_VERSION));
  }
  if (kernel.size != sizeof(MsdKernel)) {
    throw py::value_error("its kernel descriptors have a size of " + std::to_string(kernel.size) +
                          " bytes, where this ABI has " + std::to_string(sizeof(MsdKernel)));
  }
  if (!kernel.name || !kernel.op || !kernel.run) {
    throw py::value_error("each of its kernels needs a name, an op and a run function");
  }
}

// The library is never closed, as Programs keep the addresses of its kernels.
py::list plugin_kernels(const std::string &path) {
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw py::value_error(dlerror());
  const auto list =
      reinterpret_cast<decltype(&msd_plugin_kernels)>(dlsym(library, "msd_plugin_kernels"));
  if (!list) throw py::value_error("it does not export msd_plugin_kernels");
  int32_t count = 0;
  const MsdKernel *kernels = list(&count);
  py::list found;
  for (int32_t index = 0; kernels && index < count; index++) {
    const MsdKernel &kernel = kernels[index];
    check_descriptor(kernel);
    found.append(py::make_tuple(
        kernel.name, address_of(&kernel), kernel.op, kernel.target ? kernel.target : "cpu",
        kernel.precision ? kernel.precision : "any", kernel.layout ? kernel.layout : "contiguous",
        kernel.priority, kernel.first_opset, kernel.last_opset));
  }
  return found;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("isa_levels", isa_levels);
  module.def("builtin_kernels", builtin_kernels);
  module.def("workspace_bytes", workspace_bytes);
  module.def("plugin_kernels", plugin_kernels);
  if (!msd::add_executor(module.ptr())) throw py::error_already_set();
}
