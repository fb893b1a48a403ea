#include "python/growth.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <string_view>

namespace msd {
namespace {

constexpr const char *kRoomName = "ms_dispatch.room";

struct Room {
  std::unique_ptr<char[]> data;
  int64_t capacity = 0;
  std::atomic<int64_t> used{0};
};

Room *room_in(PyObject *capsule) {
  return static_cast<Room *>(PyCapsule_GetPointer(capsule, kRoomName));
}

// A capsule of which `bytes` are used, or nothing where memory is short.
Ref new_room(int64_t bytes) {
  auto room = std::make_unique<Room>();
  room->capacity = 2 * bytes;
  room->used = bytes;
  room->data.reset(new (std::nothrow) char[room->capacity]);
  if (!room->data) return {};
  auto destroy = [](PyObject *capsule) { delete room_in(capsule); };
  Ref capsule = Ref::steal(PyCapsule_New(room.get(), kRoomName, destroy));
  room.release();
  return capsule;
}

// The capsule behind `array`, if that is all that is used of it and `bytes` could be claimed.
Ref extended_room(PyArrayObject *array, int64_t bytes) {
  PyObject *base = PyArray_BASE(array);
  if (!base || !PyCapsule_IsValid(base, kRoomName)) return {};
  Room &room = *room_in(base);
  int64_t used = PyArray_NBYTES(array);
  const bool is_claimed = PyArray_BYTES(array) == room.data.get() && bytes <= room.capacity &&
                          room.used.compare_exchange_strong(used, bytes);
  return is_claimed ? Ref::borrow(base) : Ref();
}

bool copies_an_input(const Program &program, const Step &step) {
  if (step.kind != StepKind::Kernel || step.kernel->op || !step.kernel->name) return false;
  return std::string_view(step.kernel->name) == "copy" &&
         program.buffers[program.operands[step.first_operand].buffer].kind == BufferKind::Input;
}

// Where in its buffer the operand's lowest element lies, in bytes.
int64_t lowest_byte(const Frame &frame, int32_t operand) {
  const MsdTensor &tensor = frame.tensor(operand);
  if (dense_bytes(tensor) == 0) return INT64_MAX;
  int64_t offset = frame.word(frame.program.operands[operand].offset_word);
  for (int32_t axis = 0; axis < tensor.ndim; axis++) {
    offset += std::min<int64_t>(0, (tensor.shape[axis] - 1) * tensor.strides[axis]);
  }
  return offset * (tensor.dtype.bits / 8 * tensor.dtype.lanes);
}

bool is_first_bytes(const Frame &frame, int32_t operand, int64_t bytes) {
  const MsdTensor &tensor = frame.tensor(operand);
  return is_dense(tensor) && dense_bytes(tensor) == bytes && lowest_byte(frame, operand) == 0;
}

}  // namespace

std::vector<Growth> find_growths(const Program &program, const std::vector<int32_t> &outputs) {
  std::vector<Growth> growths;
  std::vector<int32_t> growth_of(program.buffers.size(), kNone);
  for (int32_t whole : outputs) {
    growth_of[program.operands[whole].buffer] = static_cast<int32_t>(growths.size());
    growths.push_back({whole, kNone, {}});
  }
  for (int32_t index = 0; index < static_cast<int32_t>(program.steps.size()); index++) {
    const Step &step = program.steps[index];
    for (int32_t output = 0; output < step.output_count; output++) {
      const int32_t operand = step.first_operand + step.input_count + output;
      const int32_t buffer = program.operands[operand].buffer;
      if (buffer == kNone || growth_of[buffer] == kNone) continue;
      Growth &growth = growths[growth_of[buffer]];
      if (growth.copy == kNone && copies_an_input(program, step)) {
        growth.copy = index;
      } else {
        growth.other_writes.push_back(operand);
      }
    }
  }
  auto cannot_grow = [](const Growth &each) {
    return each.copy == kNone || each.other_writes.empty();
  };
  growths.erase(std::remove_if(growths.begin(), growths.end(), cannot_grow), growths.end());
  return growths;
}

Ref grow(const Growth &growth, Frame &frame, const Refs &owners, PyArray_Descr *dtype) {
  const int32_t source = frame.program.steps[growth.copy].first_operand, target = source + 1;
  PyArrayObject *argument = owners[frame.program.operands[source].buffer].array();
  const int64_t kept = PyArray_NBYTES(argument);
  auto spares_it = [&](int32_t operand) { return lowest_byte(frame, operand) >= kept; };
  if (!is_first_bytes(frame, source, kept) || !is_first_bytes(frame, target, kept) ||
      !std::all_of(growth.other_writes.begin(), growth.other_writes.end(), spares_it)) {
    return {};
  }
  const MsdTensor &whole = frame.tensor(growth.whole);
  Ref room = extended_room(argument, dense_bytes(whole));
  if (room) {
    frame.steps[growth.copy].is_empty = true;
  } else if (!(room = new_room(dense_bytes(whole)))) {
    return {};
  }
  char *data = room_in(room.get())->data.get();
  Ref array = Ref::steal(new_array(dtype, whole.ndim, whole.shape, nullptr, data));
  require(PyArray_SetBaseObject(array.array(), room.release()) == 0);
  return array;
}

void restore_copy(const Growth &growth, Frame &frame) {
  SizedStep &copy = frame.steps[growth.copy];
  copy.is_empty = dense_bytes(copy.call.outputs[0]) == 0;
}

}  // namespace msd
