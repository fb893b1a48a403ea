/* The job of resize_filtered.c for one type. Included once for each, with `Input` as that type,
 * `Widened` as one that converts to `Sum` a vector at a time, `Sum` as the one to add in, WEIGHT as
 * the member of a Tap that is a Sum, STORE to write sums, and NAMED(x) as its name for x. */
#define SUM_LANES ((int)(VECTOR_BYTES / sizeof(Sum)))

/* Filters `vectors` vectors of lines that lie `step` apart. */
MSD_INLINE void NAMED(add_taps)(Sum *sums, int vectors, const Input *x, int64_t step, Taps taps) {
  typedef Sum Sums __attribute__((vector_size(VECTOR_BYTES)));
  typedef Widened Inputs __attribute__((vector_size(SUM_LANES * sizeof(Widened))));
  Sums totals[MOST_VECTORS] = {0};
  for (const Tap *tap = taps.begin; tap < taps.end; tap++) {
    const Input *from = x + tap->offset;
    UNROLLED for (int v = 0; v < vectors; v++) {
      Inputs inputs = {0};
      UNROLLED for (int lane = 0; lane < SUM_LANES; lane++) {
        inputs[lane] = from[(v * SUM_LANES + lane) * step];
      }
      totals[v] += tap->WEIGHT * __builtin_convertvector(inputs, Sums);
    }
  }
  UNROLLED for (int v = 0; v < vectors; v++) memcpy(sums + v * SUM_LANES, &totals[v], VECTOR_BYTES);
}

/* One output pixel, with its channels abreast. The last vectors overlap those before. */
MSD_INLINE void NAMED(filter_wide_pixel)(const Input *x, Taps taps, int64_t channels,
                                         Storing storing, char *to, int vectors) {
  const int width = vectors * SUM_LANES;
  for (int64_t next = 0; next < channels; next += width) {
    const int64_t channel = min_i64(next, channels - width);
    Sum sums[MOST_VECTORS * SUM_LANES];
    NAMED(add_taps)(sums, vectors, x + channel, 1, taps);
    STORE(storing, to + channel * storing.bytes, sums, width);
  }
}

/* An output pixel of each of `rows` rows, which are 1 or a vector's worth, with those abreast. */
MSD_INLINE void NAMED(filter_narrow_pixels)(const Input *x, Taps taps, int64_t channels,
                                            Storing storing, char *to, RowSteps steps, int rows) {
  for (int64_t channel = 0; channel < channels; channel++, to += storing.bytes) {
    Sum sums[SUM_LANES];
    NAMED(add_taps)(sums, 1, x + channel, rows == 1 ? 0 : steps.input, taps);
    for (int row = 0; row < rows; row++) STORE(storing, to + row * steps.output, &sums[row], 1);
  }
}

/* The rows of a job share the work of finding each weight. */
static void NAMED(filter_rows)(void *context, int64_t item, int32_t thread) {
  const Resize *resize = context;
  const ResizeAxis axis = resize->columns;
  const Filter filter = read_filter(resize->call, &axis);
  const Storing storing = read_storing(resize->call);
  const int64_t channels = resize->call->inputs[0].shape[3];
  const RowSteps steps = {axis.inputs * channels, axis.outputs * resize->output_step};
  const int64_t first = next_index(&item, resize->column_jobs) * JOB_COLUMNS;
  const int64_t top = item * JOB_ROWS, bottom = min_i64(top + JOB_ROWS, resize->all_rows);
  Tap *room = (Tap *)((char *)resize->call->workspace + thread * bytes_of_taps(filter));
  for (int64_t output = first; output < min_i64(axis.outputs, first + JOB_COLUMNS); output++) {
    const Taps taps = find_taps(resize, &filter, output, room);
    for (int64_t row = top; row < bottom;) {
      const Input *x = (const Input *)resize->x + row * steps.input;
      char *to = resize->y + row * steps.output + output * resize->output_step;
      int done = 1;
      if (channels >= MOST_VECTORS * SUM_LANES) {
        NAMED(filter_wide_pixel)(x, taps, channels, storing, to, MOST_VECTORS);
      } else if (channels >= SUM_LANES) {
        NAMED(filter_wide_pixel)(x, taps, channels, storing, to, 1);
      } else if (row + SUM_LANES <= bottom) {
        NAMED(filter_narrow_pixels)(x, taps, channels, storing, to, steps, SUM_LANES);
        done = SUM_LANES;
      } else {
        NAMED(filter_narrow_pixels)(x, taps, channels, storing, to, steps, 1);
      }
      row += done;
    }
  }
}

#undef SUM_LANES
#undef Input
#undef Widened
#undef Sum
#undef WEIGHT
#undef STORE
#undef NAMED
