// Packs what dispatch needs to know of a call's arguments into one word, a byte for each.
#ifndef MSD_REGISTRY_ARGUMENTS_H
#define MSD_REGISTRY_ARGUMENTS_H

#include <Python.h>
#include <numpy/arrayobject.h>

#include <cstdint>
#include <initializer_list>

#include "python/lock.h"
#include "registry/flat_map.h"

namespace msd {

constexpr Py_ssize_t kMaxPackedArguments = 8;

// An array's byte is its type number plus one, above three bits of layout.
enum ArgumentCode : unsigned {
  kUnusual = 0,  // only Python can describe it
  kNone = 1,
  kPlainValue = 2,
  kListBegin = 3,
  kListEnd = 4,
  kContiguousBit = 1,
  kChannelsLastBit = 2,
  kRankFourBit = 4,
  kTypeShift = 3,
};

// Whether a rank-4 array lies without gaps in N, H, W, C order.
[[gnu::noinline]] inline bool is_channels_last(PyArrayObject *array) {
  if (PyArray_SIZE(array) == 0) return true;
  npy_intp step = PyArray_ITEMSIZE(array);
  for (int axis : {1, 3, 2, 0}) {
    if (PyArray_DIM(array, axis) != 1 && PyArray_STRIDE(array, axis) != step) return false;
    step *= PyArray_DIM(array, axis);
  }
  return true;
}

[[gnu::always_inline]] inline unsigned array_code(PyArrayObject *array) {
  // Only for these types does the number say everything: datetimes of all units share one, and
  // those of extension types do not fit the byte.
  const unsigned type = PyArray_TYPE(array);
  const bool is_numeric = type <= NPY_CLONGDOUBLE || type == NPY_HALF;
  if (!is_numeric || !PyArray_ISBEHAVED_RO(array)) return kUnusual;
  unsigned code = (type + 1) << kTypeShift;
  if (PyArray_IS_C_CONTIGUOUS(array)) code |= kContiguousBit;
  if (PyArray_NDIM(array) == 4) {
    code |= kRankFourBit;
    if (is_channels_last(array)) code |= kChannelsLastBit;
  }
  return code;
}

[[gnu::always_inline]] inline bool is_number_or_text(const PyTypeObject *type) {
  return type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type ||
         type == &PyUnicode_Type;
}

[[gnu::always_inline]] inline bool is_list_or_tuple(const PyTypeObject *type) {
  return type == &PyTuple_Type || type == &PyList_Type;
}

// The items of a list or tuple. With no GIL they are a copy's, as another thread may change a list.
class Items {
 public:
  explicit Items(PyObject *sequence) : sequence_(kHasGil ? sequence : PySequence_Tuple(sequence)) {
    if (!is_readable()) PyErr_Clear();
  }
  Items(const Items &) = delete;
  ~Items() {
    if (!kHasGil) Py_XDECREF(sequence_);
  }

  // False where there was no memory for the copy.
  bool is_readable() const { return kHasGil || sequence_; }
  Py_ssize_t size() const { return PySequence_Fast_GET_SIZE(sequence_); }
  PyObject **begin() const { return PySequence_Fast_ITEMS(sequence_); }
  PyObject **end() const { return begin() + size(); }

 private:
  PyObject *sequence_;
};

// Whether a list or tuple is sure to hold no array. Deeper ones, and cycles, are left to Python.
[[gnu::noinline]] inline bool holds_only_plain_values(PyObject *sequence, int levels = 4) {
  const Items items(sequence);
  if (!items.is_readable()) return false;
  for (PyObject *item : items) {
    if (is_number_or_text(Py_TYPE(item)) || item == Py_None) continue;
    const bool may_descend = levels > 1 && is_list_or_tuple(Py_TYPE(item));
    if (!may_descend || !holds_only_plain_values(item, levels - 1)) return false;
  }
  return true;
}

[[gnu::always_inline]] inline unsigned argument_code(PyObject *argument) {
  const PyTypeObject *type = Py_TYPE(argument);
  if (__builtin_expect(type == &PyArray_Type, 1)) {
    return array_code(reinterpret_cast<PyArrayObject *>(argument));
  }
  if (argument == Py_None) return kNone;
  const bool is_plain =
      is_number_or_text(type) || (is_list_or_tuple(type) && holds_only_plain_values(argument));
  return is_plain ? kPlainValue : kUnusual;
}

// Packs a call that has lists of arrays: each as its items' codes, without repeats, in brackets.
[[gnu::noinline]] inline bool pack_with_lists(PyObject *const *arguments, Py_ssize_t count,
                                              uint64_t *packed) {
  uint64_t word = 0;
  Py_ssize_t length = 0;
  auto add = [&](unsigned code) {
    word = word << 8 | code;
    return code != kUnusual && ++length <= kMaxPackedArguments;
  };
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *argument = arguments[index];
    unsigned code = argument_code(argument);
    if (code == kUnusual && is_list_or_tuple(Py_TYPE(argument))) {
      const Items items(argument);
      if (!items.is_readable() || !add(kListBegin)) return false;
      for (PyObject *item : items) {
        const unsigned item_code = argument_code(item);
        if (item_code != (word & 0xff) && !add(item_code)) return false;
      }
      code = kListEnd;
    }
    if (!add(code)) return false;
  }
  *packed = word;
  return true;
}

// False where the arguments are too many, or one is unusual.
[[gnu::always_inline]] inline bool pack_arguments(PyObject *const *arguments, Py_ssize_t count,
                                                  uint64_t *packed) {
  if (count > kMaxPackedArguments) return false;
  uint64_t word = 0;
  for (Py_ssize_t index = 0; index < count; index++) {
    const unsigned code = argument_code(arguments[index]);
    if (__builtin_expect(code == kUnusual, 0)) {
      uint64_t longer = 0;
      const bool fits = pack_with_lists(arguments, count, &longer);
      *packed = longer;
      return fits;
    }
    word = word << 8 | code;
  }
  *packed = word;
  return true;
}

// Packs each keyword's position among the `known` ones into four bits; false if one is missing.
// Names are compared by identity, as the compiler interns them.
inline bool pack_keywords(PyObject *names, PyObject *known, uint64_t *packed) {
  constexpr Py_ssize_t kMaxKnown = 15;
  const Py_ssize_t known_count = Py_MIN(PyTuple_GET_SIZE(known), kMaxKnown);
  uint64_t word = 0;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(names); index++) {
    PyObject *name = PyTuple_GET_ITEM(names, index);
    Py_ssize_t found = 0;
    while (found < known_count && PyTuple_GET_ITEM(known, found) != name) found++;
    if (found == known_count) return false;
    word = word << 4 | (found + 1);
  }
  *packed = word;
  return true;
}

// Fills in all of a call's key but the scope. False for a call that does not fit.
[[gnu::always_inline]] inline bool pack_call(PyObject *const *arguments, Py_ssize_t count,
                                             PyObject *names, PyObject *known, Key *key) {
  key->second = 0;
  if (!names) return pack_arguments(arguments, count, &key->first);
  return pack_arguments(arguments, count + PyTuple_GET_SIZE(names), &key->first) &&
         pack_keywords(names, known, &key->second);
}

}  // namespace msd

#endif
