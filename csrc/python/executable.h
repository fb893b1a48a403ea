// A linked Program, with what ties it to Python: its signature, its objects and its frames.
#pragma once

#include <memory>
#include <vector>

#include "python/api.h"
#include "python/growth.h"
#include "runtime/frame.h"
#include "runtime/program.h"

namespace msd {

// What one argument must be. With no dtype it goes into an object slot.
struct Parameter {
  PyArray_Descr *dtype = nullptr;
  int32_t slot = kNone;       // its buffer or its object slot
  std::vector<int64_t> dims;  // kNone where the size is a probe
};

// Where a register gets its value: an argument's axis, or else its element.
struct Probe {
  int32_t argument;
  int32_t axis;
  int64_t element;
  int32_t padding_flags;  // unless kNone, it counts the tokens that `element` does not mark
};

struct OperandInfo {
  PyArray_Descr *dtype = nullptr;
  int32_t object_slot = kNone;
  bool is_whole = false;  // it is exactly the array that owns its buffer
};

// A frame, with the objects that a run keeps in it.
struct Instance {
  Instance(const Program &program, size_t object_slot_count)
      : frame(program), object_slots(object_slot_count), owners(program.buffers.size()) {}

  Frame frame;
  Refs object_slots;  // empty until written
  Refs owners;        // the array behind each input and output buffer
};

// The pointers to Python objects are borrowed from `image`. Any attached thread may use it.
class Executable {
 public:
  // Reads the Image that ms_dispatch/runtime/linker.py makes.
  void load(PyObject *source);
  ~Executable();

  // An idle instance whose frame accepts the arguments, or null if they do not match.
  std::unique_ptr<Instance> match(const Refs &arguments);
  std::unique_ptr<Instance> match(PyObject *const *arguments, size_t count);
  void put_back(std::unique_ptr<Instance> instance);
  // The same for an instance that has been given no objects.
  void put_back_unused(std::unique_ptr<Instance> instance);
  // Works out the sizes of a matched frame, and raises if they are impossible.
  void lay_out(Frame &frame) const {
    const int32_t impossible = frame.lay_out();
    if (impossible != kNone) raise(call_method(reporter, "impossible", "(i)", impossible));
  }

  Ref image;
  Program program;
  PyObject *reporter = nullptr;
  std::vector<Parameter> parameters;
  std::vector<Probe> probes;
  std::vector<OperandInfo> operands;
  std::vector<PyObject *> constants;             // for each buffer
  std::vector<PyObject *> object_slot_contents;  // what each object slot starts with
  std::vector<PyObject *> step_objects;          // a step's callable, or whatever else it refers to
  std::vector<int32_t> allocated;                // the operands that get an array of their own
  size_t first_state = 0;                        // those from here on are the next values of state
  std::vector<int32_t> results;                  // the operands that a run returns
  std::vector<Growth> growths;                   // of the allocated operands that are not state
  // It is a row of kernels on arrays, and each result is computed right in an array of its own.
  bool is_straight = false;

 private:
  template <typename Argument>
  std::unique_ptr<Instance> match_any(const Argument *arguments, size_t count);

  Lock lock_;
  std::vector<std::unique_ptr<Instance>> idle_;
};

// Whether a dense tensor can be computed right in this object.
inline bool can_hold(PyObject *candidate, const MsdTensor &tensor, PyArray_Descr *dtype) {
  PyArrayObject *array = as_array(candidate);
  return PyArray_CheckExact(candidate) && PyArray_ISCARRAY(array) &&
         has_shape(array, tensor.ndim, tensor.shape) && is_same_dtype(PyArray_DESCR(array), dtype);
}

// Of contiguous arrays.
inline bool overlap(PyArrayObject *a, PyArrayObject *b) {
  return PyArray_BYTES(a) < PyArray_BYTES(b) + PyArray_NBYTES(b) &&
         PyArray_BYTES(b) < PyArray_BYTES(a) + PyArray_NBYTES(a);
}

struct ExecutableObject {
  PyObject ob_base;
  Executable executable;
};

extern PyTypeObject executable_type;

}  // namespace msd
