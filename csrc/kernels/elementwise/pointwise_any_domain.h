/* The steps that every domain has. Included once for each, with `Element` as its type, `Wrapping`
 * as the type in which its overflow is defined, IS_NAN(x), and NAMED(x) as its name for x. */

STEP(NAMED(copy), Element, Element, a)
STEP(NAMED(equal), int32_t, Element, a == b)
STEP(NAMED(not_equal), int32_t, Element, a != b)
STEP(NAMED(less), int32_t, Element, a < b)
STEP(NAMED(less_equal), int32_t, Element, a <= b)
STEP(NAMED(add), Element, Wrapping, a + b)
STEP(NAMED(subtract), Element, Wrapping, a - b)
STEP(NAMED(multiply), Element, Wrapping, (a * b))
STEP(NAMED(negative), Element, Wrapping, -a)
/* Rounded twice, so that fusing changes no result. */
STEP(NAMED(multiply_add), Element, Wrapping, (a * b + c))

MSD_INLINE Element NAMED(larger)(Element a, Element b) { return ((a > b) | IS_NAN(a)) ? a : b; }
MSD_INLINE Element NAMED(smaller)(Element a, Element b) { return ((a < b) | IS_NAN(a)) ? a : b; }
STEP(NAMED(maximum), Element, Element, NAMED(larger)(a, b))
STEP(NAMED(minimum), Element, Element, NAMED(smaller)(a, b))

/* For bounds that are not NaN. */
MSD_INLINE Element NAMED(clamped)(Element x, Element low, Element high) {
  const Element raised = low > x ? low : x;
  return high < raised ? high : raised;
}
STEP(NAMED(clamp), Element, Element, NAMED(clamped)(a, b, c))

static const char *NAMED(where)(STEP_PARAMETERS) {
  const int32_t *condition = first;
  INDEPENDENT_ITERATIONS for (int64_t i = 0; i < count; i++) {
    const Element if_true = ((const Element *)second)[i], if_false = ((const Element *)third)[i];
    ((Element *)result)[i] = condition[i] ? if_true : if_false;
  }
  return NULL;
}

/* Repeats each row's one element across its columns. */
static const char *NAMED(spread)(STEP_PARAMETERS) {
  for (int64_t row = 0; row < count; row++) {
    const Element value = ((const Element *)first)[row];
    for (int64_t i = 0; i < columns; i++) ((Element *)result)[row * columns + i] = value;
  }
  return NULL;
}

STEP(NAMED(to_float32), float, Element, a)
STEP(NAMED(to_float64), double, Element, a)

#define ANY_DOMAIN_STEPS                                                                           \
  [OP_COPY] = NAMED(copy), [OP_WHERE] = NAMED(where), [OP_EQUAL] = NAMED(equal),                   \
  [OP_NOT_EQUAL] = NAMED(not_equal), [OP_LESS] = NAMED(less), [OP_LESS_EQUAL] = NAMED(less_equal), \
  [OP_ADD] = NAMED(add), [OP_SUBTRACT] = NAMED(subtract), [OP_MULTIPLY] = NAMED(multiply),         \
  [OP_NEGATIVE] = NAMED(negative), [OP_MULTIPLY_ADD] = NAMED(multiply_add),                        \
  [OP_MAXIMUM] = NAMED(maximum), [OP_MINIMUM] = NAMED(minimum), [OP_CLAMP] = NAMED(clamp),         \
  [OP_SPREAD] = NAMED(spread), [OP_TO_FLOAT32] = NAMED(to_float32),                                \
  [OP_TO_FLOAT64] = NAMED(to_float64)
