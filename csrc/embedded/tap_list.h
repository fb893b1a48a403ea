/* The taps of a depthwise window that lie on the input. Most pixels share their neighbour's. */
#ifndef MSD_EMBEDDED_TAP_LIST_H
#define MSD_EMBEDDED_TAP_LIST_H

#include "embedded/dsp.h"
#include "embedded/window.h"

typedef struct TapList {
  /* Two words a tap: its offset in x from the first such tap, and that of its weights in bytes. */
  int32_t *first, *end;
  Taps rows, columns;
} TapList;

/* Makes the list that of this place. Returns the index in x of its first tap. */
DSP_INLINE int32_t list_taps(const Window *window, const Place *place, TapList *list) {
  const Taps rows = place->rows, columns = place->columns;
  const int32_t channels = window->groups, step = window->columns.dilation * channels;
  if (rows.first != list->rows.first || rows.end != list->rows.end ||
      columns.first != list->columns.first || columns.end != list->columns.end) {
    int32_t *tap = list->first;
    for (int32_t row = rows.first; row < rows.end; row++) {
      int32_t at = (row - rows.first) * window->rows.dilation * window->columns.in * channels;
      for (int32_t column = columns.first; column < columns.end; column++, at += step) {
        *tap++ = at;
        *tap++ = (row * window->columns.kernel + column) * channels * 2;
      }
    }
    list->end = tap;
    list->rows = rows;
    list->columns = columns;
  }
  return list->end == list->first ? 0 : tap_index(window, place, rows.first, columns.first);
}

#endif
