// CPython's and NumPy's C APIs, with owned references and errors as C++ exceptions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL msd_native_array_api
#ifndef MSD_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "python/lock.h"
#include "runtime/system.h"

namespace msd {

// Thrown with a Python error set.
struct PythonError {};

class Ref {
 public:
  Ref() = default;
  Ref(const Ref &other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref &&other) noexcept : object_(other.release()) {}
  Ref &operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  // Takes over the result of an API call, where null means that it failed.
  static Ref steal(PyObject *object) {
    if (!object) throw PythonError();
    return Ref(object);
  }
  // A dict's item, or empty.
  static Ref item(PyObject *dict, PyObject *key) {
    PyObject *found = find_item(dict, key);
    if (!found && PyErr_Occurred()) throw PythonError();
    return Ref(found);
  }
  template <typename Object>
  static Ref borrow(Object *object) {
    return Ref(Py_XNewRef(reinterpret_cast<PyObject *>(object)));
  }

  PyObject *get() const { return object_; }
  template <typename Object>
  Object *as() const {
    return reinterpret_cast<Object *>(object_);
  }
  PyArrayObject *array() const { return as<PyArrayObject>(); }
  PyObject *release() { return std::exchange(object_, nullptr); }
  bool is_shared() const { return !is_sole_reference(object_); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  explicit Ref(PyObject *object) : object_(object) {}

  PyObject *object_ = nullptr;
};

using Refs = std::vector<Ref>;

inline void require(bool succeeded) {
  if (!succeeded) throw PythonError();
}

// Takes the error that is set, as an exception that carries its traceback.
inline Ref take_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref::steal(value);
}

[[noreturn]] inline void raise(Ref exception) {
  PyObject *value = exception.release();
  PyErr_Restore(Py_NewRef(Py_TYPE(value)), value, PyException_GetTraceback(value));
  throw PythonError();
}

// Runs the body of an entry point, and returns its result as CPython expects it.
template <typename Body>
PyObject *entry_point(Body body) {
  try {
    return body().release();
  } catch (const PythonError &) {
    return nullptr;
  } catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
  }
}

// Wraps a call that may wait for the GIL. At shutdown, CPython before 3.14 ends a daemon thread
// there by unwinding its stack, which would drop our references without the GIL. This parks the
// thread instead, as later versions do.
template <typename Call>
auto parking_at_shutdown(Call call) {
  struct Parking {
    bool has_returned = false;
    ~Parking() {
      if (!has_returned) system::sleep_forever();
    }
  } parking;
  auto result = call();
  parking.has_returned = true;
  return result;
}

inline Ref call_python(PyObject *callable, PyObject *const *arguments, size_t count) {
  return Ref::steal(parking_at_shutdown(
      [&] { return PyObject_Vectorcall(callable, arguments, count, nullptr); }));
}

// `format` is that of Py_BuildValue, for a tuple.
template <typename... Values>
Ref call_method(PyObject *object, const char *name, const char *format, Values... values) {
  return Ref::steal(
      parking_at_shutdown([&] { return PyObject_CallMethod(object, name, format, values...); }));
}

inline Ref list_of(Refs items) {
  Ref list = Ref::steal(PyList_New(items.size()));
  for (size_t index = 0; index < items.size(); index++) {
    PyList_SET_ITEM(list.get(), index, items[index].release());
  }
  return list;
}

inline Refs items_of(PyObject *sequence) {
  // With no GIL, another thread could change a list while it is read.
  const Ref fast = Ref::steal(kHasGil ? PySequence_Fast(sequence, "expected a sequence")
                                      : PySequence_Tuple(sequence));
  Refs items;
  items.reserve(PySequence_Fast_GET_SIZE(fast.get()));
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(fast.get()); index++) {
    items.push_back(Ref::borrow(PySequence_Fast_GET_ITEM(fast.get(), index)));
  }
  return items;
}

inline PyArrayObject *as_array(PyObject *object) {
  return reinterpret_cast<PyArrayObject *>(object);
}

// Whether an object is an array whose elements are plain bytes.
inline bool is_numeric_array(PyObject *object) {
  if (!PyArray_Check(object)) return false;
  PyArray_Descr *dtype = PyArray_DESCR(as_array(object));
  return !PyDataType_REFCHK(dtype) && !PyDataType_ISSTRING(dtype) && dtype->type_num != NPY_VSTRING;
}

inline bool is_same_dtype(PyArray_Descr *a, PyArray_Descr *b) {
  if (a == b) return true;
  if (a->kind != b->kind || PyDataType_ELSIZE(a) != PyDataType_ELSIZE(b)) return false;
  // NumPy's own test is slow, and only needed for types that have more to them, such as a unit.
  if (PyDataType_ISNUMBER(a) && PyDataType_ISNUMBER(b)) {
    return PyArray_ISNBO(a->byteorder) == PyArray_ISNBO(b->byteorder);
  }
  return PyArray_EquivTypes(a, b);
}

inline bool has_shape(PyArrayObject *array, int32_t ndim, const int64_t *shape) {
  return PyArray_NDIM(array) == ndim && std::equal(shape, shape + ndim, PyArray_DIMS(array));
}

static_assert(sizeof(npy_intp) == sizeof(int64_t),
              "our shapes and NumPy's are read where they lie");

// A dense array of its own memory, or else a view of `data`. Null with an exception set on failure.
inline PyObject *new_array(PyArray_Descr *dtype, int32_t ndim, const int64_t *shape,
                           const int64_t *strides = nullptr, void *data = nullptr, int flags = 0) {
  Py_INCREF(dtype);
  return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, reinterpret_cast<const npy_intp *>(shape),
                              reinterpret_cast<const npy_intp *>(strides), data, flags, nullptr);
}

// In C order.
inline Ref copy_of(PyArrayObject *array) {
  return Ref::steal(parking_at_shutdown([&] { return PyArray_NewCopy(array, NPY_CORDER); }));
}

// A NumPy scalar, but for a string, becomes an array of no axes. Anything else stays as it is.
inline Ref scalar_as_array(Ref value) {
  const bool is_number =
      PyArray_IsScalar(value.get(), Generic) && !PyArray_IsScalar(value.get(), Character);
  return is_number ? Ref::steal(PyArray_FromScalar(value.get(), nullptr)) : value;
}

}  // namespace msd
