#include "runtime/guard_bytes.h"

#include <algorithm>
#include <cstring>

namespace msd {
namespace {

// Reads as NaN in every float type, and as -1 in every integer type.
constexpr char kPoison = static_cast<char>(0xFF);
// Differs from the poison, so that poison which is copied past an end shows too.
constexpr char kFence = static_cast<char>(0xA5);

void fence(char *start, int64_t bytes) {
  std::memset(start - kGuardBytes, kFence, kGuardBytes);
  std::memset(start + bytes, kFence, kGuardBytes);
}

bool is_fenced(const char *start, int64_t bytes) {
  return std::count(start - kGuardBytes, start, kFence) == kGuardBytes &&
         std::count(start + bytes, start + bytes + kGuardBytes, kFence) == kGuardBytes;
}

}  // namespace

GuardBytes::GuardBytes(const Frame &frame)
    : frame_(frame), is_written_(frame.program.buffers.size()) {
  std::memset(frame.arena(), kPoison, frame.arena_bytes());
}

GuardBytes::Range GuardBytes::range_of(int32_t buffer) const {
  return {frame_.arena() + frame_.arena_offset(buffer), frame_.extent(buffer)};
}

GuardBytes::Range GuardBytes::workspace_of(int32_t step) const {
  const SizedStep &sized = frame_.steps[step];
  return {static_cast<char *>(sized.call.workspace), sized.workspace_bytes};
}

std::vector<int32_t> GuardBytes::written_buffers(int32_t index) const {
  const Program &program = frame_.program;
  const Step &step = program.steps[index];
  std::vector<int32_t> buffers;
  for (int32_t output = 0; output < step.output_count; output++) {
    const int32_t buffer = program.operands[step.first_operand + step.input_count + output].buffer;
    if (buffer != kNone && program.buffers[buffer].kind == BufferKind::Arena)
      buffers.push_back(buffer);
  }
  return buffers;
}

void GuardBytes::arm(int32_t step) {
  for (int32_t buffer : written_buffers(step)) {
    const Range range = range_of(buffer);
    const bool is_fresh =
        !is_written_[buffer] && frame_.program.buffers[buffer].overwrites == kNone;
    if (is_fresh) std::memset(range.start, kPoison, range.bytes);
    is_written_[buffer] = true;
    fence(range.start, range.bytes);
  }
  const Range workspace = workspace_of(step);
  std::memset(workspace.start, kPoison, workspace.bytes);
  fence(workspace.start, workspace.bytes);
}

const char *GuardBytes::damage(int32_t step) const {
  for (int32_t buffer : written_buffers(step)) {
    const Range range = range_of(buffer);
    if (!is_fenced(range.start, range.bytes)) return "it wrote outside an output's buffer";
  }
  const Range workspace = workspace_of(step);
  return is_fenced(workspace.start, workspace.bytes) ? nullptr : "it wrote outside its workspace";
}

}  // namespace msd
