// Straight-line integer code that turns the sizes of a call into everything that depends on them.
#pragma once

#include <cstdint>
#include <vector>

namespace msd {

// Symbols may be any int64, so sums and products of them need more bits to compare correctly.
using Wide = __int128;

// Arithmetic saturates, and division rounds down as Python's does.
enum class Opcode : int32_t {
  Add,
  Multiply,
  FloorDivide,
  Modulo,
  Minimum,
  Maximum,
  // These hold a double as the int64 of its bits. Those of one operand ignore `right`.
  RealOfInteger,
  RealOfFloat32,
  RealAdd,
  RealMultiply,
  RealDivide,
  RoundToFloat32,
  Floor,  // to an int64; NaN gives the largest
  RequireEqual,
  RequireNotEqual,
  RequireAtLeast,
};

// The operands are register numbers. A requirement has no target.
struct Instruction {
  Opcode opcode;
  int32_t target;
  int32_t left;
  int32_t right;
};

// Returns false at the first requirement that does not hold.
bool evaluate(const std::vector<Instruction> &code, Wide *registers);

inline int64_t saturated(Wide value) {
  return value > INT64_MAX ? INT64_MAX : value < INT64_MIN ? INT64_MIN : int64_t(value);
}

}  // namespace msd
