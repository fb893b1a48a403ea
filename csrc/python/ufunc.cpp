// Runs the inner loop of a NumPy ufunc as a kernel.
#include "python/foreign.h"

#define NO_IMPORT_UFUNC
#include <numpy/ufuncobject.h>

#include <string>

namespace msd {
namespace {

enum Param { kFunction, kData };

// The tensors have one shape, of at least one axis. The loop gets the last, and this walks the
// rest.
void walk(const MsdCall &call) {
  const auto loop = reinterpret_cast<PyUFuncGenericFunction>(call.params[kFunction]);
  const int32_t count = call.input_count + call.output_count, last = call.outputs[0].ndim - 1;
  const int64_t *shape = call.outputs[0].shape;
  const npy_intp length = shape[last];
  int64_t rows = 1;
  for (int32_t axis = 0; axis < last; axis++) rows *= shape[axis];
  char *data[NPY_MAXARGS];
  npy_intp steps[NPY_MAXARGS];
  for (int64_t row = 0; row < rows; row++) {
    for (int32_t at = 0; at < count; at++) {
      const MsdTensor &tensor =
          at < call.input_count ? call.inputs[at] : call.outputs[at - call.input_count];
      int64_t offset = 0;
      for (int64_t axis = last - 1, rest = row; rest; rest /= shape[axis--]) {
        offset += rest % shape[axis] * tensor.strides[axis];
      }
      const int64_t width = tensor.dtype.bits / 8 * tensor.dtype.lanes;
      data[at] = static_cast<char *>(tensor.data) + offset * width;
      steps[at] = tensor.strides[last] * width;
    }
    loop(data, &length, steps, reinterpret_cast<void *>(call.params[kData]));
  }
}

// Only its own thread sets this, so it may be read without the GIL.
bool has_exception(const PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030C0000
  return thread->current_exception != nullptr;
#else
  return thread->curexc_type != nullptr;
#endif
}

// Turns this thread's exception into the failure of the call.
int fail_with_exception(MsdCall *call) {
  thread_local std::string message;
  const PyGILState_STATE state = PyGILState_Ensure();
  {
    const Ref error = take_error();
    PyObject *text = PyUnicode_FromFormat("%s: %S", Py_TYPE(error.get())->tp_name, error.get());
    const char *utf8 = text ? PyUnicode_AsUTF8(text) : nullptr;
    message = utf8 ? utf8 : "the ufunc raised an exception";
    Py_XDECREF(text);
    PyErr_Clear();
  }
  PyGILState_Release(state);
  call->error = message.c_str();
  return MSD_FAILED;
}

// A loop reports an error by taking the GIL and setting an exception.
int run_loop(void *, MsdCall *call) {
  if (const PyThreadState *thread = PyGILState_GetThisThreadState()) {
    walk(*call);
    return has_exception(thread) ? fail_with_exception(call) : MSD_OK;
  }
  // A thread that Python does not know would lose the exception along with its passing state.
  const PyGILState_STATE state = PyGILState_Ensure();
  PyThreadState *released = PyEval_SaveThread();
  const int status = run_loop(nullptr, call);
  PyEval_RestoreThread(released);
  PyGILState_Release(state);
  return status;
}

}  // namespace

const MsdKernel *ufunc_kernel() {
  static const MsdKernel kernel = foreign_kernel("ufunc", run_loop);
  return &kernel;
}

std::pair<uintptr_t, uintptr_t> ufunc_loop(PyObject *object, int index) {
  const auto *ufunc = reinterpret_cast<const PyUFuncObject *>(object);
  if (index < 0 || index >= ufunc->ntypes || !ufunc->functions) return {0, 0};
  return {reinterpret_cast<uintptr_t>(ufunc->functions[index]),
          reinterpret_cast<uintptr_t>(ufunc->data ? ufunc->data[index] : nullptr)};
}

}  // namespace msd
