/* Resizing along the columns alone, by a triangle or by Keys' cubic. The H of resize_job.h is 1.
 *
 * float32 gives float32. Bytes are summed as float64, which is also their type from one pass to the
 * next, so that no rounding error decides which integer a result falls on. */
#include <math.h>

#include "kernels/image/resize_job.h"
#include "simd/vector.h"

typedef struct Filter {
  int is_cubic, excludes_outside;
  double a;      /* the cubic's coefficient */
  double width;  /* above 1 where the filter is stretched against aliasing */
  int64_t reach; /* how many inputs it covers on each side */
} Filter;

/* An input pixel that counts towards an output, by its offset within a row. */
typedef struct Tap {
  int64_t offset;
  double weight;
  float rounded_weight;
} Tap;

typedef struct Taps {
  Tap *begin, *end;
} Taps;

/* From one row to the next: the input's elements, and the output's bytes. */
typedef struct RowSteps {
  int64_t input, output;
} RowSteps;

/* How a sum becomes an element of the output. */
typedef struct Storing {
  int64_t bytes;
  double least;  /* of a byte */
  double margin; /* what a byte's magnitude gains before it is rounded towards zero */
} Storing;

/* How many vectors of sums are worked out side by side. */
enum { MOST_VECTORS = 4 };

MSD_INLINE Filter read_filter(const MsdCall *call, const ResizeAxis *axis) {
  const int64_t *params = call->params;
  Filter filter = {
      .is_cubic = params[RESIZE_IS_CUBIC] != 0,
      .excludes_outside = params[RESIZE_EXCLUDE_OUTSIDE] != 0,
      .a = real_param(call, RESIZE_CUBIC_A),
      .width = params[RESIZE_ANTIALIAS] && axis->scale < 1 ? 1.0 / axis->scale : 1.0,
  };
  filter.reach = (int64_t)ceil((filter.is_cubic ? 2 : 1) * filter.width);
  return filter;
}

/* In whole cache lines, as threads write theirs side by side. */
MSD_INLINE int64_t bytes_of_taps(Filter filter) {
  return round_up(2 * filter.reach * (int64_t)sizeof(Tap), 64);
}

MSD_INLINE double filter_weight(const Filter *filter, double distance) {
  const double a = filter->a;
  if (distance >= (filter->is_cubic ? 2 : 1)) return 0;
  if (!filter->is_cubic) return 1 - distance;
  if (distance < 1) return (distance - 1) * (((a + 2) * distance - 1) * distance - 1);
  return a * (distance - 1) * (distance - 2) * (distance - 2);
}

/* Writes the taps of one output into `room`. None has a weight of 0, so that an infinite input
 * spoils only the outputs that it counts towards. */
static Taps find_taps(const Resize *resize, const Filter *filter, int64_t output, Tap *room) {
  const int64_t last = resize->columns.inputs - 1, channels = resize->call->inputs[0].shape[3];
  double at = source_coordinate(resize, &resize->columns, output), total = 0;
  if (filter->reach == 1) at = fmin(fmax(at, 0), (double)last);
  const int64_t low = (int64_t)floor(at) + 1 - filter->reach;
  Taps taps = {room, room};
  for (int64_t input = low; input < low + 2 * filter->reach; input++) {
    const int64_t inside = max_i64(0, min_i64(input, last));
    const double weight = filter_weight(filter, fabs((double)input - at) / filter->width);
    if (weight == 0 || (filter->excludes_outside && input != inside)) continue;
    *taps.end++ = (Tap){.offset = inside * channels, .weight = weight};
    total += weight;
  }
  for (Tap *tap = taps.begin; tap < taps.end; tap++) {
    tap->weight /= total;
    tap->rounded_weight = (float)tap->weight;
  }
  return taps;
}

MSD_INLINE Storing read_storing(const MsdCall *call) {
  const bool rounds_to_nearest = call->params[RESIZE_IS_CUBIC] || call->params[RESIZE_ANTIALIAS];
  const MsdTensor *y = &call->outputs[0];
  return (Storing){
      .bytes = item_size(y),
      .least = y->dtype.code == MSD_INT ? INT8_MIN : 0,
      /* A blend of equal bytes must not fall a rounding error short of them. */
      .margin = (rounds_to_nearest ? 0.5 : 0.0) + 5e-7,
  };
}

MSD_INLINE void store_floats(Storing storing, char *to, const float *sums, int count) {
  memcpy(to, sums, count * sizeof *sums);
}

MSD_INLINE void store_doubles(Storing storing, char *to, const double *sums, int count) {
  if (storing.bytes == sizeof *sums) {
    memcpy(to, sums, count * sizeof *sums);
    return;
  }
  const double least = storing.least, most = least + UINT8_MAX;
  for (int i = 0; i < count; i++) {
    const double nudged = sums[i] + copysign(storing.margin, sums[i]);
    const double raised = nudged > least ? nudged : least;
    to[i] = (char)(int32_t)(raised < most ? raised : most);
  }
}

#define Input float
#define Widened float
#define Sum float
#define WEIGHT rounded_weight
#define STORE store_floats
#define NAMED(name) name##_f32
#include "kernels/image/resize_filtered_loops.h"

#define Input double
#define Widened double
#define Sum double
#define WEIGHT weight
#define STORE store_doubles
#define NAMED(name) name##_f64
#include "kernels/image/resize_filtered_loops.h"

#define Input uint8_t
#define Widened int32_t
#define Sum double
#define WEIGHT weight
#define STORE store_doubles
#define NAMED(name) name##_u8
#include "kernels/image/resize_filtered_loops.h"

#define Input int8_t
#define Widened int32_t
#define Sum double
#define WEIGHT weight
#define STORE store_doubles
#define NAMED(name) name##_i8
#include "kernels/image/resize_filtered_loops.h"

/* Each thread holds the taps of one output. */
static int64_t resize_filtered_workspace(void *state, const MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return 0;
  const ResizeAxis axis = read_resize_axis(call, 2, RESIZE_COLUMN_SCALE);
  return call->threads->count * bytes_of_taps(read_filter(call, &axis));
}

static int resize_filtered(void *state, MsdCall *call) {
  if (element_count(&call->outputs[0]) == 0) return MSD_OK;
  const MsdDType dtype = call->inputs[0].dtype;
  if (dtype.code == MSD_FLOAT) {
    return run_resize(call, dtype.bits == 32 ? filter_rows_f32 : filter_rows_f64);
  }
  return run_resize(call, dtype.code == MSD_INT ? filter_rows_i8 : filter_rows_u8);
}

MSD_KERNELS(MSD_KERNEL(resize_filtered, resize_filtered_workspace))
