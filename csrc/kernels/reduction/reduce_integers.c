/* Reductions of booleans and of every integer type but uint64. reduce.h describes the arguments. */
#include <math.h>

#include "kernels/common/elements.h"
#include "kernels/common/folds.h"
#include "kernels/common/lines.h"
#include "kernels/reduction/reduce.h"

static int64_t greatest_integer(MsdDType dtype) {
  if (dtype.code == MSD_BOOL) return 1;
  return INT64_MAX >> (64 - dtype.bits - (dtype.code == MSD_UINT));
}

static int64_t integer_identity(Fold fold, MsdDType dtype) {
  if (fold == FOLD_MINIMUM) return greatest_integer(dtype);
  if (fold == FOLD_MAXIMUM && dtype.code == MSD_INT) return -greatest_integer(dtype) - 1;
  return fold == FOLD_PRODUCT;
}

/* Overflow wraps around, for which C needs unsigned arithmetic. */
MSD_INLINE int64_t take_integer(Fold fold, int64_t partial, int64_t value) {
  const uint64_t total = (uint64_t)partial, term = (uint64_t)value;
  switch (fold) {
    case FOLD_SUM:
      return (int64_t)(total + term);
    case FOLD_SUM_OF_MAGNITUDES:
      return (int64_t)(value < 0 ? total - term : total + term);
    case FOLD_SUM_OF_SQUARES:
      return (int64_t)(total + term * term);
    case FOLD_MAXIMUM:
      return max_i64(partial, value);
    case FOLD_MINIMUM:
      return min_i64(partial, value);
    default:
      return (int64_t)(total * term);
  }
}

/* Holds the sum behind a mean or a norm, which may overflow where the result does not. */
__extension__ typedef __int128 WideSum;

/* Rounded towards zero. */
static int64_t integer_mean(const MsdTensor *x, int64_t start, Lines lines) {
  WideSum total = 0;
  for (int64_t i = 0; i < lines.length; i++) {
    total += load_integer(x->dtype, x->data, start + i * lines.step);
  }
  return (int64_t)(total / max_i64(lines.length, 1));
}

/* Rounded down, and at most the type's greatest value. */
static int64_t integer_norm(const MsdTensor *x, int64_t start, Lines lines) {
  const int64_t greatest = greatest_integer(x->dtype);
  WideSum total = 0;
  for (int64_t i = 0; i < lines.length; i++) {
    const int64_t value = load_integer(x->dtype, x->data, start + i * lines.step);
    total += (WideSum)value * value;
    if (total >= (WideSum)greatest * greatest) return greatest;
  }
  /* Below this, a double's root rounds down to the right integer. */
  if (total < INT64_C(1) << 52) return (int64_t)sqrt((double)(int64_t)total);
  /* One step of Newton's method leaves the root or its successor. */
  const WideSum guess = (uint64_t)sqrt((double)total), root = (guess + total / guess) / 2;
  return (int64_t)(root * root > total ? root - 1 : root);
}

static void reduce_integer_lines(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdTensor x = call->inputs[0], y = call->outputs[0];
  const Lines lines = lines_of(&x);
  const Fold fold = (Fold)call->params[REDUCE_FOLD];
  const int64_t identity = integer_identity(fold, x.dtype), finish = call->params[REDUCE_FINISH];
  for (int64_t line = begin; line < end; line++) {
    const int64_t start = line_start(lines, line);
    int64_t result = identity;
    if (finish == FINISH_MEAN) {
      result = integer_mean(&x, start, lines);
    } else if (finish == FINISH_ROOT) {
      result = integer_norm(&x, start, lines);
    } else {
      for (int64_t i = 0; i < lines.length; i++) {
        result = take_integer(fold, result, load_integer(x.dtype, x.data, start + i * lines.step));
      }
    }
    store_integer(y.dtype, y.data, line, result);
  }
}

/* The neighbouring lines whose results stay in the cache while their rows pass. */
#define INTEGER_TILE 1024
/* Gapless rows too narrow for vectors, such as pixels, are taken so many at a time. */
#define JOINED_ROWS 32

/* Takes `length` rows of `columns` elements, `step` apart, into a result for each column. */
typedef void (*IntegerFold)(void *results, const void *x, int64_t length, int64_t step,
                            int64_t columns);

#define WRAPPING_SUM(a, b) ((a) + (b))
#define GREATER_OF(a, b) ((b) > (a) ? (b) : (a))
#define LESSER_OF(a, b) ((b) < (a) ? (b) : (a))

/* Compilers vectorise these loops only in the elements' own type. */
#define DEFINE_INTEGER_FOLD(name, Integer, COMBINE)                                 \
  static void name(void *results, const void *data, int64_t length, int64_t step,   \
                   int64_t columns) {                                               \
    Integer *restrict y = results;                                                  \
    const Integer *restrict x = data;                                               \
    if (columns == 1 && step == 1) {                                                \
      Integer result = *y;                                                          \
      for (int64_t i = 0; i < length; i++) result = (Integer)COMBINE(result, x[i]); \
      *y = result;                                                                  \
      return;                                                                       \
    }                                                                               \
    for (int64_t row = 0; row < length; row++, x += step) {                         \
      for (int64_t i = 0; i < columns; i++) y[i] = (Integer)COMBINE(y[i], x[i]);    \
    }                                                                               \
  }

#define DEFINE_INTEGER_FOLDS(bits)                                            \
  DEFINE_INTEGER_FOLD(sum_of_##bits, uint##bits##_t, WRAPPING_SUM)            \
  DEFINE_INTEGER_FOLD(signed_maximum_of_##bits, int##bits##_t, GREATER_OF)    \
  DEFINE_INTEGER_FOLD(signed_minimum_of_##bits, int##bits##_t, LESSER_OF)     \
  DEFINE_INTEGER_FOLD(unsigned_maximum_of_##bits, uint##bits##_t, GREATER_OF) \
  DEFINE_INTEGER_FOLD(unsigned_minimum_of_##bits, uint##bits##_t, LESSER_OF)
#define IN_EACH_WIDTH(name) {name##_of_8, name##_of_16, name##_of_32, name##_of_64}

DEFINE_INTEGER_FOLDS(8)
DEFINE_INTEGER_FOLDS(16)
DEFINE_INTEGER_FOLDS(32)
DEFINE_INTEGER_FOLDS(64)

/* NULL for the rarer reductions, which go element by element. */
static IntegerFold vectorised_fold(const MsdCall *call) {
  static const IntegerFold sums[] = IN_EACH_WIDTH(sum);
  static const IntegerFold maxima[][4] = {IN_EACH_WIDTH(unsigned_maximum),
                                          IN_EACH_WIDTH(signed_maximum)};
  static const IntegerFold minima[][4] = {IN_EACH_WIDTH(unsigned_minimum),
                                          IN_EACH_WIDTH(signed_minimum)};
  const MsdDType dtype = call->inputs[0].dtype;
  const int width = __builtin_ctz(dtype.bits / 8), is_signed = dtype.code == MSD_INT;
  const Fold fold = (Fold)call->params[REDUCE_FOLD];
  if (fold == FOLD_MAXIMUM) return maxima[is_signed][width];
  if (fold == FOLD_MINIMUM) return minima[is_signed][width];
  return fold == FOLD_SUM && call->params[REDUCE_FINISH] == FINISH_NOTHING ? sums[width] : NULL;
}

MSD_INLINE void start_results(const MsdCall *call, void *results, int64_t count) {
  const MsdDType dtype = call->inputs[0].dtype;
  const int64_t identity = integer_identity((Fold)call->params[REDUCE_FOLD], dtype);
  for (int64_t i = 0; i < count; i++) store_integer(dtype, results, i, identity);
}

/* Takes whole sets of JOINED_ROWS rows into `y`, and gives the number of rows that it took. */
static int64_t fold_joined_rows(const MsdCall *call, IntegerFold fold, void *y, const void *x,
                                Lines lines) {
  _Alignas(int64_t) char partials[INTEGER_TILE * sizeof(int64_t)];
  const int64_t sets = lines.length / JOINED_ROWS, columns = JOINED_ROWS * lines.inner;
  start_results(call, partials, columns);
  fold(partials, x, sets, columns, columns);
  fold(y, partials, JOINED_ROWS, lines.inner, lines.inner);
  return sets * JOINED_ROWS;
}

static void reduce_integer_tiles(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const IntegerFold fold = vectorised_fold(call);
  const int64_t size = item_size(&call->inputs[0]), tiles = ceil_div(lines.inner, INTEGER_TILE);
  const int joins_rows = lines.inner > 1 && lines.inner <= INTEGER_TILE / JOINED_ROWS &&
                         lines.step == lines.inner && lines.length >= 4 * JOINED_ROWS;
  int64_t outer = begin / tiles, first = begin % tiles * INTEGER_TILE;
  for (int64_t item = begin; item < end; item++) {
    const char *x =
        (const char *)call->inputs[0].data + (outer * lines.outer_stride + first) * size;
    char *y = (char *)call->outputs[0].data + (outer * lines.inner + first) * size;
    const int64_t columns = min_i64(INTEGER_TILE, lines.inner - first);
    start_results(call, y, columns);
    const int64_t done = joins_rows ? fold_joined_rows(call, fold, y, x, lines) : 0;
    fold(y, x + done * lines.step * size, lines.length - done, lines.step, columns);
    first += INTEGER_TILE;
    if (first >= lines.inner) first = 0, outer++;
  }
}

/* A mean or a norm must be the only pass. */
static int reduce_integers(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t count = lines.outer * lines.inner, work = count * lines.length * PASS_WORK;
  if (vectorised_fold(call)) {
    for_each_range(call, lines.outer * ceil_div(lines.inner, INTEGER_TILE), work,
                   reduce_integer_tiles);
  } else {
    for_each_range(call, count, 8 * work, reduce_integer_lines);
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(reduce_integers, NULL))
