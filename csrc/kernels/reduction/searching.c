/* Binary search in a sorted vector, and linear interpolation in a table. Every tensor is dense. */
#include <math.h>

#include "kernels/common/elements.h"
#include "kernels/common/lines.h"

enum { SEARCH_SORTED, SEARCH_KEYS };
enum { SEARCH_WANTS_RIGHT };
enum { INTERP_POINTS, INTERP_KNOTS, INTERP_VALUES, INTERP_LEFT, INTERP_RIGHT };

/* One search takes about as long as this many multiply-adds of a matrix product. */
#define SEARCH_WORK 400

/* Each step of a search waits for a load, so this many go abreast. */
#define SEARCHES_ABREAST 8

/* For `count` keys from `first` on: how many elements lie before each, or also level with it. NaN
 * is the greatest. */
MSD_INLINE void search_abreast(const MsdCall *call, MsdDType dtype, int64_t first, int count) {
  const void *sorted = call->inputs[SEARCH_SORTED].data;
  const int counts_equal = call->params[SEARCH_WANTS_RIGHT] != 0;
  int64_t keys[SEARCHES_ABREAST], places[SEARCHES_ABREAST] = {0};
  for (int i = 0; i < count; i++)
    keys[i] = order_key(dtype, call->inputs[SEARCH_KEYS].data, first + i);
  for (int64_t length = call->inputs[SEARCH_SORTED].shape[0]; length > 0; length /= 2) {
    const int64_t half = length / 2;
    UNROLLED for (int i = 0; i < count; i++) {
      const int64_t middle = order_key(dtype, sorted, places[i] + half);
      const int64_t is_before = (middle < keys[i]) | (counts_equal & (middle == keys[i]));
      places[i] += -is_before & (length - half);
    }
  }
  memcpy((int64_t *)call->outputs[0].data + first, places, count * sizeof *places);
}

MSD_INLINE void search_keys(const MsdCall *call, int64_t begin, int64_t end, MsdDType dtype) {
  for (; begin + SEARCHES_ABREAST <= end; begin += SEARCHES_ABREAST) {
    search_abreast(call, dtype, begin, SEARCHES_ABREAST);
  }
  for (; begin < end; begin++) search_abreast(call, dtype, begin, 1);
}

static void search_range(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const MsdDType dtype = call->inputs[SEARCH_SORTED].dtype;
  if (dtype.code == MSD_FLOAT && dtype.bits == 64) {
    search_keys(call, begin, end, (MsdDType){.code = MSD_FLOAT, .bits = 64});
  } else if (dtype.code == MSD_INT && dtype.bits == 64) {
    search_keys(call, begin, end, (MsdDType){.code = MSD_INT, .bits = 64});
  } else {
    search_keys(call, begin, end, dtype);
  }
}

static int search_sorted(void *state, MsdCall *call) {
  const int64_t count = element_count(&call->outputs[0]);
  for_each_range(call, count, count * SEARCH_WORK, search_range);
  return MSD_OK;
}

/* The last knot that is not beyond `x`, which lies before the last of all. Points often come in
 * order, so the previous one's interval is tried first. */
MSD_INLINE int64_t interval_of(double x, const double *knots, int64_t count, int64_t previous) {
  if (knots[previous] <= x && x < knots[previous + 1]) return previous;
  int64_t first = 0;
  for (int64_t length = count - 1; length > 1; length -= length / 2) {
    first += knots[first + length / 2] <= x ? length / 2 : 0;
  }
  return first;
}

/* An infinite value makes NaN from one end of its interval, and perhaps not from the other. */
MSD_INLINE double between(double x, const double knots[2], const double values[2]) {
  if (x == knots[0]) return values[0];
  const double slope = (values[1] - values[0]) / (knots[1] - knots[0]);
  double y = slope * (x - knots[0]) + values[0];
  if (y != y) y = slope * (x - knots[1]) + values[1];
  return y != y && values[0] == values[1] ? values[0] : y;
}

static void interpolate_range(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const double *points = call->inputs[INTERP_POINTS].data, *knots = call->inputs[INTERP_KNOTS].data;
  const double *values = call->inputs[INTERP_VALUES].data;
  const int64_t last = call->inputs[INTERP_KNOTS].shape[0] - 1;
  const MsdTensor *left = optional_input(call, INTERP_LEFT);
  const MsdTensor *right = optional_input(call, INTERP_RIGHT);
  const double before = left ? *(const double *)left->data : values[0];
  const double beyond = right ? *(const double *)right->data : values[last];
  double *y = call->outputs[0].data;
  for (int64_t i = begin, interval = 0; i < end; i++) {
    const double x = points[i];
    if (x >= knots[0] && x < knots[last]) {
      interval = interval_of(x, knots, last + 1, interval);
      y[i] = between(x, knots + interval, values + interval);
    } else if (x != x && last > 0) {
      y[i] = x;
    } else {
      y[i] = x > knots[last] ? beyond : x < knots[0] ? before : values[last];
    }
  }
}

static int interp_f64(void *state, MsdCall *call) {
  if (call->inputs[INTERP_KNOTS].shape[0] < 1) return fail(call, "the table is empty");
  const int64_t count = element_count(&call->outputs[0]);
  for_each_range(call, count, count * SEARCH_WORK, interpolate_range);
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(search_sorted, NULL), MSD_KERNEL(interp_f64, NULL))
