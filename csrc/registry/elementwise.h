// Runs a native pointwise kernel straight on ndarrays, with no plan and no Python.
#ifndef MSD_REGISTRY_ELEMENTWISE_H
#define MSD_REGISTRY_ELEMENTWISE_H

#include <Python.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "ms_dispatch/kernel.h"
#include "python/lock.h"
#include "registry/arguments.h"

namespace msd {

// A kernel bound to its dtypes. Its inputs share one, and its arrays are contiguous and aligned.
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
  // `has_out`, the argument after the inputs takes the result. The objects are borrowed; a failure
  // raises `error_class`, and names the string `subject`.
  void bind(const MsdKernel *kernel, PyObject *result_type, bool has_out, PyObject *error_class,
            PyObject *subject) {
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
    subject_ = subject;
  }

  bool is_bound() const { return kernel_ != nullptr; }

  // The input that has the result's shape, or null where this call is not for `run`. The others
  // must have that shape too or, in a small call, be numbers or repeat along its leading axes.
  [[gnu::always_inline]] PyObject *accept(PyObject *const *arguments) const {
    if (!is_bound()) return nullptr;
    PyObject *model = arguments[0];
    for (int index = 0; index < input_count(); index++) {
      if (!PyArray_CheckExact(arguments[index]) ||
          !same_shape(as_array(model), as_array(arguments[index]))) {
        model = widest_of_repeating(arguments);
        break;
      }
    }
    return model && (!has_out_ || can_write_out(arguments, as_array(model))) ? model : nullptr;
  }

  // A new reference to the result, or null with an exception set.
  PyObject *run(PyObject *const *arguments, PyObject *model) {
    const int64_t size = element_count(as_array(model));
    PyObject *result = has_out_ ? Py_NewRef(arguments[input_count()]) : new_result(as_array(model));
    if (!result || size == 0) return result;
    // With a GIL, a short call describes its arrays in the members. Any other needs its own copy.
    const bool is_short = size < kWorthReleasingTheGil, is_alone = kHasGil && is_short;
    MsdTensor own[kMaxPackedArguments + 1];
    MsdTensor *tensors = is_alone ? tensors_.data() : own;
    if (is_alone) {
      size_ = size;
    } else {
      std::copy(tensors_.begin(), tensors_.end(), own);
    }
    alignas(double) char repeated[kScratchBytes];
    char *unused = repeated;
    for (int index = 0; index < input_count(); index++) {
      PyObject *input = arguments[index];
      if (input == model || (PyArray_CheckExact(input) && element_count(as_array(input)) == size)) {
        tensors[index].data = PyArray_DATA(as_array(input));
      } else {
        tensors[index].data = unused;
        unused = repeat(input, size * width_of(index), width_of(index), unused);
      }
    }
    tensors[input_count()].data = PyArray_DATA(as_array(result));
    const char *error = is_alone ? outcome(call_) : run_on(own, size, is_short);
    if (!error) return result;
    Py_DECREF(result);
    return PyErr_Format(error_class_, "%U failed: %s", subject_, error);
  }

 private:
  static constexpr int64_t kWorthReleasingTheGil = 16384;
  static constexpr int64_t kScratchBytes = 3072;

  int input_count() const { return count_ - 1; }
  int64_t width_of(int index) const { return tensors_[index].dtype.bits / 8; }

  PyObject *new_result(PyArrayObject *like) const {
    Py_INCREF(result_type_);
    return PyArray_NewFromDescr(&PyArray_Type, result_type_, PyArray_NDIM(like), PyArray_DIMS(like),
                                nullptr, nullptr, 0, nullptr);
  }

  [[gnu::noinline]] PyObject *widest_of_repeating(PyObject *const *inputs) const {
    PyArrayObject *widest = nullptr;
    for (int index = 0; index < input_count(); index++) {
      if (!PyArray_CheckExact(inputs[index])) continue;
      PyArrayObject *array = as_array(inputs[index]);
      if (!widest || std::pair(element_count(array), PyArray_NDIM(array)) >
                         std::pair(element_count(widest), PyArray_NDIM(widest))) {
        widest = array;
      }
    }
    if (!widest) return nullptr;
    const int64_t size = element_count(widest);
    int64_t bytes = 0;
    for (int index = 0; index < input_count(); index++) {
      PyObject *input = inputs[index];
      const bool is_array = PyArray_CheckExact(input);
      if (is_array ? !is_trailing_part(as_array(input), widest) : !fits(input, index))
        return nullptr;
      if (!is_array || element_count(as_array(input)) != size) bytes += size * width_of(index);
    }
    return bytes <= kScratchBytes ? reinterpret_cast<PyObject *>(widest) : nullptr;
  }

  // Whether `part`, less its leading axes of size 1, has the shape of the last axes of `whole`.
  static bool is_trailing_part(PyArrayObject *part, PyArrayObject *whole) {
    const int added = PyArray_NDIM(whole) - PyArray_NDIM(part);
    if (added < 0) return false;
    int axis = 0;
    while (axis < PyArray_NDIM(part) && PyArray_DIM(part, axis) == 1) axis++;
    for (; axis < PyArray_NDIM(part); axis++) {
      if (PyArray_DIM(part, axis) != PyArray_DIM(whole, added + axis)) return false;
    }
    return true;
  }

  // Whether it is a Python number that becomes that input's float or double with no warning.
  bool fits(PyObject *number, int index) const {
    if (tensors_[index].dtype.code != MSD_FLOAT || width_of(index) < 4) return false;
    if (PyFloat_CheckExact(number)) return std::fabs(PyFloat_AS_DOUBLE(number)) <= FLT_MAX;
    int overflowed = 1;
    if (PyLong_CheckExact(number)) PyLong_AsLongLongAndOverflow(number, &overflowed);
    return !overflowed;
  }

  // Fills `bytes` at `to` with copies of an array or a number, and returns where they end.
  [[gnu::noinline]] static char *repeat(PyObject *input, int64_t bytes, int64_t width, char *to) {
    int64_t filled = width;
    if (PyArray_CheckExact(input)) {
      filled *= element_count(as_array(input));
      std::memcpy(to, PyArray_DATA(as_array(input)), filled);
    } else {
      const double wide =
          PyFloat_CheckExact(input) ? PyFloat_AS_DOUBLE(input) : PyLong_AsDouble(input);
      const float narrow = static_cast<float>(wide);
      std::memcpy(to, width == sizeof wide ? static_cast<const void *>(&wide) : &narrow, width);
    }
    for (; filled < bytes; filled *= 2)
      std::memcpy(to + filled, to, std::min(filled, bytes - filled));
    return to + bytes;
  }

  // Whether `out` has the result's shape, and can be written while the inputs are read.
  bool can_write_out(PyObject *const *arguments, PyArrayObject *model) const {
    PyArrayObject *out = as_array(arguments[input_count()]);
    if (!PyArray_ISWRITEABLE(out) || !same_shape(model, out)) return false;
    for (int index = 0; index < input_count(); index++) {
      PyObject *input = arguments[index];
      if (PyArray_CheckExact(input) && overlaps_in_part(as_array(input), out)) return false;
    }
    return true;
  }

  const char *outcome(MsdCall &call) const {
    if (kernel_->run(nullptr, &call) == MSD_OK) return nullptr;
    return call.error ? call.error : "it gave no reason";
  }

  [[gnu::noinline]] const char *run_on(MsdTensor *tensors, int64_t size, bool is_short) const {
    for (int index = 0; index < count_; index++) tensors[index].shape = &size;
    MsdCall call = call_;
    call.inputs = tensors;
    call.outputs = tensors + input_count();
    if (is_short) return outcome(call);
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
  PyObject *subject_ = nullptr;
  bool has_out_ = false;
  int count_ = 0;
  int64_t size_ = 0;
  MsdCall call_ = {};
  std::vector<MsdTensor> tensors_;
  std::vector<int64_t> params_;
};

}  // namespace msd

#endif
