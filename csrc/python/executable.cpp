#include "python/executable.h"

#include <cstring>

#include "kernels/common/token_spans.h"
#include "python/types.h"

namespace msd {
namespace {

constexpr size_t kMaxIdleInstances = 32;

template <typename Element>
int64_t read_as(const char *data) {
  Element value;
  std::memcpy(&value, data, sizeof value);
  return static_cast<int64_t>(value);
}

bool has_element(PyArrayObject *array, int64_t index) {
  if (!PyArray_IS_C_CONTIGUOUS(array)) return false;
  int64_t count = 1;
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) count *= PyArray_DIM(array, axis);
  return index < count;
}

// An integer's or a boolean's value, and the bits of anything else.
int64_t read_element(PyArrayObject *array, int64_t index) {
  const char *data = PyArray_BYTES(array) + index * PyArray_ITEMSIZE(array);
  if (PyArray_ISBOOL(array)) return *data != 0;
  const bool is_signed = PyArray_ISSIGNED(array);
  switch (PyArray_ITEMSIZE(array)) {
    case 1:
      return is_signed ? read_as<int8_t>(data) : read_as<uint8_t>(data);
    case 2:
      return is_signed ? read_as<int16_t>(data) : read_as<uint16_t>(data);
    case 4:
      return is_signed ? read_as<int32_t>(data) : read_as<uint32_t>(data);
    default:
      return read_as<int64_t>(data);
  }
}

int64_t count_tokens(PyArrayObject *marks, const Probe &probe) {
  const uint8_t code = PyArray_ISBOOL(marks)    ? MSD_BOOL
                       : PyArray_ISFLOAT(marks) ? MSD_FLOAT
                                                : MSD_INT;
  const MsdDType dtype = {code, static_cast<uint8_t>(8 * PyArray_ITEMSIZE(marks)), 1};
  const int64_t width = PyArray_DIM(marks, 1);
  int64_t count = 0;
  for (int64_t row = 0; row < PyArray_DIM(marks, 0); row++) {
    count += token_span(dtype, PyArray_DATA(marks), row, width, probe.element, probe.padding_flags)
                 .length;
  }
  return count;
}

PyObject *object_of(const Ref &argument) { return argument.get(); }
PyObject *object_of(PyObject *argument) { return argument; }

inline bool fits_parameter(const Parameter &parameter, PyObject *argument) {
  if (!parameter.dtype) return !is_numeric_array(argument);
  if (!PyArray_Check(argument)) return false;
  PyArrayObject *array = as_array(argument);
  if (static_cast<size_t>(PyArray_NDIM(array)) != parameter.dims.size()) return false;
  for (size_t axis = 0; axis < parameter.dims.size(); axis++) {
    const int64_t dim = parameter.dims[axis];
    if (dim != kNone && dim != PyArray_DIM(array, axis)) return false;
  }
  return is_same_dtype(PyArray_DESCR(array), parameter.dtype);
}

PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *) {
  return entry_point([&] {
    PyObject *image;
    require(PyArg_ParseTuple(arguments, "O", &image));
    Ref self = Ref::steal(type->tp_alloc(type, 0));
    new (&self.as<ExecutableObject>()->executable) Executable;
    self.as<ExecutableObject>()->executable.load(image);
    return self;
  });
}

Executable &executable_of(PyObject *self) {
  return reinterpret_cast<ExecutableObject *>(self)->executable;
}

void destroy(PyObject *self) {
  PyObject_GC_UnTrack(self);
  executable_of(self).~Executable();
  Py_TYPE(self)->tp_free(self);
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(executable_of(self).image.get());
  return 0;
}

PyGetSetDef attributes[] = {
    {"image", [](PyObject *self, void *) { return Py_NewRef(executable_of(self).image.get()); }},
    {},
};

}  // namespace

PyTypeObject executable_type = [] {
  PyTypeObject type = plain_type("ms_dispatch.native._native.Executable", sizeof(ExecutableObject),
                                 "A linked Program, ready to run.");
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_traverse = traverse;
  type.tp_getset = attributes;
  return type;
}();

Executable::~Executable() {
  for (const Step &step : program.steps) {
    if (step.kernel && step.kernel->create && step.kernel->destroy)
      step.kernel->destroy(step.state);
  }
}

std::unique_ptr<Instance> Executable::match(const Refs &arguments) {
  return match_any(arguments.data(), arguments.size());
}

std::unique_ptr<Instance> Executable::match(PyObject *const *arguments, size_t count) {
  return match_any(arguments, count);
}

template <typename Argument>
std::unique_ptr<Instance> Executable::match_any(const Argument *arguments, size_t count) {
  if (count != parameters.size()) return nullptr;
  for (size_t index = 0; index < count; index++) {
    if (!fits_parameter(parameters[index], object_of(arguments[index]))) return nullptr;
  }
  const Locked locked(lock_);
  if (idle_.empty())
    idle_.push_back(std::make_unique<Instance>(program, object_slot_contents.size()));
  Frame &frame = idle_.back()->frame;
  int64_t *value = frame.probes();
  for (const Probe &probe : probes) {
    PyArrayObject *array = as_array(object_of(arguments[probe.argument]));
    if (probe.padding_flags != kNone) {
      if (!PyArray_ISCARRAY_RO(array)) return nullptr;
      *value++ = count_tokens(array, probe);
      continue;
    }
    if (probe.axis == kNone && !has_element(array, probe.element)) return nullptr;
    *value++ =
        probe.axis == kNone ? read_element(array, probe.element) : PyArray_DIM(array, probe.axis);
  }
  if (!frame.accepts()) return nullptr;
  std::unique_ptr<Instance> instance = std::move(idle_.back());
  idle_.pop_back();
  return instance;
}

void Executable::put_back(std::unique_ptr<Instance> instance) {
  for (Ref &object_slot : instance->object_slots) object_slot = Ref();
  for (const Parameter &parameter : parameters) {
    if (parameter.dtype) instance->owners[parameter.slot] = Ref();
  }
  for (int32_t operand : allocated) instance->owners[program.operands[operand].buffer] = Ref();
  for (ScanBuffer &scan_buffer : instance->frame.scan_buffers) scan_buffer = ScanBuffer();
  put_back_unused(std::move(instance));
}

void Executable::put_back_unused(std::unique_ptr<Instance> instance) {
  const Locked locked(lock_);
  if (idle_.size() < kMaxIdleInstances) idle_.push_back(std::move(instance));
}

}  // namespace msd
