#include "python/invocation.h"

#include <algorithm>

namespace msd {
namespace {

constexpr Py_ssize_t kSlotAndResult = 2;

// A boxed result for the caller. It may have been an input or a constant, unless it has no more
// references than the `known` ones. With no GIL they cannot be counted exactly.
Ref unshared(PyObject *value, Py_ssize_t known) {
  const bool is_fresh = kHasGil && Py_REFCNT(value) <= known;
  if (PyArray_Check(value)) {
    PyArrayObject *array = as_array(value);
    if (is_fresh && PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA)) {
      return Ref::borrow(value);
    }
    return copy_of(array);
  }
  if (PyDict_Check(value)) return is_fresh ? Ref::borrow(value) : Ref::steal(PyDict_Copy(value));
  if (!PyList_Check(value)) return Ref::borrow(value);
  require(Py_EnterRecursiveCall(" in a sequence") == 0);
  struct Leaving {
    ~Leaving() { Py_LeaveRecursiveCall(); }
  } leaving;
  Refs items = items_of(value);
  for (Ref &item : items) item = unshared(item.get(), is_fresh ? kSlotAndResult : 0);
  return list_of(std::move(items));
}

}  // namespace

Invocation::Invocation(Run &run, Match match)
    : run_(run),
      owner_(std::move(match.executable)),
      executable_(owner_.as<ExecutableObject>()->executable),
      program_(executable_.program),
      instance_(std::move(match.instance)),
      frame_(instance_->frame) {}

Invocation::~Invocation() {
  for (const Growth &growth : executable_.growths) restore_copy(growth, frame_);
  executable_.put_back(std::move(instance_));
}

int32_t Invocation::run(Refs arguments, PyObject *out) {
  if (run_.is_terminated()) report({Outcome::StoppedByHost});
  executable_.lay_out(frame_);
  bind_arguments(std::move(arguments));
  if (run_.is_in_call()) grow_outputs();
  allocate_outputs(out);
  arena_ = lease_arena();
  frame_.bind(arena_.block->data());

  const Outcome outcome = execute(frame_, *this, run_.budget);
  run_.gil.hold();
  if (!frame_.spans.empty()) hand_over_spans();
  if (outcome.status != Outcome::Finished && outcome.status != Outcome::Deferred) report(outcome);
  return outcome.step;
}

void Invocation::bind_arguments(Refs arguments) {
  for (size_t index = 0; index < arguments.size(); index++) {
    const Parameter &parameter = executable_.parameters[index];
    if (parameter.dtype) frame_.set_base(parameter.slot, PyArray_DATA(arguments[index].array()));
    Refs &slots = parameter.dtype ? instance_->owners : instance_->object_slots;
    slots[parameter.slot] = std::move(arguments[index]);
  }
}

bool Invocation::can_hold(PyObject *candidate, int32_t operand) const {
  return msd::can_hold(candidate, frame_.tensor(operand), executable_.operands[operand].dtype);
}

bool Invocation::can_hold_result(PyObject *out, int32_t operand) const {
  if (executable_.results.empty() ||
      program_.operands[executable_.results[0]].buffer != program_.operands[operand].buffer) {
    return false;
  }
  auto overlaps = [&](const Parameter &parameter) {
    return parameter.dtype && overlap(as_array(out), instance_->owners[parameter.slot].array());
  };
  return can_hold(out, operand) &&
         std::none_of(executable_.parameters.begin(), executable_.parameters.end(), overlaps);
}

// A copy of the stream, its initial state, or a view that a kernel kept may still hold the spare.
Ref Invocation::take_spare(int32_t operand) {
  if (!run_.spares || run_.spares->empty()) return Ref();
  Ref spare = std::move(run_.spares->back());
  run_.spares->pop_back();
  return spare && !spare.is_shared() && can_hold(spare.get(), operand) ? spare : Ref();
}

void Invocation::grow_outputs() {
  Refs &owners = instance_->owners;
  for (const Growth &growth : executable_.growths) {
    owners[program_.operands[growth.whole].buffer] =
        grow(growth, frame_, owners, executable_.operands[growth.whole].dtype);
  }
}

void Invocation::allocate_outputs(PyObject *out) {
  for (size_t index = 0; index < executable_.allocated.size(); index++) {
    const int32_t operand = executable_.allocated[index];
    const int32_t buffer = program_.operands[operand].buffer;
    Ref &owner = instance_->owners[buffer];
    if (index >= executable_.first_state) {
      owner = take_spare(operand);
    } else if (out && can_hold_result(out, operand)) {
      owner = Ref::borrow(out);
    }
    if (!owner) {
      const MsdTensor &tensor = frame_.tensor(operand);
      PyObject *array = new_array(executable_.operands[operand].dtype, tensor.ndim, tensor.shape);
      if (!array) out_of_memory(program_.buffers[buffer].first_step, dense_bytes(tensor));
      owner = Ref::steal(array);
    }
    frame_.set_base(buffer, PyArray_DATA(owner.array()));
  }
}

ArenaPool::Lease Invocation::lease_arena() {
  ArenaPool::Lease lease = run_.arenas.lease(frame_.arena_bytes());
  if (!lease.owner) out_of_memory(frame_.step_with_largest_need(), frame_.arena_bytes());
  return lease;
}

void Invocation::hand_over_spans() {
  const std::vector<Span> spans = std::move(frame_.spans);
  if (!run_.control) return;
  const Ref tasks = Ref::steal(PyObject_GetAttrString(executable_.reporter, "tasks"));
  for (const Span &span : spans) {
    const long long begin = span.begin, end = span.end, bytes = frame_.traffic(span.step);
    const long long macs = frame_.word(program_.steps[span.step].macs_word);
    const Ref task = Ref::steal(PySequence_GetItem(tasks.get(), span.step));
    const Ref row =
        Ref::steal(Py_BuildValue("(OiLLLL)", task.get(), span.stream, begin, end, macs, bytes));
    require(PyList_Append(run_.control->spans, row.get()) == 0);
  }
}

void Invocation::report(const Outcome &outcome) {
  PyObject *reporter = executable_.reporter;
  if (outcome.status == Outcome::KernelFailed) {
    raise(call_method(reporter, "kernel_failed", "(iy)", outcome.step, outcome.message));
  }
  if (outcome.status == Outcome::OutOfMemory) out_of_memory(outcome.step, 0);
  raise(run_.error ? std::move(run_.error) : call_method(reporter, "terminated", "()"));
}

void Invocation::out_of_memory(int32_t step, int64_t bytes) {
  PyErr_Clear();
  raise(call_method(executable_.reporter, "out_of_memory", "(iL)", step,
                    static_cast<long long>(bytes)));
}

Refs Invocation::results(bool for_caller) {
  Refs values;
  values.reserve(executable_.results.size());
  for (int32_t operand : executable_.results) {
    Ref result = owned_value(operand);
    if (for_caller && executable_.operands[operand].object_slot != kNone) {
      result = unshared(result.get(), kSlotAndResult);
    }
    values.push_back(std::move(result));
  }
  return values;
}

}  // namespace msd
