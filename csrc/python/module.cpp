// The `_native` module: ISA levels, kernel tables and plugins.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "python/foreign.h"
#include "python/kernel_tables.h"
#include "python/module.h"
#include "runtime/amx.h"
#include "runtime/block.h"
#include "runtime/cpu.h"
#include "runtime/system.h"
#include "runtime/thread_pool.h"

namespace py = pybind11;

namespace {

// The address of the data, a type code, its bits, a shape and strides.
using TensorFields =
    std::tuple<uintptr_t, uint8_t, uint8_t, std::vector<int64_t>, std::vector<int64_t>>;
using TensorList = std::vector<std::optional<TensorFields>>;

uintptr_t address_of(const MsdKernel *kernel) { return reinterpret_cast<uintptr_t>(kernel); }

// A level that the compiler could not build is not supported.
py::list isa_levels() {
  py::list levels;
  const auto tables = msd::kernel_tables();
  for (const auto &level : msd::isa_levels()) {
    const bool is_built = std::any_of(tables.begin(), tables.end(), [&](const auto &table) {
      return std::strcmp(table.level, level.name) == 0;
    });
    levels.append(py::make_tuple(level.name, level.supported && is_built));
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

// One call of a stateless kernel, outside any Program. It points into what it was made from.
class LoneCall {
 public:
  LoneCall(const TensorList &inputs, const TensorList &outputs, const std::vector<int64_t> &params,
           int32_t thread_count)
      : threads_{thread_count, &threads_, msd::pooled_parallel_for} {
    for (const auto &fields : inputs) add(fields);
    for (const auto &fields : outputs) add(fields);
    call.inputs = tensors_.data();
    call.outputs = tensors_.data() + inputs.size();
    call.input_count = static_cast<int32_t>(inputs.size());
    call.output_count = static_cast<int32_t>(outputs.size());
    call.params = params.data();
    call.param_count = static_cast<int32_t>(params.size());
    call.threads = &threads_;
  }

  MsdCall call{};

 private:
  void add(const std::optional<TensorFields> &fields) {
    MsdTensor tensor{nullptr, {1, 0}, -1, {}, nullptr, nullptr, 0};
    if (fields) {
      const auto &[data, code, bits, shape, strides] = *fields;
      tensor.data = reinterpret_cast<void *>(data);
      tensor.ndim = static_cast<int32_t>(shape.size());
      tensor.dtype = {code, bits, 1};
      tensor.shape = shape.data();
      tensor.strides = strides.data();
    }
    tensors_.push_back(tensor);
  }

  std::vector<MsdTensor> tensors_;
  MsdThreads threads_;
};

int64_t workspace_bytes(uintptr_t address, const TensorList &inputs, const TensorList &outputs,
                        const std::vector<int64_t> &params, int32_t threads) {
  const auto *kernel = reinterpret_cast<const MsdKernel *>(address);
  if (!kernel->workspace) return 0;
  const LoneCall lone(inputs, outputs, params, threads);
  return kernel->workspace(nullptr, &lone.call);
}

// Returns the kernel's message if it fails.
std::optional<std::string> run_kernel(uintptr_t address, const TensorList &inputs,
                                      const TensorList &outputs,
                                      const std::vector<int64_t> &params) {
  const auto *kernel = reinterpret_cast<const MsdKernel *>(address);
  const auto workspace = msd::Block::allocate(workspace_bytes(address, inputs, outputs, params, 1));
  if (!workspace) throw std::bad_alloc();
  LoneCall lone(inputs, outputs, params, 1);
  lone.call.workspace = workspace->data();
  if (kernel->run(nullptr, &lone.call) == MSD_OK) return std::nullopt;
  return lone.call.error ? lone.call.error : "";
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
  std::string error;
  void *library = msd::system::open_library(path, &error);
  if (!library) throw py::value_error(error);
  const auto list = reinterpret_cast<decltype(&msd_plugin_kernels)>(
      msd::system::find_symbol(library, "msd_plugin_kernels"));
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

PYBIND11_MODULE(_native, module, py::mod_gil_not_used()) {
  module.def("isa_levels", isa_levels);
  module.def("has_separate_adders", msd::has_separate_adders);
  module.def("request_amx", msd::request_amx);
  module.def("builtin_kernels", builtin_kernels);
  module.def("workspace_bytes", workspace_bytes);
  module.def("run_kernel", run_kernel);
  module.def("plugin_kernels", plugin_kernels);
  module.def("ufunc_loop",
             [](py::handle ufunc, int index) { return msd::ufunc_loop(ufunc.ptr(), index); });
  module.attr("C_FUNCTION_KERNEL") = address_of(msd::c_function_kernel());
  module.attr("UFUNC_KERNEL") = address_of(msd::ufunc_kernel());
  module.attr("ABI_VERSION") = MSD_ABI_VERSION;
  if (!msd::add_executor(module.ptr())) throw py::error_already_set();
}
