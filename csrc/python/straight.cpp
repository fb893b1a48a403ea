#include "python/straight.h"

#include <algorithm>
#include <cstring>

#include "ms_dispatch/extension.h"
#include "python/function.h"
#include "runtime/executor.h"

namespace msd {
namespace {

// Returns the step that failed and sets `message`, or returns kNone.
int32_t run_kernels(Frame &frame, const char **message) {
  const Step *step = frame.program.steps.data();
  for (SizedStep &sized : frame.steps) {
    if (!sized.is_empty && step->kernel->run(step->state, &sized.call) != MSD_OK) {
      *message = std::exchange(sized.call.error, nullptr);
      return static_cast<int32_t>(&sized - frame.steps.data());
    }
    step++;
  }
  return kNone;
}

// Room on the stack for dense copies of small strided arrays, which cost NumPy more than the call.
class DenseCopies {
 public:
  // The array's own data if it is dense, else a copy, or null where there is no room for one.
  void *data_of(PyArrayObject *array) {
    return PyArray_IS_C_CONTIGUOUS(array) ? PyArray_DATA(array) : copy(array);
  }

 private:
  [[gnu::noinline]] void *copy(PyArrayObject *array) {
    const int64_t bytes = PyArray_NBYTES(array);
    if (bytes > kBytes - used_) return nullptr;
    char *to = room_ + used_;
    switch (PyArray_ITEMSIZE(array)) {
      case 1:
        gather<1>(array, 0, PyArray_BYTES(array), to);
        break;
      case 2:
        gather<2>(array, 0, PyArray_BYTES(array), to);
        break;
      case 4:
        gather<4>(array, 0, PyArray_BYTES(array), to);
        break;
      case 8:
        gather<8>(array, 0, PyArray_BYTES(array), to);
        break;
      default:
        return nullptr;
    }
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    return to;
  }

  // Copies the part of the array from `axis` on, and returns where the copy ends.
  template <int Width>
  static char *gather(PyArrayObject *array, int axis, const char *from, char *to) {
    const npy_intp length = PyArray_DIM(array, axis), stride = PyArray_STRIDE(array, axis);
    if (axis + 1 < PyArray_NDIM(array)) {
      for (npy_intp at = 0; at < length; at++) {
        to = gather<Width>(array, axis + 1, from + at * stride, to);
      }
      return to;
    }
    for (npy_intp at = 0; at < length; at++)
      std::memcpy(to + at * Width, from + at * stride, Width);
    return to + length * Width;
  }

  static constexpr int64_t kBytes = 4096;
  alignas(kAlignment) char room_[kBytes];
  int64_t used_ = 0;
};

// One small call. A kernel may call back into Python, so the instance is reserved as in any run.
class StraightCall {
 public:
  explicit StraightCall(Match match)
      : owner_(std::move(match.executable)),
        executable_(owner_.as<ExecutableObject>()->executable),
        instance_(std::move(match.instance)),
        frame_(instance_->frame) {}

  ~StraightCall() { executable_.put_back_unused(std::move(instance_)); }

  // Empty where the call is one for the executor.
  Ref run(ArenaPool &arenas, PyObject *const *arguments, PyObject *out) {
    if (frame_.lay_out() != kNone || frame_.steps[0].work_ahead > kCheckpointWork) return {};
    if (out && !can_write(out, arguments)) return {};
    arenas.age();
    const ArenaPool::Lease arena = arenas.lease(frame_.arena_bytes());
    if (!arena.owner) return {};
    DenseCopies copies;
    for (const Parameter &parameter : executable_.parameters) {
      void *data = copies.data_of(as_array(*arguments++));
      if (!data) return {};
      frame_.set_base(parameter.slot, data);
    }
    Ref results = bind_results(out);
    frame_.bind(arena.block->data());
    const char *message;
    const int32_t failed = run_kernels(frame_, &message);
    if (failed == kNone) return results;
    raise(call_method(executable_.reporter, "kernel_failed", "(iy)", failed, message));
  }

 private:
  bool can_write(PyObject *out, PyObject *const *arguments) const {
    if (executable_.results.size() != 1) return false;
    const int32_t operand = executable_.results[0];
    // A strided argument is read from its copy.
    auto overlaps = [&](PyObject *argument) {
      PyArrayObject *array = as_array(argument);
      return PyArray_IS_C_CONTIGUOUS(array) && overlap(as_array(out), array);
    };
    return can_hold(out, frame_.tensor(operand), executable_.operands[operand].dtype) &&
           std::none_of(arguments, arguments + executable_.parameters.size(), overlaps);
  }

  Ref bind_results(PyObject *out) {
    const std::vector<int32_t> &operands = executable_.results;
    if (operands.size() == 1) return bind_result(operands[0], out);
    Ref results = Ref::steal(PyTuple_New(operands.size()));
    for (size_t index = 0; index < operands.size(); index++) {
      PyTuple_SET_ITEM(results.get(), index, bind_result(operands[index], nullptr).release());
    }
    return results;
  }

  Ref bind_result(int32_t operand, PyObject *out) {
    PyArray_Descr *dtype = executable_.operands[operand].dtype;
    const MsdTensor &tensor = frame_.tensor(operand);
    Ref result = out ? Ref::borrow(out) : Ref::steal(new_array(dtype, tensor.ndim, tensor.shape));
    frame_.set_base(executable_.program.operands[operand].buffer, PyArray_DATA(result.array()));
    return result;
  }

  Ref owner_;
  Executable &executable_;
  std::unique_ptr<Instance> instance_;
  Frame &frame_;
};

Match find_straight(FunctionObject &function, PyObject *const *arguments, Py_ssize_t count) {
  const Locked locked(function.lock);
  Refs &cache = function.cache;
  for (auto entry = cache.begin(); entry != cache.end(); ++entry) {
    Executable &executable = entry->as<ExecutableObject>()->executable;
    auto instance = executable.is_straight ? executable.match(arguments, count) : nullptr;
    if (!instance) continue;
    if (entry != cache.begin()) std::rotate(cache.begin(), entry, entry + 1);
    return {cache.front(), std::move(instance)};
  }
  return {};
}

// A frame and an arena of its own, so that a run touches nothing of Python's.
class Resolved : public MsdResolved {
 public:
  Resolved(Match match, Refs arguments, const std::vector<int32_t> &moving)
      : MsdResolved{enter},
        match_(std::move(match)),
        executable_(match_.executable.as<ExecutableObject>()->executable),
        frame_(match_.instance->frame),
        fixed_(std::move(arguments)),
        moving_(moving) {
    executable_.lay_out(frame_);
    arena_ = Block::allocate(frame_.arena_bytes());
    if (!arena_) throw std::bad_alloc();
    for (size_t index = 0; index < fixed_.size(); index++) {
      frame_.set_base(executable_.parameters[index].slot, PyArray_DATA(fixed_[index].array()));
    }
    for (int32_t input = 0; input < static_cast<int32_t>(moving_.size()); input++) {
      note_deciding_elements(input);
      fixed_[moving_[input]] = Ref();
    }
    for (int32_t operand : executable_.results) {
      results_.push_back(frame_.tensor(operand));
      results_.back().data = nullptr;
    }
    input_count = static_cast<int32_t>(moving_.size());
    output_count = static_cast<int32_t>(results_.size());
    outputs = results_.data();
  }

 private:
  // An element that the Program was planned for, such as one of a reduction's axes.
  struct DecidingElement {
    int32_t input;
    int64_t offset;
    std::vector<char> bytes;
  };

  void note_deciding_elements(int32_t input) {
    PyArrayObject *array = fixed_[moving_[input]].array();
    for (const Probe &probe : executable_.probes) {
      if (probe.argument != moving_[input] || probe.axis != kNone) continue;
      const int64_t offset = probe.element * PyArray_ITEMSIZE(array);
      const char *first = PyArray_BYTES(array) + offset;
      deciding_.push_back({input, offset, {first, first + PyArray_ITEMSIZE(array)}});
    }
  }

  static int enter(MsdResolved *self, const void *const *inputs, void *const *outputs) {
    return static_cast<Resolved *>(self)->run_on(inputs, outputs);
  }

  int run_on(const void *const *inputs, void *const *results) {
    for (const auto &[input, offset, bytes] : deciding_) {
      const char *given = static_cast<const char *>(inputs[input]) + offset;
      if (std::memcmp(given, bytes.data(), bytes.size()) == 0) continue;
      error = "an input that decides the shapes has other values than it was resolved with";
      return MSD_FAILED;
    }
    for (int32_t position : moving_) {
      frame_.set_base(executable_.parameters[position].slot, const_cast<void *>(*inputs++));
    }
    for (int32_t operand : executable_.results) {
      frame_.set_base(executable_.program.operands[operand].buffer, *results++);
    }
    frame_.bind(arena_->data());
    if (run_kernels(frame_, &error) == kNone) return MSD_OK;
    if (!error) error = "the kernel gave no reason";
    return MSD_FAILED;
  }

  Match match_;
  const Executable &executable_;
  Frame &frame_;
  Refs fixed_;
  std::vector<int32_t> moving_;
  std::vector<DecidingElement> deciding_;
  std::vector<MsdTensor> results_;
  std::unique_ptr<Block> arena_;
};

}  // namespace

PyObject *call_straight(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *out) {
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *argument = arguments[index];
    if (!PyArray_CheckExact(argument) || !PyArray_ISBEHAVED_RO(as_array(argument))) return nullptr;
  }
  return entry_point([&] {
    FunctionObject &function = *reinterpret_cast<FunctionObject *>(self);
    Match match = find_straight(function, arguments, count);
    if (!match.instance) return Ref();
    return StraightCall(std::move(match)).run(function.arenas, arguments, out);
  });
}

Ref resolve(PyObject *function, Refs arguments, const std::vector<int32_t> &moving) {
  normalize(arguments);
  Match match = find_or_plan(*reinterpret_cast<FunctionObject *>(function), arguments);
  if (!match.executable.as<ExecutableObject>()->executable.is_straight) return Ref::borrow(Py_None);
  auto resolved = std::make_unique<Resolved>(std::move(match), std::move(arguments), moving);
  auto destroy = [](PyObject *capsule) { delete static_cast<Resolved *>(msd_resolved(capsule)); };
  MsdResolved *visible = resolved.get();
  Ref capsule = Ref::steal(PyCapsule_New(visible, MSD_RESOLVED_CAPSULE, destroy));
  resolved.release();
  return capsule;
}

}  // namespace msd
