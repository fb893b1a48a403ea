// Everything about a call of a built-in op that decides which compiled function serves it.
#ifndef MSD_REGISTRY_FINGERPRINT_H
#define MSD_REGISTRY_FINGERPRINT_H

#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <cstring>
#include <vector>

#include "registry/arguments.h"
#include "registry/flat_map.h"

namespace msd {

// Arrays count by type and layout, and numbers given by position by type alone, as both are
// passed on to the function. Other numbers, and short lists of them, count by value. Any other
// object counts by address, so whoever stores a fingerprint must not outlive those objects.
class Fingerprint {
 public:
  // False for a call that is too long, or that has an irregular array or a nested list.
  bool take(PyObject *const *arguments, Py_ssize_t count, PyObject *names, uint64_t scope) {
    const Py_ssize_t total = count + (names ? PyTuple_GET_SIZE(names) : 0);
    if (total > static_cast<Py_ssize_t>(kCapacity)) return false;
    length_ = 0;
    hash_ = 0;
    add(scope << 16 | count << 8 | total);
    for (Py_ssize_t index = 0; index < total; index++) {
      if (index >= count) add_address(PyTuple_GET_ITEM(names, index - count));
      if (!add_argument(arguments[index], index < count)) return false;
    }
    arguments_ = arguments;
    total_ = total;
    return length_ <= kCapacity;
  }

  // Narrows it to the shapes of the call's arrays.
  bool add_shapes() {
    add(kShapes);
    for (Py_ssize_t index = 0; index < total_; index++) {
      if (!PyArray_CheckExact(arguments_[index])) continue;
      auto *array = reinterpret_cast<PyArrayObject *>(arguments_[index]);
      add(PyArray_NDIM(array));
      for (int axis = 0; axis < PyArray_NDIM(array); axis++) add(PyArray_DIM(array, axis));
    }
    return length_ <= kCapacity;
  }

  Key key() const { return {hash_, 0}; }
  std::vector<uint64_t> words() const { return {words_, words_ + length_}; }

  bool equals(const std::vector<uint64_t> &other) const {
    // For so few words, a call of memcmp costs more than the comparing.
    if (other.size() != length_) return false;
    uint64_t difference = 0;
    for (size_t index = 0; index < length_; index++) difference |= words_[index] ^ other[index];
    return difference == 0;
  }

 private:
  static constexpr size_t kCapacity = 96;
  // Above the codes of arguments.
  enum Tag : uint64_t { kInteger = 256, kReal, kSequence, kAddress, kType, kShapes };

  void add(uint64_t word) {
    if (length_ < kCapacity) words_[length_] = word;
    length_++;
    hash_ = mix(hash_, word);
  }

  void add_address(const void *object) { add(reinterpret_cast<uintptr_t>(object)); }

  [[gnu::always_inline]] bool add_argument(PyObject *argument, bool is_positional) {
    if (PyArray_CheckExact(argument)) {
      const unsigned code = array_code(reinterpret_cast<PyArrayObject *>(argument));
      add(code);
      return code != kUnusual;
    }
    const bool is_number = PyFloat_CheckExact(argument) || PyLong_CheckExact(argument);
    if (is_positional && (is_number || is_numpy_number(argument))) {
      add(kType);
      add_address(Py_TYPE(argument));
      return true;
    }
    if (is_number) return add_number(argument);
    if (PyList_CheckExact(argument) || PyTuple_CheckExact(argument)) return add_items(argument);
    add(kAddress);
    add_address(argument);
    return true;
  }

  static bool is_numpy_number(PyObject *argument) {
    return PyArray_IsScalar(argument, Number) && !PyArray_IsScalar(argument, Timedelta);
  }

  bool add_items(PyObject *sequence) {
    const Items items(sequence);
    if (!items.is_readable()) return false;
    add(kSequence);
    add(items.size());
    for (PyObject *item : items) {
      if (length_ > kCapacity || !add_number(item)) return false;
    }
    return true;
  }

  bool add_number(PyObject *number) {
    if (PyFloat_CheckExact(number)) {
      const double value = PyFloat_AS_DOUBLE(number);
      uint64_t bits;
      std::memcpy(&bits, &value, sizeof bits);
      add(kReal);
      add(bits);
      return true;
    }
    if (!PyLong_CheckExact(number)) return false;
    int overflowed;
    add(kInteger);
    add(PyLong_AsLongLongAndOverflow(number, &overflowed));
    return !overflowed;
  }

  uint64_t words_[kCapacity];
  size_t length_;
  uint64_t hash_;
  PyObject *const *arguments_;
  Py_ssize_t total_;
};

// A Python number as an array of no axes, or null with an exception set.
inline PyObject *scalar_array(PyObject *number, PyObject *dtype) {
  Py_INCREF(dtype);
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, reinterpret_cast<PyArray_Descr *>(dtype), 0,
                                         nullptr, nullptr, nullptr, 0, nullptr);
  if (!array) return nullptr;
  auto *view = reinterpret_cast<PyArrayObject *>(array);
  if (PyArray_SETITEM(view, PyArray_BYTES(view), number) < 0) Py_CLEAR(array);
  return array;
}

}  // namespace msd

#endif
