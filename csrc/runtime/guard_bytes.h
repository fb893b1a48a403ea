// A debugging aid that catches kernels which write outside their buffers or trust stale memory.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/frame.h"

namespace msd {

constexpr int64_t kGuardBytes = 256;

// Watches one run of a Program that was linked with guard bytes.
class GuardBytes {
 public:
  explicit GuardBytes(const Frame &frame);

  // Poisons a step's workspace and the buffers that it is the first to write, and fences them.
  void arm(int32_t step);
  // Returns what the step has damaged since `arm`, or null.
  const char *damage(int32_t step) const;

 private:
  struct Range {
    char *start;
    int64_t bytes;
  };

  Range range_of(int32_t buffer) const;
  Range workspace_of(int32_t step) const;
  std::vector<int32_t> written_buffers(int32_t step) const;

  const Frame &frame_;
  std::vector<bool> is_written_;
};

}  // namespace msd
