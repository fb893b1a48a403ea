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

template <typename To, typename From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

double real_of(Wide bits) { return bit_cast<double>(static_cast<int64_t>(bits)); }

Wide bits_of(double real) { return bit_cast<int64_t>(real); }

Wide saturated_floor(double real) {
  if (std::fabs(real) < 0x1p63) return static_cast<int64_t>(std::floor(real));
  return real < 0 ? INT64_MIN : INT64_MAX;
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
      case Opcode::RealOfInteger:
        target = bits_of(static_cast<double>(saturated(left)));
        break;
      case Opcode::RealOfFloat32:
        target = bits_of(bit_cast<float>(static_cast<uint32_t>(left)));
        break;
      case Opcode::RealAdd:
        target = bits_of(real_of(left) + real_of(right));
        break;
      case Opcode::RealMultiply:
        target = bits_of(real_of(left) * real_of(right));
        break;
      case Opcode::RealDivide:
        target = bits_of(real_of(left) / real_of(right));
        break;
      case Opcode::RoundToFloat32:
        target = bits_of(static_cast<float>(real_of(left)));
        break;
      case Opcode::Floor:
        target = saturated_floor(real_of(left));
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
