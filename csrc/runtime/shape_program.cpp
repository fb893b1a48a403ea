#include "runtime/shape_program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace msd {
namespace {

// Results stay within this, so that no sum or quotient of two of them overflows.
constexpr Wide kLimit = Wide(1) << 125;

Wide limited(Wide value) { return std::clamp(value, -kLimit, kLimit); }

Wide multiply(Wide left, Wide right) {
  Wide product;
  if (!__builtin_mul_overflow(left, right, &product)) return limited(product);
  return (left < 0) == (right < 0) ? kLimit : -kLimit;
}

// The planner guards every divisor, so the answer for zero is never used.
Wide floor_divide(Wide left, Wide right) {
  if (right == 0) return 0;
  const Wide quotient = left / right;
  const bool rounded_up = quotient * right != left && (left < 0) != (right < 0);
  return quotient - rounded_up;
}

Wide scale(Wide size, Wide factor_bits) {
  const auto bits = static_cast<uint32_t>(factor_bits);
  float factor;
  std::memcpy(&factor, &bits, sizeof factor);
  const float product = std::floor(static_cast<float>(saturated(size)) * factor);
  if (std::fabs(product) < static_cast<float>(kLimit)) return static_cast<Wide>(product);
  return product < 0 ? -kLimit : kLimit;
}

}  // namespace

bool evaluate(const std::vector<Instruction> &code, Wide *registers) {
  for (const Instruction &instruction : code) {
    const Wide left = registers[instruction.left], right = registers[instruction.right];
    Wide &target = registers[instruction.target];
    switch (instruction.opcode) {
      case Opcode::Add:
        target = limited(left + right);
        break;
      case Opcode::Multiply:
        target = multiply(left, right);
        break;
      case Opcode::FloorDivide:
        target = floor_divide(left, right);
        break;
      case Opcode::Modulo:
        target = left - floor_divide(left, right) * right;
        break;
      case Opcode::Minimum:
        target = std::min(left, right);
        break;
      case Opcode::Maximum:
        target = std::max(left, right);
        break;
      case Opcode::Scale:
        target = scale(left, right);
        break;
      case Opcode::RequireEqual:
        if (left != right) return false;
        break;
      case Opcode::RequireNotEqual:
        if (left == right) return false;
        break;
      case Opcode::RequireAtLeast:
        if (left < right) return false;
        break;
    }
  }
  return true;
}

}  // namespace msd
