// One Program's part in a run: its memory, and the steps that work on Python objects.
#pragma once

#include <memory>

#include "python/api.h"
#include "python/run.h"
#include "runtime/executor.h"

namespace msd {

class Invocation final : Host {
 public:
  Invocation(Run &run, Match match);
  ~Invocation();

  // Returns the deferred step that ended the Program, or kNone if it ran to its end.
  int32_t run(Refs arguments, PyObject *out);
  // With `for_caller`, nothing in the results is shared with anything else.
  Refs results(bool for_caller);
  // The Function that a deferred or calling step leads to, and its normalized arguments.
  Ref callee(int32_t step) const { return Ref::borrow(executable_.step_objects[step]); }
  Refs arguments_of(int32_t step);

 private:
  // invocation.cpp: setting up, and winding up.
  void bind_arguments(Refs arguments);
  void grow_outputs();
  void allocate_outputs(PyObject *out);
  bool can_hold(PyObject *candidate, int32_t operand) const;
  bool can_hold_result(PyObject *out, int32_t operand) const;
  Ref take_spare(int32_t operand);
  ArenaPool::Lease lease_arena();
  void hand_over_spans();
  [[noreturn]] void report(const Outcome &outcome);
  [[noreturn]] void out_of_memory(int32_t step, int64_t bytes);
  bool checkpoint(int64_t work_ahead) override { return run_.checkpoint(work_ahead); }

  // host_steps.cpp: operands as Python objects, and the steps that need them.
  bool perform(int32_t step, bool streams_are_active) override;
  void perform_with_gil(int32_t step, bool streams_are_active);
  void call_python_kernel(int32_t step, bool streams_are_active);
  void call_program(int32_t step);
  void collect(int32_t step);
  void write_results(int32_t step, Refs results, const Refs &inputs);
  void write_tensor(int32_t step, int32_t output, const Ref &result);
  void leave_arena_to_kept_views(int32_t step, const Refs &inputs);

  bool is_in_arena(int32_t operand) const;
  Ref view(int32_t operand, bool writeable = false);
  Ref copy(int32_t operand);
  Ref boxed(int32_t operand) const;
  Ref value(int32_t operand);
  Ref owned_value(int32_t operand);

  Run &run_;
  Ref owner_;
  Executable &executable_;
  const Program &program_;
  std::unique_ptr<Instance> instance_;
  Frame &frame_;
  ArenaPool::Lease arena_;
};

}  // namespace msd
