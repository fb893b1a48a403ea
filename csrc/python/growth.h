// Lets a loop append to what it carries, where each trip would otherwise copy all of it.
//
// A result that starts with a copy of an argument is made in memory with room to spare. If it comes
// back as that argument, the next result is a longer view of the same memory. What an array shows
// is never written again, so earlier ones stay valid, and only the longest can be extended.
#pragma once

#include <vector>

#include "python/api.h"
#include "runtime/frame.h"

namespace msd {

// An output buffer, into which a step copies from an input buffer.
struct Growth {
  int32_t whole;                      // the operand that is the whole output
  int32_t copy;                       // the step
  std::vector<int32_t> other_writes;  // the other operands through which the buffer is written
};

// Those among the operands `outputs` that may turn out to start with an argument.
std::vector<Growth> find_growths(const Program &program, const std::vector<int32_t> &outputs);

// A read-only array for the output, or nothing if at the frame's sizes it does not start with the
// argument. `owners` are the arrays behind the buffers. Where the argument's elements are in place
// already, the copy is marked as empty.
Ref grow(const Growth &growth, Frame &frame, const Refs &owners, PyArray_Descr *dtype);

// Undoes that mark.
void restore_copy(const Growth &growth, Frame &frame);

}  // namespace msd
