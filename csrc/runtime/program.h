// A Program as the executor reads it. ms_dispatch/runtime/linker.py makes one, and nothing
// changes it afterwards.
//
// A "word" is an int64 that depends on the sizes of a call: a dim, a stride, a param or a byte
// count. Fields that hold one give its index.
#pragma once

#include <cstdint>
#include <vector>

#include "ms_dispatch/kernel.h"
#include "runtime/shape_program.h"

namespace msd {

constexpr int32_t kNone = -1;

enum class BufferKind : int32_t { Arena, Input, Output, Constant };

struct Buffer {
  BufferKind kind = BufferKind::Arena;
  int32_t size_word = 0;
  int32_t first_step = 0;      // the step to blame if it cannot be allocated
  int32_t overwrites = kNone;  // an earlier buffer, which starts where this one does
  std::vector<int32_t> below;  // earlier buffers, which end before this one starts
  void *constant = nullptr;
};

// A strided view of a buffer, or with no buffer something that only the host can read.
struct Operand {
  int32_t buffer = kNone;
  MsdDType dtype{};
  int32_t ndim = -1;
  int32_t shape_word = 0;
  int32_t strides_word = 0;
  int32_t offset_word = 0;
};

enum class StepKind : int32_t {
  Kernel,  // `argument` is 1 where it reads no more of input 0 than it writes to output 0
  Label,
  Jump,       // to targets[0]; `argument` is 1 where that closes a loop of native steps
  Switch,     // to the target that input 0 selects
  Append,     // adds the bytes of input 0 to the scan buffer `argument`
  Activate,   // runs `argument` streams, up to targets[0]
  Section,    // what follows, up to targets[0], belongs to the stream `argument`
  Send,       // the event `argument`
  Receive,    // waits for the event `argument`
  MarkBegin,  // starts a span
  MarkEnd,    // ends a span, which describes the step targets[0]
  // The host performs the rest.
  Python,
  Call,
  Assign,
  Collect,  // empties the scan buffer `argument`
  Store,
  Deferred,
};

inline bool needs_host(StepKind kind) { return kind >= StepKind::Python; }

struct Step {
  StepKind kind = StepKind::Label;
  int32_t first_operand = 0;  // the inputs, then the outputs
  int32_t input_count = 0;
  int32_t output_count = 0;
  int32_t params_word = 0;
  int32_t param_count = 0;
  int32_t macs_word = 0;
  int32_t stream = 0;
  int32_t argument = 0;
  std::vector<int32_t> targets;
  const MsdKernel *kernel = nullptr;
  void *state = nullptr;
};

struct Program {
  // The first `probe_count` registers are read from the arguments of each call.
  int32_t probe_count = 0;
  std::vector<int64_t> registers;
  std::vector<Instruction> guard_code;
  std::vector<Instruction> layout_code;
  std::vector<int32_t> word_registers;

  std::vector<Buffer> buffers;
  std::vector<Operand> operands;
  std::vector<Step> steps;

  int32_t thread_count = 1;
  int32_t stream_count = 1;
  int32_t event_count = 0;
  int32_t scan_buffer_count = 0;
  bool guard_bytes = false;
};

}  // namespace msd
