#include "runtime/frame.h"

#include <algorithm>

#include "runtime/guard_bytes.h"
#include "runtime/thread_pool.h"

namespace msd {
namespace {

// No machine has this much memory, and sums of such sizes stay far from overflow.
constexpr int64_t kMaxBytes = int64_t(1) << 48;

constexpr int64_t kStepWork = 10;
constexpr int64_t kHostStepWork = 200;
constexpr int64_t kBytesPerNanosecond = 32;
constexpr int64_t kMacsPerNanosecond = 32;
constexpr int64_t kEndlessWork = int64_t(1) << 50;

int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

bool is_possible(int64_t bytes) { return bytes >= 0 && bytes <= kMaxBytes; }

bool has_negative_dim(const MsdTensor &tensor) {
  return tensor.ndim > 0 && *std::min_element(tensor.shape, tensor.shape + tensor.ndim) < 0;
}

bool has_no_elements(const MsdTensor &tensor) { return dense_bytes(tensor) == 0; }

// A broadcast axis counts once.
double distinct_bytes(const MsdTensor &tensor) {
  double bytes = tensor.dtype.bits / 8 * tensor.dtype.lanes;
  for (int32_t axis = 0; axis < tensor.ndim; axis++) {
    if (tensor.strides[axis] != 0 || tensor.shape[axis] == 0) bytes *= tensor.shape[axis];
  }
  return bytes;
}

}  // namespace

Frame::Frame(const Program &source)
    : program(source),
      steps(source.steps.size()),
      scan_buffers(source.scan_buffer_count),
      offered_(source.probe_count),
      registers_(source.registers.begin(), source.registers.end()),
      words_(source.word_registers.size()),
      offsets_(source.buffers.size()),
      extents_(source.buffers.size()),
      workspace_offsets_(source.stream_count),
      threads_{source.thread_count, &threads_, pooled_parallel_for} {
  for (const Buffer &buffer : program.buffers)
    bases_.push_back(static_cast<char *>(buffer.constant));
  for (const Operand &operand : program.operands) {
    if (operand.buffer != kNone) {
      const BufferKind kind = program.buffers[operand.buffer].kind;
      if (kind == BufferKind::Input || kind == BufferKind::Output)
        moving_operands_.push_back(tensors_.size());
    }
    tensors_.push_back({nullptr,
                        {1, 0},
                        operand.ndim,
                        operand.dtype,
                        words_.data() + operand.shape_word,
                        words_.data() + operand.strides_word,
                        0});
  }
  for (size_t index = 0; index < steps.size(); index++) {
    const Step &step = program.steps[index];
    MsdCall &call = steps[index].call;
    call.inputs = tensors_.data() + step.first_operand;
    call.outputs = call.inputs + step.input_count;
    call.input_count = step.input_count;
    call.output_count = step.output_count;
    call.params = words_.data() + step.params_word;
    call.param_count = step.param_count;
    call.threads = &threads_;
  }
}

bool Frame::accepts() {
  if (is_laid_out_ && offered_ == accepted_) return true;
  std::copy(offered_.begin(), offered_.end(), registers_.begin());
  if (!evaluate(program.guard_code, registers_.data())) return false;
  accepted_ = offered_;
  is_laid_out_ = false;
  return true;
}

int32_t Frame::resize() {
  evaluate(program.layout_code, registers_.data());
  for (size_t index = 0; index < words_.size(); index++) {
    words_[index] = saturated(registers_[program.word_registers[index]]);
  }
  is_bound_ = false;
  int32_t impossible = place_buffers();
  if (impossible == kNone) impossible = size_steps();
  if (impossible != kNone) return impossible;
  estimate_work();
  is_laid_out_ = true;
  return kNone;
}

int32_t Frame::place_buffers() {
  const int64_t guard = program.guard_bytes ? kGuardBytes : 0;
  arena_bytes_ = 0;
  for (size_t index = 0; index < program.buffers.size(); index++) {
    const Buffer &buffer = program.buffers[index];
    int64_t size = words_[buffer.size_word];
    if (!is_possible(size)) return buffer.first_step;
    if (buffer.kind != BufferKind::Arena) continue;
    int64_t start = guard;
    if (buffer.overwrites != kNone) {
      start = offsets_[buffer.overwrites];
      size = std::max(size, extents_[buffer.overwrites]);
    } else {
      for (int32_t lower : buffer.below) {
        start = std::max(start, aligned(offsets_[lower] + extents_[lower]) + 2 * guard);
      }
    }
    offsets_[index] = start;
    extents_[index] = size;
    arena_bytes_ = std::max(arena_bytes_, aligned(start + size) + guard);
    if (!is_possible(arena_bytes_)) return buffer.first_step;
  }
  return kNone;
}

int32_t Frame::size_steps() {
  std::vector<int64_t> &most = workspace_offsets_;
  std::fill(most.begin(), most.end(), 0);
  for (size_t index = 0; index < steps.size(); index++) {
    const Step &step = program.steps[index];
    SizedStep &sized = steps[index];
    const MsdTensor *outputs = sized.call.outputs, *end = outputs + step.output_count;
    if (std::any_of(sized.call.inputs, end, has_negative_dim)) return index;
    if (step.kind != StepKind::Kernel) continue;
    sized.is_empty = outputs != end && std::all_of(outputs, end, has_no_elements);
    const bool has_workspace = step.kernel->workspace && !sized.is_empty;
    sized.workspace_bytes = has_workspace ? step.kernel->workspace(step.state, &sized.call) : 0;
    if (!is_possible(sized.workspace_bytes)) return index;
    most[step.stream] = std::max(most[step.stream], sized.workspace_bytes);
  }
  const int64_t guard = program.guard_bytes ? kGuardBytes : 0;
  for (int32_t stream = 0; stream < program.stream_count; stream++) {
    const int64_t bytes = most[stream];
    workspace_offsets_[stream] = arena_bytes_ + guard;
    arena_bytes_ += aligned(bytes) + 2 * guard;
  }
  return kNone;
}

void Frame::estimate_work() {
  int64_t ahead = 0;
  for (int32_t index = static_cast<int32_t>(steps.size()) - 1; index >= 0; index--) {
    const Step &step = program.steps[index];
    SizedStep &sized = steps[index];
    if (needs_host(step.kind)) {
      sized.work = kHostStepWork;
      ahead = 0;
    } else {
      const int64_t macs = std::clamp<int64_t>(words_[step.macs_word], 0, kEndlessWork);
      sized.work = kStepWork + traffic(index) / kBytesPerNanosecond + macs / kMacsPerNanosecond;
      const bool spins = step.kind == StepKind::Jump && step.argument;
      ahead = spins ? kEndlessWork : std::min(ahead + sized.work, kEndlessWork);
    }
    sized.work_ahead = ahead;
  }
}

int64_t Frame::traffic(int32_t index) const {
  const Step &step = program.steps[index];
  const MsdCall &call = steps[index].call;
  const bool looks_up = step.kind == StepKind::Kernel && step.argument;
  double total = 0;
  for (int32_t operand = 0; operand < call.input_count + call.output_count; operand++) {
    const double bytes = distinct_bytes(call.inputs[operand]);
    total += operand == 0 && looks_up ? std::min(bytes, distinct_bytes(call.outputs[0])) : bytes;
  }
  return total < kMaxBytes ? static_cast<int64_t>(total) : kMaxBytes;
}

int32_t Frame::step_with_largest_need() const {
  int32_t culprit = 0;
  int64_t largest = -1;
  auto consider = [&](int32_t step, int64_t bytes) {
    if (bytes <= largest) return;
    culprit = step;
    largest = bytes;
  };
  for (const Buffer &buffer : program.buffers) {
    if (buffer.kind == BufferKind::Arena) consider(buffer.first_step, words_[buffer.size_word]);
  }
  for (size_t index = 0; index < steps.size(); index++)
    consider(index, steps[index].workspace_bytes);
  return culprit;
}

void Frame::point(int32_t index) {
  const Operand &operand = program.operands[index];
  // The offset of an empty view may lie anywhere, so this avoids pointer arithmetic.
  const uint64_t item_bytes = operand.dtype.bits / 8 * operand.dtype.lanes;
  const auto base = reinterpret_cast<uintptr_t>(bases_[operand.buffer]);
  tensors_[index].data = reinterpret_cast<void *>(base + words_[operand.offset_word] * item_bytes);
}

void Frame::bind(char *arena) {
  if (is_bound_ && arena == arena_) {
    for (int32_t operand : moving_operands_) point(operand);
    return;
  }
  for (size_t index = 0; index < bases_.size(); index++) {
    if (program.buffers[index].kind == BufferKind::Arena) bases_[index] = arena + offsets_[index];
  }
  for (size_t index = 0; index < tensors_.size(); index++) {
    if (program.operands[index].buffer != kNone) point(index);
  }
  for (size_t index = 0; index < steps.size(); index++) {
    steps[index].call.workspace = arena + workspace_offsets_[program.steps[index].stream];
  }
  arena_ = arena;
  is_bound_ = true;
}

}  // namespace msd
