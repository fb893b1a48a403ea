// Runs a native pointwise kernel straight on ndarrays, with no plan and no Python.
#ifndef MSD_REGISTRY_ELEMENTWISE_H
#define MSD_REGISTRY_ELEMENTWISE_H

#include <Python.h>
#include <numpy/arrayobject.h>

#include <vector>

#include "ms_dispatch/kernel.h"
#include "registry/allocation.h"
#include "registry/arguments.h"

namespace msd {

// A kernel bound to the dtypes of its contiguous, aligned operands.
class Elementwise {
 public:
  void add_param(int64_t param) { params_.push_back(param); }

  // The inputs in order, then the result.
  void add_operand(char kind, int bytes) {
    const uint8_t code = kind == 'f'   ? MSD_FLOAT
                         : kind == 'i' ? MSD_INT
                         : kind == 'u' ? MSD_UINT
                         : kind == 'b' ? MSD_BOOL
                                       : MSD_OPAQUE;
    static const int64_t unit_stride = 1;
    const MsdDType type = {code, static_cast<uint8_t>(8 * bytes), 1};
    tensors_.push_back({nullptr, {1, 0}, 1, type, &size_, &unit_stride, 0});
    count_++;
  }

  // Comes after the params and the operands; the object must not move from then on. With
  // `has_out`, the argument after the inputs takes the result. Both objects are borrowed.
  void bind(const MsdKernel *kernel, PyObject *result_type, bool has_out, PyObject *error_class) {
    static const MsdThreads one_thread = {1, nullptr, run_in_turn};
    call_.inputs = tensors_.data();
    call_.input_count = input_count();
    call_.outputs = &tensors_.back();
    call_.output_count = 1;
    call_.params = params_.data();
    call_.param_count = static_cast<int32_t>(params_.size());
    call_.threads = &one_thread;
    kernel_ = kernel;
    result_type_ = reinterpret_cast<PyArray_Descr *>(result_type);
    has_out_ = has_out;
    error_class_ = error_class;
  }

  bool is_bound() const { return kernel_ != nullptr; }

  // Whether the inputs have one shape, and `out`, if given, can be written while they are read.
  [[gnu::always_inline]] bool accepts(PyObject *const *arguments) const {
    for (int index = 1; index < input_count() + has_out_; index++) {
      if (!same_shape(as_array(arguments[0]), as_array(arguments[index]))) return false;
    }
    if (!has_out_) return true;
    PyArrayObject *out = as_array(arguments[input_count()]);
    for (int index = 0; index < input_count(); index++) {
      if (overlaps_in_part(as_array(arguments[index]), out)) return false;
    }
    return PyArray_ISWRITEABLE(out);
  }

  // A new reference to the result, or null with an exception set.
  PyObject *run(PyObject *const *arguments) {
    constexpr int64_t kWorthReleasingTheGil = 16384;
    const int64_t size = element_count(as_array(arguments[0]));
    PyObject *result = has_out_ ? Py_NewRef(arguments[input_count()])
                                : empty_like(as_array(arguments[0]), result_type_, size);
    if (!result || size == 0) return result;
    size_ = size;
    for (int index = 0; index < input_count(); index++) {
      tensors_[index].data = PyArray_DATA(as_array(arguments[index]));
    }
    tensors_[input_count()].data = PyArray_DATA(as_array(result));
    const char *error = size < kWorthReleasingTheGil ? outcome(call_) : run_without_gil();
    if (!error) return result;
    Py_DECREF(result);
    return PyErr_Format(error_class_, "kernel %s failed: %s", kernel_->name, error);
  }

 private:
  int input_count() const { return count_ - 1; }

  const char *outcome(MsdCall &call) const {
    if (kernel_->run(nullptr, &call) == MSD_OK) return nullptr;
    return call.error ? call.error : "it gave no reason";
  }

  // The GIL guards the members, so this works on copies.
  [[gnu::noinline]] const char *run_without_gil() const {
    const int64_t size = size_;
    MsdTensor tensors[kMaxPackedArguments + 1];
    for (int index = 0; index < count_; index++) {
      tensors[index] = tensors_[index];
      tensors[index].shape = &size;
    }
    MsdCall call = call_;
    call.inputs = tensors;
    call.outputs = tensors + input_count();
    PyThreadState *released = PyEval_SaveThread();
    const char *error = outcome(call);
    PyEval_RestoreThread(released);
    return error;
  }

  static PyArrayObject *as_array(PyObject *object) {
    return reinterpret_cast<PyArrayObject *>(object);
  }

  static int64_t element_count(PyArrayObject *array) {
    int64_t count = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) count *= PyArray_DIM(array, axis);
    return count;
  }

  static bool same_shape(PyArrayObject *a, PyArrayObject *b) {
    if (PyArray_NDIM(a) != PyArray_NDIM(b)) return false;
    for (int axis = 0; axis < PyArray_NDIM(a); axis++) {
      if (PyArray_DIM(a, axis) != PyArray_DIM(b, axis)) return false;
    }
    return true;
  }

  // Arrays that coincide exactly are safe: each element is read before it is written.
  static bool overlaps_in_part(PyArrayObject *a, PyArrayObject *b) {
    const int64_t count = element_count(a);
    const char *a_start = PyArray_BYTES(a), *a_end = a_start + count * PyArray_ITEMSIZE(a);
    const char *b_start = PyArray_BYTES(b), *b_end = b_start + count * PyArray_ITEMSIZE(b);
    return a_start < b_end && b_start < a_end && !(a_start == b_start && a_end == b_end);
  }

  static void run_in_turn(void *, int64_t items, MsdJob job, void *context) {
    for (int64_t item = 0; item < items; item++) job(context, item, 0);
  }

  const MsdKernel *kernel_ = nullptr;
  PyArray_Descr *result_type_ = nullptr;
  PyObject *error_class_ = nullptr;
  bool has_out_ = false;
  int count_ = 0;
  int64_t size_ = 0;
  MsdCall call_ = {};
  std::vector<MsdTensor> tensors_;
  std::vector<int64_t> params_;
};

}  // namespace msd

#endif
