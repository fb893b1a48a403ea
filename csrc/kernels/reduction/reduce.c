/* Reductions of floats and doubles. reduce.h describes the arguments. */
#include <math.h>

#include "kernels/common/common.h"
#include "kernels/common/folds.h"
#include "kernels/common/folds64.h"
#include "kernels/common/lines.h"
#include "kernels/reduction/reduce.h"

#define REDUCE_TILE (FOLD_CHAINS * LANES)

/* Up to REDUCE_TILE neighbouring columns, or else up to LANES contiguous rows. */
typedef struct Patch {
  const float *x;
  int64_t length, step, row_stride;
  int columns, rows;
} Patch;

typedef struct Partials {
  vf vectors[FOLD_CHAINS];
} Partials;

MSD_INLINE void fold_full_tile(Fold fold, Patch patch, Partials *result) {
  vf chains[FOLD_CHAINS];
  for (int i = 0; i < FOLD_CHAINS; i++) chains[i] = vf_splat(fold_identity(fold));
  for (int64_t row = 0; row < patch.length; row++) {
    for (int i = 0; i < FOLD_CHAINS; i++) {
      chains[i] = fold_take(fold, chains[i], vf_load(patch.x + row * patch.step + i * LANES));
    }
  }
  for (int i = 0; i < FOLD_CHAINS; i++) result->vectors[i] = chains[i];
}

/* LANES gapless rows of a few floats. `length` is a constant, so the gathering becomes shuffles. */
MSD_INLINE vf fold_tiny_rows(Fold fold, const float *x, int length) {
  float columns[4][LANES];
#pragma GCC unroll 1
  for (int row = 0; row < LANES; row++) {
    for (int i = 0; i < length; i++) columns[i][row] = x[row * length + i];
  }
  vf total = vf_splat(fold_identity(fold));
  for (int i = 0; i < length; i++) total = fold_take(fold, total, vf_load(columns[i]));
  return total;
}

MSD_INLINE void fold_short_patch(Fold fold, Patch patch, Partials *result) {
  const int64_t gapless =
      patch.rows == LANES && patch.row_stride == patch.length ? patch.length : 0;
  if (gapless >= 2 && gapless <= 4) {
    result->vectors[0] = gapless == 2   ? fold_tiny_rows(fold, patch.x, 2)
                         : gapless == 3 ? fold_tiny_rows(fold, patch.x, 3)
                                        : fold_tiny_rows(fold, patch.x, 4);
  } else if (patch.rows) {
    vf rows[LANES];
    for (int row = 0; row < patch.rows; row++) {
      rows[row] = fold_run(fold, patch.x + row * patch.row_stride, patch.length);
    }
    result->vectors[0] = fold_each(fold, rows, patch.rows);
  } else if (patch.columns == REDUCE_TILE) {
    fold_full_tile(fold, patch, result);
  } else {
    for (int first = 0; first < patch.columns; first += LANES) {
      const int lanes = lanes_left(first, patch.columns);
      result->vectors[first / LANES] =
          fold_strip(fold, patch.x + first, patch.length, patch.step, lanes);
    }
  }
}

/* Gives a result for each line, in a lane of its own. */
static void fold_patch(Fold fold, const Patch *patch, Partials *result) {
  if (patch->length > (patch->columns ? FOLD_DEPTH : FOLD_RUN_LENGTH)) {
    Patch head = *patch, tail = *patch;
    head.length = round_up(patch->length / 2, LANES);
    tail.length -= head.length;
    tail.x += head.length * patch->step;
    Partials second;
    fold_patch(fold, &head, result);
    fold_patch(fold, &tail, &second);
    for (int i = 0; i * LANES < max_i64(patch->columns, 1); i++) {
      result->vectors[i] = fold_join(fold, result->vectors[i], second.vectors[i]);
    }
    return;
  }
  /* Each case compiles its own loops. */
  switch (fold) {
    case FOLD_SUM:
      fold_short_patch(FOLD_SUM, *patch, result);
      break;
    case FOLD_SUM_OF_MAGNITUDES:
      fold_short_patch(FOLD_SUM_OF_MAGNITUDES, *patch, result);
      break;
    case FOLD_SUM_OF_SQUARES:
      fold_short_patch(FOLD_SUM_OF_SQUARES, *patch, result);
      break;
    case FOLD_MAXIMUM:
      fold_short_patch(FOLD_MAXIMUM, *patch, result);
      break;
    case FOLD_MINIMUM:
      fold_short_patch(FOLD_MINIMUM, *patch, result);
      break;
    case FOLD_PRODUCT:
      fold_short_patch(FOLD_PRODUCT, *patch, result);
      break;
  }
}

static void finish_floats(const MsdCall *call, float *y, int64_t count) {
  const int64_t finish = call->params[REDUCE_FINISH];
  if (finish == FINISH_MEAN) {
    const float divisor = (float)call->params[REDUCE_COUNT];
    for (int64_t i = 0; i < count; i++) y[i] /= divisor;
  } else if (finish == FINISH_ROOT) {
    for (int64_t i = 0; i < count; i++) y[i] = sqrtf(y[i]);
  } else if (finish == FINISH_LOG) {
    for (int64_t i = 0; i < count; i++) y[i] = logf(y[i]);
  }
}

static void reduce_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const float *x = call->inputs[0].data;
  float *y = call->outputs[0].data;
  for (int64_t row = begin; row < end; row += LANES) {
    const Patch patch = {.x = x + row * lines.outer_stride,
                         .length = lines.length,
                         .step = 1,
                         .row_stride = lines.outer_stride,
                         .rows = lanes_left(row, end)};
    Partials result;
    fold_patch((Fold)call->params[REDUCE_FOLD], &patch, &result);
    store_lanes(y + row, result.vectors[0], patch.rows);
  }
  finish_floats(call, y + begin, end - begin);
}

static void reduce_tiles(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const float *x = call->inputs[0].data;
  const int64_t tiles = ceil_div(lines.inner, REDUCE_TILE);
  int64_t outer = begin / tiles, first = begin % tiles * REDUCE_TILE;
  for (int64_t item = begin; item < end; item++) {
    const Patch patch = {.x = x + outer * lines.outer_stride + first,
                         .length = lines.length,
                         .step = lines.step,
                         .columns = (int)min_i64(REDUCE_TILE, lines.inner - first)};
    Partials result;
    fold_patch((Fold)call->params[REDUCE_FOLD], &patch, &result);
    float *y = (float *)call->outputs[0].data + outer * lines.inner + first;
    for (int done = 0; done < patch.columns; done += LANES) {
      const int lanes = lanes_left(done, patch.columns);
      store_lanes(y + done, result.vectors[done / LANES], lanes);
    }
    finish_floats(call, y, patch.columns);
    first += REDUCE_TILE;
    if (first >= lines.inner) first = 0, outer++;
  }
}

static int reduce_f32(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t work = lines.outer * lines.length * lines.inner * PASS_WORK;
  if (lines_are_rows(lines)) {
    for_each_range(call, lines.outer, work, reduce_rows);
  } else {
    for_each_range(call, lines.outer * ceil_div(lines.inner, REDUCE_TILE), work, reduce_tiles);
  }
  return MSD_OK;
}

/* Doubles go through this many neighbouring lines at a time. */
#define DOUBLE_TILE 32

/* Takes `length` rows of `columns` doubles, `step` apart, into a result for each column. */
MSD_INLINE void take_columns(Fold fold, double *restrict results, const double *x, int64_t length,
                             int64_t step, int columns) {
  for (int64_t row = 0; row < length; row++) {
    for (int i = 0; i < columns; i++) results[i] = take_double(fold, results[i], x[row * step + i]);
  }
}

static void take_doubles(Fold fold, double *results, const double *x, int64_t length, int64_t step,
                         int columns) {
  if (fold == FOLD_SUM && columns == DOUBLE_TILE) {
    take_columns(FOLD_SUM, results, x, length, step, DOUBLE_TILE);
  } else if (fold == FOLD_SUM) {
    take_columns(FOLD_SUM, results, x, length, step, columns);
  } else if (fold == FOLD_MAXIMUM) {
    take_columns(FOLD_MAXIMUM, results, x, length, step, columns);
  } else if (fold == FOLD_MINIMUM) {
    take_columns(FOLD_MINIMUM, results, x, length, step, columns);
  } else {
    take_columns(fold, results, x, length, step, columns);
  }
}

static void fold_double_columns(Fold fold, const double *x, int64_t length, int64_t step,
                                int columns, double *results) {
  if (length > FOLD_DEPTH) {
    const int64_t head = length / 2;
    double second[DOUBLE_TILE];
    fold_double_columns(fold, x, head, step, columns, results);
    fold_double_columns(fold, x + head * step, length - head, step, columns, second);
    take_doubles(joining(fold), results, second, 1, 0, columns);
    return;
  }
  for (int i = 0; i < columns; i++) results[i] = fold_identity(fold);
  take_doubles(fold, results, x, length, step, columns);
}

static double fold_double_row(Fold fold, const double *x, int64_t length) {
  if (length > FOLD_DOUBLES_LENGTH) {
    const int64_t head = round_up(length / 2, DOUBLE_LANES);
    return take_double(joining(fold), fold_double_row(fold, x, head),
                       fold_double_row(fold, x + head, length - head));
  }
  /* Each case compiles its own loops. */
  switch (fold) {
    case FOLD_SUM:
      return fold_doubles(FOLD_SUM, x, length);
    case FOLD_SUM_OF_MAGNITUDES:
      return fold_doubles(FOLD_SUM_OF_MAGNITUDES, x, length);
    case FOLD_SUM_OF_SQUARES:
      return fold_doubles(FOLD_SUM_OF_SQUARES, x, length);
    case FOLD_MAXIMUM:
      return fold_doubles(FOLD_MAXIMUM, x, length);
    case FOLD_MINIMUM:
      return fold_doubles(FOLD_MINIMUM, x, length);
    default:
      return fold_doubles(FOLD_PRODUCT, x, length);
  }
}

static double finish_double(const MsdCall *call, double value) {
  switch (call->params[REDUCE_FINISH]) {
    case FINISH_MEAN:
      return value / (double)call->params[REDUCE_COUNT];
    case FINISH_ROOT:
      return sqrt(value);
    case FINISH_LOG:
      return log(value);
    default:
      return value;
  }
}

static void reduce_double_rows(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const Fold fold = (Fold)call->params[REDUCE_FOLD];
  const double *x = call->inputs[0].data;
  double *y = call->outputs[0].data;
  for (int64_t row = begin; row < end; row++) {
    y[row] = finish_double(call, fold_double_row(fold, x + row * lines.outer_stride, lines.length));
  }
}

static void reduce_double_tiles(const MsdCall *call, int64_t begin, int64_t end, int32_t thread) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t tiles = ceil_div(lines.inner, DOUBLE_TILE);
  for (int64_t item = begin; item < end; item++) {
    const int64_t outer = item / tiles, first = item % tiles * DOUBLE_TILE;
    const int columns = (int)min_i64(DOUBLE_TILE, lines.inner - first);
    const double *x = (const double *)call->inputs[0].data + outer * lines.outer_stride + first;
    double *y = (double *)call->outputs[0].data + outer * lines.inner + first;
    const Fold fold = (Fold)call->params[REDUCE_FOLD];
    fold_double_columns(fold, x, lines.length, lines.step, columns, y);
    for (int i = 0; i < columns; i++) y[i] = finish_double(call, y[i]);
  }
}

static int reduce_f64(void *state, MsdCall *call) {
  const Lines lines = lines_of(&call->inputs[0]);
  const int64_t work = lines.outer * lines.length * lines.inner * PASS_WORK * 4;
  if (lines_are_rows(lines)) {
    for_each_range(call, lines.outer, work, reduce_double_rows);
  } else {
    const int64_t tiles = lines.outer * ceil_div(lines.inner, DOUBLE_TILE);
    for_each_range(call, tiles, work, reduce_double_tiles);
  }
  return MSD_OK;
}

MSD_KERNELS(MSD_KERNEL(reduce_f32, NULL), MSD_KERNEL(reduce_f64, NULL))
