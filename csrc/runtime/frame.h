// The state of one run of a Program: its tensors, at the sizes and addresses of that run.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/program.h"

namespace msd {

constexpr int64_t kAlignment = 64;

// A step at the current sizes. Work is a rough time in nanoseconds.
struct SizedStep {
  MsdCall call{};
  int64_t work = 0;
  int64_t work_ahead = 0;  // of this step and those that follow it without the host
  bool is_empty = false;   // it has outputs, and none has an element
  int64_t workspace_bytes = 0;
};

// Equal-sized items, gathered while a loop runs.
struct ScanBuffer {
  std::vector<char> bytes;
  int64_t count = 0;
};

// The time that a step took.
struct Span {
  int32_t step;
  int32_t stream;
  int64_t begin;
  int64_t end;
};

// A frame serves one run at a time, and redoes only the work that the next run makes stale.
class Frame {
 public:
  explicit Frame(const Program &program);
  Frame(const Frame &) = delete;

  // Where the caller writes the probes of a call, before asking `accepts`.
  int64_t *probes() { return offered_.data(); }
  // Whether the guards hold for the probes. If so, `lay_out` must come next.
  bool accepts();
  // Works out every size. Returns kNone, or the step whose sizes are impossible.
  int32_t lay_out() { return is_laid_out_ ? kNone : resize(); }

  int64_t arena_bytes() const { return arena_bytes_; }
  int32_t step_with_largest_need() const;

  void set_base(int32_t buffer, void *data) { bases_[buffer] = static_cast<char *>(data); }
  // Points every tensor at its data, once each input and output buffer has a base.
  void bind(char *arena);

  int64_t word(int32_t index) const { return words_[index]; }
  int64_t arena_offset(int32_t buffer) const { return offsets_[buffer]; }
  int64_t extent(int32_t buffer) const { return extents_[buffer]; }
  char *arena() const { return arena_; }
  const MsdTensor &tensor(int32_t operand) const { return tensors_[operand]; }
  // The bytes that a step reads and writes, counting a broadcast element once.
  int64_t traffic(int32_t step) const;

  const Program &program;
  std::vector<SizedStep> steps;
  std::vector<ScanBuffer> scan_buffers;
  std::vector<Span> spans;

 private:
  int32_t resize();
  int32_t place_buffers();
  int32_t size_steps();
  void estimate_work();
  void point(int32_t operand);

  std::vector<int64_t> offered_, accepted_;
  std::vector<Wide> registers_;
  std::vector<int64_t> words_;
  std::vector<int64_t> offsets_, extents_;
  std::vector<int64_t> workspace_offsets_;  // one for each stream
  std::vector<char *> bases_;
  std::vector<MsdTensor> tensors_;
  std::vector<int32_t> moving_operands_;  // those in input and output buffers
  MsdThreads threads_;
  char *arena_ = nullptr;
  int64_t arena_bytes_ = 0;
  bool is_laid_out_ = false;
  bool is_bound_ = false;
};

// Whether the elements lie in C order without gaps.
inline bool is_dense(const MsdTensor &tensor) {
  int64_t step = 1;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; axis--) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != step) return false;
    if (__builtin_mul_overflow(step, tensor.shape[axis], &step)) return false;
  }
  return true;
}

// The bytes of a tensor whose elements lie without gaps.
inline int64_t dense_bytes(const MsdTensor &tensor) {
  int64_t bytes = tensor.dtype.bits / 8 * tensor.dtype.lanes;
  for (int32_t axis = 0; axis < tensor.ndim; axis++) {
    if (__builtin_mul_overflow(bytes, tensor.shape[axis], &bytes)) bytes = INT64_MAX;
  }
  return bytes;
}

}  // namespace msd
