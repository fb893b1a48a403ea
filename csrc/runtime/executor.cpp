#include "runtime/executor.h"

#include <atomic>
#include <mutex>
#include <new>
#include <optional>

#include "runtime/events.h"
#include "runtime/guard_bytes.h"
#include "runtime/interruption.h"
#include "runtime/worker.h"

namespace msd {
namespace {

// A kernel with this much work can be stopped between its items.
constexpr int64_t kInterruptibleWork = 2 * kMillisecond;
constexpr int64_t kLongWait = INT64_MAX;

bool is_builtin(const MsdKernel &kernel) { return kernel.op == nullptr; }

int64_t selector(const MsdTensor &tensor) {
  switch (tensor.dtype.bits) {
    case 8:
      return *static_cast<const uint8_t *>(tensor.data) != 0;
    case 32:
      return *static_cast<const int32_t *>(tensor.data);
    default:
      return *static_cast<const int64_t *>(tensor.data);
  }
}

// One thread's progress through the steps.
struct Lane {
  int32_t stream = 0;
  int64_t budget = 0;
  Events *events = nullptr;  // set while streams are active
  int64_t span_begin = 0;
};

class Execution {
 public:
  Execution(Frame &frame, Host &host) : frame_(frame), program_(frame.program), host_(host) {
    if (program_.guard_bytes) guard_bytes_.emplace(frame);
  }

  Outcome run(int64_t &budget) {
    Lane lane{0, budget};
    walk(lane, 0, static_cast<int32_t>(program_.steps.size()));
    budget = lane.budget;
    return outcome_;
  }

 private:
  void walk(Lane &lane, int32_t index, int32_t end) {
    while (index < end && !is_stopped()) {
      SizedStep &sized = frame_.steps[index];
      lane.budget -= sized.work;
      if (lane.budget < 0 && !checkpoint(lane, sized.work_ahead)) return;
      const Step &step = program_.steps[index];
      if (step.kind == StepKind::Kernel) {
        if (!sized.is_empty) run_kernel(lane, index);
        index++;
      } else {
        index = run_other(lane, index);
      }
    }
  }

  bool is_stopped() const { return is_stopped_.load(std::memory_order_relaxed); }

  // The first reason to stop is the one that is reported.
  void stop(Outcome::Status status, int32_t step = kNone, const char *message = nullptr) {
    if (!is_stopped_.exchange(true)) outcome_ = {status, step, message};
  }

  bool checkpoint(Lane &lane, int64_t work_ahead) {
    lane.budget = kCheckpointWork;
    if (lane.stream == 0 && !is_stopped()) {
      if (!host_.checkpoint(lane.events ? kLongWait : work_ahead)) stop(Outcome::StoppedByHost);
    }
    return !is_stopped();
  }

  void run_kernel(Lane &lane, int32_t index) {
    const Step &step = program_.steps[index];
    SizedStep &sized = frame_.steps[index];
    if (guard_bytes_) guard_bytes_->arm(index);
    const bool is_long = sized.work > kInterruptibleWork && is_builtin(*step.kernel);
    const int status = is_long ? run_long_kernel(lane, step, sized.call)
                               : step.kernel->run(step.state, &sized.call);
    if (status != MSD_OK) {
      stop(Outcome::KernelFailed, index, sized.call.error);
      sized.call.error = nullptr;
    } else if (guard_bytes_) {
      if (const char *damage = guard_bytes_->damage(index)) {
        stop(Outcome::KernelFailed, index, damage);
      }
    }
  }

  int run_long_kernel(Lane &lane, const Step &step, MsdCall &call) {
    auto look_around = [&] { checkpoint(lane, kLongWait); };
    return run_interruptibly(*step.kernel, call, look_around, is_stopped_);
  }

  // Returns the step to go on with.
  int32_t run_other(Lane &lane, int32_t index) {
    const Step &step = program_.steps[index];
    switch (step.kind) {
      case StepKind::Label:
        break;
      case StepKind::Jump:
        return step.targets[0];
      case StepKind::Switch:
        return choose(index);
      case StepKind::Append:
        append(index);
        break;
      case StepKind::Activate:
        return run_streams(lane, index);
      case StepKind::Section:
        if (lane.events && lane.stream != step.argument) return step.targets[0];
        break;
      case StepKind::Send:
        if (lane.events) lane.events->send(step.argument);
        break;
      case StepKind::Receive:
        while (lane.events && !lane.events->await(step.argument) && checkpoint(lane, kLongWait)) {
        }
        break;
      case StepKind::MarkBegin:
        lane.span_begin = now();
        break;
      case StepKind::MarkEnd:
        record({step.targets[0], lane.stream, lane.span_begin, now()});
        break;
      case StepKind::Deferred:
        stop(Outcome::Deferred, index);
        break;
      default:
        if (!host_.perform(index, lane.events != nullptr)) stop(Outcome::StoppedByHost, index);
    }
    return index + 1;
  }

  int32_t choose(int32_t index) {
    const std::vector<int32_t> &targets = program_.steps[index].targets;
    const int64_t choice = selector(frame_.steps[index].call.inputs[0]);
    if (choice >= 0 && choice < static_cast<int64_t>(targets.size())) return targets[choice];
    stop(Outcome::KernelFailed, index, "its index selects no label");
    return index;
  }

  void append(int32_t index) {
    const MsdTensor &item = frame_.steps[index].call.inputs[0];
    const char *bytes = static_cast<const char *>(item.data);
    ScanBuffer &scan_buffer = frame_.scan_buffers[program_.steps[index].argument];
    try {
      scan_buffer.bytes.insert(scan_buffer.bytes.end(), bytes, bytes + dense_bytes(item));
      scan_buffer.count++;
    } catch (const std::bad_alloc &) {
      stop(Outcome::OutOfMemory, index);
    }
  }

  void record(const Span &span) {
    const std::lock_guard lock(spans_mutex_);
    try {
      frame_.spans.push_back(span);
    } catch (const std::bad_alloc &) {
      stop(Outcome::OutOfMemory, span.step);
    }
  }

  // The steps are listed in an order that one thread can follow, which is the fallback.
  int32_t run_streams(Lane &lane, int32_t index) {
    const Step &step = program_.steps[index];
    const int32_t wanted = step.argument - 1;
    if (wanted == 0 || guard_bytes_ || !checkpoint(lane, kLongWait)) return index + 1;

    // Beyond the Program's own events, each stream has one that says it is done.
    Events events(program_.event_count + step.argument);
    Worker *workers[kMaxThreads];
    const int32_t count = Crew::for_streams().claim(wanted, kMaxThreads, workers);
    if (count < wanted) {
      for (int32_t worker = 0; worker < count; worker++) workers[worker]->unclaim();
      return index + 1;
    }

    struct Region {
      Execution *execution;
      Events *events;
      int32_t begin, end;
    } region{this, &events, index + 1, step.targets[0]};
    auto run_stream = [](void *context, int32_t stream) {
      const Region &region = *static_cast<Region *>(context);
      Lane lane{stream, kCheckpointWork, region.events};
      region.execution->walk(lane, region.begin, region.end);
      region.events->send(region.execution->program_.event_count + stream);
    };
    for (int32_t stream = 1; stream <= count; stream++) {
      workers[stream - 1]->post(run_stream, &region, stream);
    }
    lane.events = &events;
    walk(lane, region.begin, region.end);
    for (int32_t stream = 1; stream <= count; stream++) {
      while (!events.await(program_.event_count + stream)) checkpoint(lane, kLongWait);
      workers[stream - 1]->finish();
    }
    lane.events = nullptr;
    return region.end;
  }

  Frame &frame_;
  const Program &program_;
  Host &host_;
  std::optional<GuardBytes> guard_bytes_;
  std::atomic<bool> is_stopped_{false};
  Outcome outcome_;
  std::mutex spans_mutex_;
};

}  // namespace

Outcome execute(Frame &frame, Host &host, int64_t &budget) {
  return Execution(frame, host).run(budget);
}

}  // namespace msd
