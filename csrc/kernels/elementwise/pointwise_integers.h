/* The steps of an integer domain. Included once for each, with what pointwise_any_domain.h needs
 * and IS_SIGNED. */
#define IS_NAN(x) 0
#include "kernels/elementwise/pointwise_any_domain.h"

MSD_INLINE int NAMED(is_negative)(Element x) { return IS_SIGNED && (int64_t)x < 0; }

/* Whether each operand fits an int32, and each divisor is positive. Doubles then give the exact
 * quotients, and unlike integers they are divided a vector at a time. */
MSD_INLINE int NAMED(divides_as_doubles)(const Element *a, const Element *b, int64_t count) {
  const Element least = IS_SIGNED ? (Element)INT32_MIN : 0;
  Wrapping misfits = 0;
  for (int64_t i = 0; i < count; i++) {
    misfits |= (a[i] < least) | (a[i] > INT32_MAX) | (b[i] < 1) | (b[i] > INT32_MAX);
  }
  return !misfits;
}

STEP(NAMED(small_divide), Element, Element, quotient_by_doubles(a, b))
STEP(NAMED(small_remainder), Element, Element, a - quotient_by_doubles(a, b) * (int32_t)b)

static const char *NAMED(divide)(STEP_PARAMETERS) {
  if (NAMED(divides_as_doubles)(first, second, count)) {
    return NAMED(small_divide)(result, first, second, third, count, columns);
  }
  const Wrapping lowest = (Wrapping)1 << (8 * sizeof(Element) - 1);
  for (int64_t i = 0; i < count; i++) {
    const Element a = ((const Element *)first)[i], b = ((const Element *)second)[i];
    if (b == 0) return "integer division by zero";
    if (IS_SIGNED && b == (Element)-1 && (Wrapping)a == lowest) return "integer division overflows";
    ((Element *)result)[i] = a / b;
  }
  return NULL;
}

static const char *NAMED(remainder)(STEP_PARAMETERS) {
  if (NAMED(divides_as_doubles)(first, second, count)) {
    return NAMED(small_remainder)(result, first, second, third, count, columns);
  }
  for (int64_t i = 0; i < count; i++) {
    const Element a = ((const Element *)first)[i], b = ((const Element *)second)[i];
    if (b == 0) return "integer division by zero";
    ((Element *)result)[i] = IS_SIGNED && b == (Element)-1 ? 0 : a % b;
  }
  return NULL;
}

/* A negative power truncates to 0, unless the base is 1 or -1. */
MSD_INLINE Wrapping NAMED(raised)(Element base, Element exponent) {
  if (NAMED(is_negative)(exponent) && base != 1 && base != (Element)-1) return 0;
  Wrapping product = 1, square = base;
  for (Wrapping bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) product *= square;
  }
  return product;
}

/* A shift by a negative count, or by the width or more, leaves only what the sign fills in. */
MSD_INLINE Element NAMED(shifted_right)(Element x, Wrapping count) {
  return count < 8 * sizeof x ? x >> count : -(Element)NAMED(is_negative)(x);
}

STEP(NAMED(power), Element, Element, NAMED(raised)(a, b))
STEP(NAMED(absolute), Element, Wrapping, NAMED(is_negative)(a) ? -a : a)
STEP(NAMED(bitwise_and), Element, Element, (a & b))
STEP(NAMED(bitwise_or), Element, Element, a | b)
STEP(NAMED(bitwise_xor), Element, Element, a ^ b)
STEP(NAMED(shift_left), Element, Wrapping, b < 8 * sizeof a ? a << b : 0)
STEP(NAMED(shift_right), Element, Element, NAMED(shifted_right)(a, b))
STEP(NAMED(to_int32), int32_t, Element, a)
STEP(NAMED(to_int64), int64_t, Element, a)

static Step *const NAMED(steps)[OPERATION_COUNT] = {
    ANY_DOMAIN_STEPS,
    [OP_DIVIDE] = NAMED(divide),
    [OP_REMAINDER] = NAMED(remainder),
    [OP_POWER] = NAMED(power),
    [OP_ABSOLUTE] = NAMED(absolute),
    [OP_AND] = NAMED(bitwise_and),
    [OP_OR] = NAMED(bitwise_or),
    [OP_XOR] = NAMED(bitwise_xor),
    [OP_SHIFT_LEFT] = NAMED(shift_left),
    [OP_SHIFT_RIGHT] = NAMED(shift_right),
    [OP_TO_INT32] = NAMED(to_int32),
    [OP_TO_INT64] = NAMED(to_int64),
    [OP_TO_UINT64] = NAMED(to_int64),
};

#undef Element
#undef Wrapping
#undef IS_SIGNED
#undef IS_NAN
#undef NAMED
