// Reads an Image. Its rows are the tuples that ms_dispatch/runtime/image.py describes.
#include "python/executable.h"

namespace msd {
namespace {

// The image owns what its fields refer to, so pointers into it may be borrowed.
Ref field(PyObject *image, const char *name) {
  return Ref::steal(PyObject_GetAttrString(image, name));
}

int64_t integer(const Ref &object) {
  const int64_t value = PyLong_AsLongLong(object.get());
  require(value != -1 || !PyErr_Occurred());
  return value;
}

template <typename Integer>
std::vector<Integer> integers(PyObject *sequence) {
  std::vector<Integer> values;
  for (const Ref &item : items_of(sequence)) values.push_back(static_cast<Integer>(integer(item)));
  return values;
}

template <typename... Fields>
void unpack(const Ref &row, const char *format, Fields... fields) {
  require(PyArg_ParseTuple(row.get(), format, fields...));
}

PyArray_Descr *dtype_or_null(PyObject *object) {
  return PyArray_DescrCheck(object) ? reinterpret_cast<PyArray_Descr *>(object) : nullptr;
}

std::vector<Instruction> read_code(const Ref &rows) {
  std::vector<Instruction> code;
  for (const Ref &row : items_of(rows.get())) {
    Instruction &instruction = code.emplace_back();
    unpack(row, "iiii", &instruction.opcode, &instruction.target, &instruction.left,
           &instruction.right);
  }
  return code;
}

void read_parameter(Executable &executable, const Ref &row) {
  Parameter &parameter = executable.parameters.emplace_back();
  PyObject *dtype, *dims;
  unpack(row, "OiO", &dtype, &parameter.slot, &dims);
  parameter.dtype = dtype_or_null(dtype);
  parameter.dims = integers<int64_t>(dims);
}

void read_probe(Executable &executable, const Ref &row) {
  int argument, axis, padding_flags;
  long long element;
  unpack(row, "iiLi", &argument, &axis, &element, &padding_flags);
  executable.probes.push_back({argument, axis, element, padding_flags});
}

void read_buffer(Executable &executable, const Ref &row) {
  Buffer &buffer = executable.program.buffers.emplace_back();
  PyObject *below, *constant;
  unpack(row, "iiiiOO", &buffer.kind, &buffer.size_word, &buffer.first_step, &buffer.overwrites,
         &below, &constant);
  buffer.below = integers<int32_t>(below);
  if (PyArray_Check(constant)) {
    buffer.constant = PyArray_DATA(as_array(constant));
  }
  executable.constants.push_back(constant);
}

void read_operand(Executable &executable, const Ref &row) {
  Operand &operand = executable.program.operands.emplace_back();
  OperandInfo &info = executable.operands.emplace_back();
  PyObject *dtype;
  int is_whole;
  unpack(row, "iiObiiiip", &info.object_slot, &operand.buffer, &dtype, &operand.dtype.code,
         &operand.ndim, &operand.shape_word, &operand.strides_word, &operand.offset_word,
         &is_whole);
  info.dtype = dtype_or_null(dtype);
  info.is_whole = is_whole;
  if (!info.dtype) return;
  // `bits` is one byte, so a wider element is told as several lanes.
  const npy_intp bytes = PyDataType_ELSIZE(info.dtype);
  const bool is_wide = bytes * 8 > UINT8_MAX;
  operand.dtype.bits = is_wide ? 8 : bytes * 8;
  operand.dtype.lanes = is_wide ? bytes : 1;
}

// Returns the state that the kernel's `create` makes from rows of attributes.
void *create_state(const Executable &executable, const MsdKernel &kernel, PyObject *step_object) {
  const int step = executable.program.steps.size() - 1;
  const Refs rows = items_of(call_python(step_object, nullptr, 0).get());
  std::vector<MsdAttribute> attributes;
  for (const Ref &row : rows) {
    MsdAttribute &attribute = attributes.emplace_back();
    long long count;
    PyArrayObject *values;
    unpack(row, "siLO!", &attribute.name, &attribute.kind, &count, &PyArray_Type, &values);
    attribute.count = count;
    attribute.values = PyArray_DATA(values);
  }
  void *state = nullptr;
  if (kernel.create(attributes.data(), attributes.size(), &state) != MSD_OK) {
    raise(call_method(executable.reporter, "kernel_failed", "(iy)", step,
                      "it refused the node's attributes"));
  }
  return state;
}

void read_step(Executable &executable, const Ref &row) {
  Step &step = executable.program.steps.emplace_back();
  PyObject *targets, *object;
  unsigned long long address;
  unpack(row, "iiiiiiiiiOKO", &step.kind, &step.first_operand, &step.input_count,
         &step.output_count, &step.params_word, &step.param_count, &step.macs_word, &step.stream,
         &step.argument, &targets, &address, &object);
  step.targets = integers<int32_t>(targets);
  executable.step_objects.push_back(object);
  const auto *kernel = reinterpret_cast<const MsdKernel *>(address);
  if (kernel && kernel->create) step.state = create_state(executable, *kernel, object);
  step.kernel = kernel;
}

bool is_row_of_kernels(const Executable &executable) {
  const Program &program = executable.program;
  auto is_kernel = [](const Step &step) { return step.kind == StepKind::Kernel; };
  auto is_allocated_as = [&](int32_t result, int32_t allocated) {
    return executable.operands[result].is_whole &&
           program.operands[result].buffer == program.operands[allocated].buffer;
  };
  return !program.steps.empty() && !program.guard_bytes &&
         executable.object_slot_contents.empty() &&
         std::all_of(program.steps.begin(), program.steps.end(), is_kernel) &&
         std::equal(executable.results.begin(), executable.results.end(),
                    executable.allocated.begin(), executable.allocated.end(), is_allocated_as);
}

}  // namespace

void Executable::load(PyObject *source) {
  image = Ref::borrow(source);
  reporter = field(source, "reporter").get();
  auto read_rows = [&](const char *name, auto read_row) {
    for (const Ref &row : items_of(field(source, name).get())) read_row(*this, row);
  };
  read_rows("parameters", read_parameter);
  read_rows("probes", read_probe);
  read_rows("buffers", read_buffer);
  read_rows("operands", read_operand);
  read_rows("steps", read_step);
  for (const Ref &content : items_of(field(source, "object_slots").get())) {
    object_slot_contents.push_back(content.get());
  }
  allocated = integers<int32_t>(field(source, "allocated").get());
  first_state = integer(field(source, "first_state"));
  results = integers<int32_t>(field(source, "results").get());

  program.probe_count = probes.size();
  program.registers = integers<int64_t>(field(source, "registers").get());
  program.guard_code = read_code(field(source, "guard_code"));
  program.layout_code = read_code(field(source, "layout_code"));
  program.word_registers = integers<int32_t>(field(source, "words").get());
  program.thread_count = integer(field(source, "threads"));
  program.stream_count = integer(field(source, "stream_count"));
  program.event_count = integer(field(source, "event_count"));
  program.scan_buffer_count = integer(field(source, "scan_buffer_count"));
  program.guard_bytes = integer(field(source, "guard_bytes"));
  growths = find_growths(program, {allocated.begin(), allocated.begin() + first_state});
  is_straight = is_row_of_kernels(*this);
}

}  // namespace msd
