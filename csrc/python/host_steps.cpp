// The steps of an Invocation that work on Python objects.
#include <algorithm>
#include <cstring>

#include "python/invocation.h"

namespace msd {
namespace {

// A view keeps the whole arena from being reused, which only a large share of it is worth.
constexpr int64_t kMinViewedShare = 4;
constexpr int64_t kMinViewedBytes = 4096;

Ref read_only(Ref value) {
  if (!PyArray_Check(value.get()) || !PyArray_ISWRITEABLE(value.array())) return value;
  Ref view = Ref::steal(PyArray_View(value.array(), nullptr, nullptr));
  PyArray_CLEARFLAGS(view.array(), NPY_ARRAY_WRITEABLE);
  return view;
}

// Replaces what merely views one of `inputs` with a copy, in a list too, to spare the arena.
Ref detached(Ref value, const Refs &inputs) {
  if (PyList_CheckExact(value.get())) {
    Refs items = items_of(value.get());
    for (Ref &item : items) {
      if (PyArray_Check(item.get())) item = detached(std::move(item), inputs);
    }
    return list_of(std::move(items));
  }
  if (!PyArray_Check(value.get())) return scalar_as_array(std::move(value));
  auto is_viewed = [&](const Ref &input) {
    return input.get() == value.get() || input.get() == PyArray_BASE(value.array());
  };
  return std::any_of(inputs.begin(), inputs.end(), is_viewed) ? copy_of(value.array()) : value;
}

}  // namespace

bool Invocation::is_in_arena(int32_t operand) const {
  const int32_t buffer = program_.operands[operand].buffer;
  return buffer != kNone && program_.buffers[buffer].kind == BufferKind::Arena;
}

Ref Invocation::view(int32_t operand, bool writeable) {
  const MsdTensor &tensor = frame_.tensor(operand);
  PyArray_Descr *dtype = executable_.operands[operand].dtype;
  int64_t strides[NPY_MAXDIMS];
  for (int32_t axis = 0; axis < tensor.ndim; axis++) {
    // An axis of one element may have any stride, however large.
    strides[axis] = static_cast<uint64_t>(tensor.strides[axis]) * PyDataType_ELSIZE(dtype);
  }
  Ref array = Ref::steal(new_array(dtype, tensor.ndim, tensor.shape, strides, tensor.data,
                                   writeable ? NPY_ARRAY_WRITEABLE : 0));
  const int32_t buffer = program_.operands[operand].buffer;
  const BufferKind kind = program_.buffers[buffer].kind;
  PyObject *owner = kind == BufferKind::Arena      ? arena_.owner.get()
                    : kind == BufferKind::Constant ? executable_.constants[buffer]
                                                   : instance_->owners[buffer].get();
  require(PyArray_SetBaseObject(array.array(), Py_NewRef(owner)) == 0);
  return array;
}

Ref Invocation::copy(int32_t operand) {
  const MsdTensor &tensor = frame_.tensor(operand);
  if (!is_dense(tensor)) return copy_of(view(operand).array());
  Ref array = Ref::steal(new_array(executable_.operands[operand].dtype, tensor.ndim, tensor.shape));
  std::memcpy(PyArray_DATA(array.array()), tensor.data, dense_bytes(tensor));
  return array;
}

Ref Invocation::boxed(int32_t operand) const {
  const int32_t object_slot = executable_.operands[operand].object_slot;
  if (object_slot == kNone) return Ref::borrow(Py_None);
  return instance_->object_slots[object_slot]
             ? instance_->object_slots[object_slot]
             : Ref::borrow(executable_.object_slot_contents[object_slot]);
}

// An operand for another Program to read.
Ref Invocation::value(int32_t operand) {
  const int32_t buffer = program_.operands[operand].buffer;
  if (buffer == kNone) return boxed(operand);
  if (executable_.operands[operand].is_whole) return instance_->owners[buffer];
  const int64_t worth_viewing = std::max(kMinViewedBytes, frame_.arena_bytes() / kMinViewedShare);
  const bool is_small = dense_bytes(frame_.tensor(operand)) < worth_viewing;
  return is_in_arena(operand) && is_small ? copy(operand) : view(operand);
}

// An operand that outlives the Program.
Ref Invocation::owned_value(int32_t operand) {
  const int32_t buffer = program_.operands[operand].buffer;
  if (buffer == kNone) return boxed(operand);
  const bool has_own_array =
      executable_.operands[operand].is_whole && program_.buffers[buffer].kind == BufferKind::Output;
  return has_own_array ? instance_->owners[buffer] : copy(operand);
}

Refs Invocation::arguments_of(int32_t index) {
  const Step &step = program_.steps[index];
  Refs arguments(step.input_count);
  for (int32_t input = 0; input < step.input_count; input++) {
    arguments[input] = value(step.first_operand + input);
  }
  normalize(arguments);
  return arguments;
}

bool Invocation::perform(int32_t step, bool streams_are_active) {
  PyGILState_STATE gil{};
  if (streams_are_active) {
    gil = parking_at_shutdown(PyGILState_Ensure);
  } else {
    run_.gil.hold();
  }
  bool has_failed = false;
  try {
    perform_with_gil(step, streams_are_active);
  } catch (const PythonError &) {
    has_failed = true;
  } catch (const std::bad_alloc &) {
    PyErr_NoMemory();
    has_failed = true;
  }
  if (has_failed) run_.keep_error();
  if (streams_are_active) PyGILState_Release(gil);
  return !has_failed && !run_.is_terminated();
}

void Invocation::perform_with_gil(int32_t index, bool streams_are_active) {
  const Step &step = program_.steps[index];
  switch (step.kind) {
    case StepKind::Python:
      return call_python_kernel(index, streams_are_active);
    case StepKind::Call:
      return call_program(index);
    case StepKind::Collect:
      return collect(index);
    case StepKind::Store:
      run_.stored.emplace_back(callee(index), owned_value(step.first_operand));
      return;
    default:
      return write_results(index, {owned_value(step.first_operand)}, {});
  }
}

void Invocation::call_python_kernel(int32_t index, bool streams_are_active) {
  const Step &step = program_.steps[index];
  Refs inputs(step.input_count);
  std::vector<PyObject *> pointers(step.input_count);
  for (int32_t input = 0; input < step.input_count; input++) {
    const int32_t operand = step.first_operand + input;
    if (program_.operands[operand].buffer == kNone) {
      inputs[input] = read_only(boxed(operand));
    } else {
      // With other streams at work in it, the arena could not be left to a view that is kept.
      const bool must_copy = streams_are_active && is_in_arena(operand);
      inputs[input] = must_copy ? read_only(copy(operand)) : view(operand);
    }
    pointers[input] = inputs[input].get();
  }

  Ref returned;
  try {
    returned = call_python(executable_.step_objects[index], pointers.data(), pointers.size());
  } catch (const PythonError &) {
    raise(call_method(executable_.reporter, "python_failed", "(iO)", index, take_error().get()));
  }
  const bool is_several =
      PyTuple_Check(returned.get()) || (step.output_count > 1 && PyList_Check(returned.get()));
  Refs results = is_several ? items_of(returned.get()) : Refs{returned};
  returned = Ref();
  write_results(index, std::move(results), inputs);
  if (!streams_are_active) leave_arena_to_kept_views(index, inputs);
}

void Invocation::call_program(int32_t index) {
  const Refs arguments = arguments_of(index);
  Match match = find_or_plan(*callee(index).as<FunctionObject>(), arguments);
  write_results(index, run_.call(std::move(match), arguments), {});
  leave_arena_to_kept_views(index, arguments);
}

void Invocation::collect(int32_t index) {
  const Step &step = program_.steps[index];
  const ScanBuffer scan_buffer = std::exchange(frame_.scan_buffers[step.argument], ScanBuffer());
  const MsdTensor &item = frame_.tensor(step.first_operand);
  std::vector<int64_t> shape{scan_buffer.count};
  shape.insert(shape.end(), item.shape, item.shape + item.ndim);
  Ref array = Ref::steal(
      new_array(executable_.operands[step.first_operand].dtype, shape.size(), shape.data()));
  std::copy(scan_buffer.bytes.begin(), scan_buffer.bytes.end(), PyArray_BYTES(array.array()));
  write_results(index, {array}, {});
}

void Invocation::write_results(int32_t index, Refs results, const Refs &inputs) {
  const Step &step = program_.steps[index];
  for (int32_t output = 0; output < step.output_count; output++) {
    const int32_t operand = step.first_operand + step.input_count + output;
    const int32_t object_slot = executable_.operands[operand].object_slot;
    if (object_slot == kNone && program_.operands[operand].buffer == kNone) continue;
    if (static_cast<size_t>(output) >= results.size()) {
      raise(call_method(executable_.reporter, "too_few_results", "(in)", index,
                        static_cast<Py_ssize_t>(results.size())));
    }
    if (object_slot == kNone) {
      write_tensor(index, output, results[output]);
    } else {
      const bool may_view = step.kind == StepKind::Python;
      instance_->object_slots[object_slot] =
          may_view ? detached(results[output], inputs) : results[output];
    }
  }
}

void Invocation::write_tensor(int32_t index, int32_t output, const Ref &result) {
  const Step &step = program_.steps[index];
  const int32_t operand = step.first_operand + step.input_count + output;
  const MsdTensor &tensor = frame_.tensor(operand);
  PyArrayObject *array = result.array();
  const bool is_ready = PyArray_Check(result.get()) &&
                        has_shape(array, tensor.ndim, tensor.shape) &&
                        is_same_dtype(PyArray_DESCR(array), executable_.operands[operand].dtype);
  if (!is_ready) {
    call_method(executable_.reporter, "convert_result", "(iiOO)", index, output, result.get(),
                view(operand, true).get());
  } else if (PyArray_IS_C_CONTIGUOUS(array) && is_dense(tensor)) {
    std::memmove(tensor.data, PyArray_DATA(array), dense_bytes(tensor));
  } else {
    const Ref target = view(operand, true);
    require(parking_at_shutdown([&] { return PyArray_CopyInto(target.array(), array); }) == 0);
  }
}

// A view that something still refers to must keep its values, so the run moves to another arena.
void Invocation::leave_arena_to_kept_views(int32_t index, const Refs &inputs) {
  int64_t begin = INT64_MAX, end = 0;
  for (size_t input = 0; input < inputs.size(); input++) {
    const int32_t operand = program_.steps[index].first_operand + input;
    if (!is_in_arena(operand) || !inputs[input].is_shared()) continue;
    if (PyArray_BASE(inputs[input].array()) != arena_.owner.get()) continue;
    const int32_t buffer = program_.operands[operand].buffer;
    begin = std::min(begin, frame_.arena_offset(buffer));
    end = std::max(end, frame_.arena_offset(buffer) + frame_.extent(buffer));
  }
  if (begin >= end) return;
  ArenaPool::Lease fresh = lease_arena();
  std::memcpy(fresh.block->data(), arena_.block->data(), frame_.arena_bytes());
  frame_.bind(fresh.block->data());
  arena_.block->keep_only(begin, end);
  run_.arenas.disown(arena_.block);
  arena_ = std::move(fresh);
}

}  // namespace msd
