// Runs the steps of a frame that has been laid out and bound.
#pragma once

#include <cstdint>

#include "runtime/clock.h"
#include "runtime/frame.h"

namespace msd {

// The estimated work between two checkpoints.
constexpr int64_t kCheckpointWork = 10 * kMicrosecond;

// What a run needs from the program that started it. Returning false stops the run.
class Host {
 public:
  // Performs a step that `needs_host`. While streams are active, any of their threads may call.
  virtual bool perform(int32_t step, bool streams_are_active) = 0;
  // Called on the starting thread only: every so often, and before it waits for other threads.
  // `work_ahead` estimates the time until the next step that needs the host.
  virtual bool checkpoint(int64_t work_ahead) = 0;

 protected:
  ~Host() = default;
};

struct Outcome {
  enum Status { Finished, Deferred, KernelFailed, OutOfMemory, StoppedByHost };
  Status status = Finished;
  int32_t step = kNone;
  const char *message = nullptr;
};

// `budget` is the work left until the next checkpoint, and carries over from call to call.
Outcome execute(Frame &frame, Host &host, int64_t &budget);

}  // namespace msd
