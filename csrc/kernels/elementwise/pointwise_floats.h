/* The steps of a floating-point domain. Included once for each, with what pointwise_any_domain.h
 * needs, `Vector` and VECTOR(x) for its vectors and their functions, and LIBM(x) for libm's. */
#define IS_NAN(x) ((x) != (x))
#include "kernels/elementwise/pointwise_any_domain.h"

#define VECTOR_LENGTH ((int64_t)(sizeof(Vector) / sizeof(Element)))

#define VECTOR_STEP(function)                                                                     \
  static const char *NAMED(function)(STEP_PARAMETERS) {                                           \
    const Element *x = first;                                                                     \
    Element *y = result;                                                                          \
    for (; count >= VECTOR_LENGTH; count -= VECTOR_LENGTH) {                                      \
      VECTOR(store)(y, VECTOR(function)(VECTOR(load)(x)));                                        \
      x += VECTOR_LENGTH, y += VECTOR_LENGTH;                                                     \
    }                                                                                             \
    if (count) VECTOR(store_partial)(y, VECTOR(function)(VECTOR(load_partial)(x, count)), count); \
    return NULL;                                                                                  \
  }
#define LIBM_STEP(function) STEP(NAMED(function), Element, Element, LIBM(function)(a))

STEP(NAMED(divide), Element, Element, a / b)
STEP(NAMED(remainder), Element, Element, LIBM(fmod)(a, b))
STEP(NAMED(power), Element, Element, LIBM(pow)(a, b))
STEP(NAMED(copysign), Element, Element, LIBM(copysign)(a, b))
STEP(NAMED(atan2), Element, Element, LIBM(atan2)(a, b))
LIBM_STEP(fabs)
LIBM_STEP(floor)
LIBM_STEP(ceil)
LIBM_STEP(rint)
LIBM_STEP(sqrt)
LIBM_STEP(tan)
LIBM_STEP(asin)
LIBM_STEP(acos)
LIBM_STEP(atan)
LIBM_STEP(sinh)
LIBM_STEP(cosh)
LIBM_STEP(asinh)
LIBM_STEP(acosh)
LIBM_STEP(atanh)
LIBM_STEP(exp2)
LIBM_STEP(cbrt)
LIBM_STEP(erfc)
VECTOR_STEP(exp)
VECTOR_STEP(expm1)
VECTOR_STEP(log)
VECTOR_STEP(log1p)
VECTOR_STEP(log2)
VECTOR_STEP(log10)
VECTOR_STEP(tanh)
VECTOR_STEP(sigmoid)
VECTOR_STEP(erf)
VECTOR_STEP(gelu)
VECTOR_STEP(gelu_tanh)
VECTOR_STEP(sin)
VECTOR_STEP(cos)

/* NaN and what is out of range give the lowest value, on every processor as on x86. */
MSD_INLINE int64_t NAMED(truncated)(Element x) {
  return (int64_t)(LIBM(fabs)(x) < (Element)0x1p63 ? x : (Element)-0x1p63);
}
STEP(NAMED(to_int32), int32_t, Element, LIBM(fabs)(a) < (Element)0x1p31 ? a : (Element)-0x1p31)
STEP(NAMED(to_int64), int64_t, Element, NAMED(truncated)(a))
STEP(NAMED(to_uint64), uint64_t, Element,
     a >= 0x1p63 && a < 0x1p64 ? (uint64_t)a : (uint64_t)NAMED(truncated)(a))

/* Adds in stretches, so that the rounding error of a long row does not grow with its length. */
MSD_INLINE double NAMED(sum_of)(const Element *x, int64_t count) {
  double total = 0;
  for (int64_t start = 0; start < count; start += 32 * VECTOR_LENGTH) {
    const int64_t end = min_i64(count, start + 32 * VECTOR_LENGTH);
    int64_t i = start;
    Vector sums = {0};
    for (; i + VECTOR_LENGTH <= end; i += VECTOR_LENGTH) sums += VECTOR(load)(x + i);
    if (i < end) sums += VECTOR(load_partial)(x + i, end - i);
    total += VECTOR(sum_lanes)(sums);
  }
  return total;
}

/* The largest of sign * x, times the sign: the maximum for 1, and the minimum for -1. */
MSD_INLINE Element NAMED(extreme_of)(const Element *x, int64_t count, Element sign) {
  Element best = -INFINITY;
  if (count < VECTOR_LENGTH) {
    for (int64_t i = 0; i < count; i++) best = NAMED(larger)(best, sign * x[i]);
    return sign * best;
  }
  /* The last vector may overlap the one before it, which changes no maximum. */
  Vector lanes = sign * VECTOR(load)(x + count - VECTOR_LENGTH);
  for (int64_t i = 0; i + VECTOR_LENGTH < count; i += VECTOR_LENGTH) {
    lanes = VECTOR(max)(lanes, sign * VECTOR(load)(x + i));
  }
  return sign * VECTOR(max_lanes)(lanes);
}

#define ROW_STEP(name, expression)                        \
  static const char *NAMED(name)(STEP_PARAMETERS) {       \
    const Element *row = first;                           \
    for (int64_t i = 0; i < count; i++, row += columns) { \
      ((Element *)result)[i] = (Element)(expression);     \
    }                                                     \
    return NULL;                                          \
  }

ROW_STEP(row_sum, NAMED(sum_of)(row, columns))
ROW_STEP(row_mean, NAMED(sum_of)(row, columns) / columns)
ROW_STEP(row_max, NAMED(extreme_of)(row, columns, 1))
ROW_STEP(row_min, NAMED(extreme_of)(row, columns, -1))

static Step *const NAMED(steps)[OPERATION_COUNT] = {
    ANY_DOMAIN_STEPS,
    [OP_DIVIDE] = NAMED(divide),
    [OP_REMAINDER] = NAMED(remainder),
    [OP_POWER] = NAMED(power),
    [OP_ABSOLUTE] = NAMED(fabs),
    [OP_COPYSIGN] = NAMED(copysign),
    [OP_FLOOR] = NAMED(floor),
    [OP_CEIL] = NAMED(ceil),
    [OP_RINT] = NAMED(rint),
    [OP_SQRT] = NAMED(sqrt),
    [OP_EXP] = NAMED(exp),
    [OP_EXPM1] = NAMED(expm1),
    [OP_LOG] = NAMED(log),
    [OP_LOG1P] = NAMED(log1p),
    [OP_TANH] = NAMED(tanh),
    [OP_SIGMOID] = NAMED(sigmoid),
    [OP_ERF] = NAMED(erf),
    [OP_GELU] = NAMED(gelu),
    [OP_GELU_TANH] = NAMED(gelu_tanh),
    [OP_SIN] = NAMED(sin),
    [OP_COS] = NAMED(cos),
    [OP_TAN] = NAMED(tan),
    [OP_ASIN] = NAMED(asin),
    [OP_ACOS] = NAMED(acos),
    [OP_ATAN] = NAMED(atan),
    [OP_SINH] = NAMED(sinh),
    [OP_COSH] = NAMED(cosh),
    [OP_ASINH] = NAMED(asinh),
    [OP_ACOSH] = NAMED(acosh),
    [OP_ATANH] = NAMED(atanh),
    [OP_LOG2] = NAMED(log2),
    [OP_LOG10] = NAMED(log10),
    [OP_EXP2] = NAMED(exp2),
    [OP_CBRT] = NAMED(cbrt),
    [OP_ERFC] = NAMED(erfc),
    [OP_ATAN2] = NAMED(atan2),
    [OP_TO_INT32] = NAMED(to_int32),
    [OP_TO_INT64] = NAMED(to_int64),
    [OP_TO_UINT64] = NAMED(to_uint64),
    [OP_ROW_SUM] = NAMED(row_sum),
    [OP_ROW_MEAN] = NAMED(row_mean),
    [OP_ROW_MAX] = NAMED(row_max),
    [OP_ROW_MIN] = NAMED(row_min),
};

#undef Element
#undef Wrapping
#undef Vector
#undef VECTOR
#undef LIBM
#undef IS_NAN
#undef NAMED
