#include "python/write_back.h"

#include <algorithm>
#include <cstring>

namespace msd {
namespace {

// In units. A block without changes costs one memcmp.
constexpr npy_intp kBlock = 128;

struct Axis {
  npy_intp size, stride;
};

// Walks the target along its axes, and the two contiguous arrays from front to back.
template <typename Unit>
class ChangeWriter {
 public:
  ChangeWriter(const void *before, const void *after)
      : before_(static_cast<const char *>(before)), after_(static_cast<const char *>(after)) {}

  void write(char *target, const Axis *axis, const Axis *last) {
    if (axis != last) {
      for (npy_intp at = 0; at < axis->size; at++)
        write(target + at * axis->stride, axis + 1, last);
      return;
    }
    for (npy_intp at = 0; at < axis->size; at += kBlock) {
      write_block(target + at * axis->stride, axis->stride, std::min(kBlock, axis->size - at));
    }
  }

 private:
  void write_block(char *target, npy_intp stride, npy_intp count) {
    const size_t bytes = count * sizeof(Unit);
    const char *before = std::exchange(before_, before_ + bytes);
    const char *after = std::exchange(after_, after_ + bytes);
    if (std::memcmp(before, after, bytes) == 0) return;
    // A branch on each unit would be mispredicted under a random mask.
    uint8_t changed[kBlock];
    npy_intp change_count = 0;
    for (npy_intp at = 0; at < count; at++) {
      changed[change_count] = at;
      change_count += unit_at(before, at) != unit_at(after, at);
    }
    for (npy_intp index = 0; index < change_count; index++) {
      const npy_intp at = changed[index];
      std::memcpy(target + at * stride, after + at * sizeof(Unit), sizeof(Unit));
    }
  }

  static Unit unit_at(const char *data, npy_intp at) {
    Unit unit;
    std::memcpy(&unit, data + at * sizeof(Unit), sizeof(Unit));
    return unit;
  }

  const char *before_, *after_;
};

template <typename Unit>
void write_units(PyArrayObject *target, const Ref &before, const Ref &after) {
  constexpr npy_intp unit_size = sizeof(Unit);
  Axis axes[NPY_MAXDIMS + 1];
  int rank = 0;
  if (PyArray_IS_C_CONTIGUOUS(target)) {
    axes[rank++] = {PyArray_NBYTES(target) / unit_size, unit_size};
  } else {
    for (; rank < PyArray_NDIM(target); rank++) {
      axes[rank] = {PyArray_DIM(target, rank), PyArray_STRIDE(target, rank)};
    }
    const npy_intp units_per_item = PyArray_ITEMSIZE(target) / unit_size;
    if (units_per_item > 1) axes[rank++] = {units_per_item, unit_size};
  }
  ChangeWriter<Unit> writer(PyArray_DATA(before.array()), PyArray_DATA(after.array()));
  writer.write(PyArray_BYTES(target), axes, axes + rank - 1);
}

// The content, C-contiguous and in the target's dtype.
Ref laid_out_for(PyArrayObject *target, PyArrayObject *content) {
  if (!PyArray_SAMESHAPE(target, content)) {
    PyErr_SetString(PyExc_ValueError, "an array that is updated keeps its shape");
    throw PythonError();
  }
  PyArray_Descr *dtype = PyArray_DESCR(target);
  if (PyArray_IS_C_CONTIGUOUS(content) && is_same_dtype(dtype, PyArray_DESCR(content))) {
    return Ref::borrow(content);
  }
  Py_INCREF(dtype);
  return Ref::steal(PyArray_FromArray(content, dtype, NPY_ARRAY_C_CONTIGUOUS));
}

// Reusing the memory of the last call's copy spares its page faults.
void refill(Ref &copy, PyArrayObject *content) {
  if (copy && !copy.is_shared() && PyArray_SAMESHAPE(copy.array(), content) &&
      is_same_dtype(PyArray_DESCR(copy.array()), PyArray_DESCR(content))) {
    write_all(copy.array(), content);
  } else {
    copy = copy_of(content);
  }
}

}  // namespace

void write_all(PyArrayObject *target, PyArrayObject *content) {
  const bool are_alike = PyArray_IS_C_CONTIGUOUS(target) && PyArray_IS_C_CONTIGUOUS(content) &&
                         PyArray_NBYTES(target) == PyArray_NBYTES(content) &&
                         is_same_dtype(PyArray_DESCR(target), PyArray_DESCR(content));
  if (are_alike) {
    std::memmove(PyArray_DATA(target), PyArray_DATA(content), PyArray_NBYTES(target));
  } else {
    require(PyArray_CopyInto(target, content) == 0);
  }
}

const Ref &WorkingCopy::begin(PyArrayObject *content) {
  refill(before_, content);
  refill(working_, before_.array());
  return working_;
}

size_t WorkingCopy::held_bytes() const { return before_ ? 2 * PyArray_NBYTES(before_.array()) : 0; }

void WorkingCopy::write_changes(PyArrayObject *target, PyArrayObject *result) const {
  const Ref before = laid_out_for(target, before_.array()), after = laid_out_for(target, result);
  // The real and the imaginary parts can be written apart.
  const npy_intp part_size = PyArray_ITEMSIZE(target) / (PyArray_ISCOMPLEX(target) ? 2 : 1);
  if (part_size % 8 == 0) {
    write_units<uint64_t>(target, before, after);
  } else if (part_size % 4 == 0) {
    write_units<uint32_t>(target, before, after);
  } else if (part_size % 2 == 0) {
    write_units<uint16_t>(target, before, after);
  } else {
    write_units<uint8_t>(target, before, after);
  }
}

}  // namespace msd
