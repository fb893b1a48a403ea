/* The part of a window that lies on the input, as runs of consecutive elements. */
#ifndef MSD_EMBEDDED_RUNS_H
#define MSD_EMBEDDED_RUNS_H

#include "embedded/window.h"

/* Steps are in elements: `x_` ones of the input, and `term_` ones of a [row, column, channel]
 * filter. The first run is at `x_start` and `term_start`. */
typedef struct Runs {
  int32_t rows, columns, length;
  int32_t x_start, x_row_step, x_column_step;
  int32_t term_start, term_row_step, term_column_step;
} Runs;

/* Neighbouring taps are joined where there are no gaps between them. */
static inline Runs runs_at(const Window *window, const Place *place) {
  const int32_t channels = window->channels, pixel_size = window->groups * channels;
  Runs runs;
  runs.rows = place->rows.end - place->rows.first;
  runs.columns = place->columns.end - place->columns.first;
  runs.length = channels;
  runs.x_start = tap_index(window, place, place->rows.first, place->columns.first);
  runs.x_row_step = window->rows.dilation * window->columns.in * pixel_size;
  runs.x_column_step = window->columns.dilation * pixel_size;
  runs.term_row_step = window->columns.kernel * channels;
  runs.term_column_step = channels;
  runs.term_start = place->rows.first * runs.term_row_step + place->columns.first * channels;
  if (runs.columns > 1 && runs.x_column_step == channels) {
    runs.length *= runs.columns;
    runs.columns = 1;
  }
  if (runs.rows > 1 && runs.length == runs.x_row_step && runs.length == runs.term_row_step) {
    runs.length *= runs.rows;
    runs.rows = 1;
  }
  return runs;
}

static inline int32_t run_index(const Runs *runs, int32_t row, int32_t column) {
  return runs->x_start + row * runs->x_row_step + column * runs->x_column_step;
}

static inline int32_t run_term(const Runs *runs, int32_t row, int32_t column) {
  return runs->term_start + row * runs->term_row_step + column * runs->term_column_step;
}

#endif
