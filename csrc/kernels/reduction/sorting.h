/* A stable sort of ranked elements, by falling keys. */
#ifndef MSD_KERNELS_SORTING_H
#define MSD_KERNELS_SORTING_H

#include "kernels/reduction/ranked.h"

#define MOST_INSERTED 20
#define MOST_DIGITS 4

MSD_INLINE void sort_by_insertion(Ranked *items, int64_t count) {
  for (int64_t i = 1; i < count; i++) {
    const Ranked item = items[i];
    int64_t at = i;
    for (; at > 0 && items[at - 1].key < item.key; at--) items[at] = items[at - 1];
    items[at] = item;
  }
}

/* The leading bytes of how far a key lies below the greatest. */
typedef struct Prefix {
  uint64_t greatest;
  int digits, shift;
} Prefix;

MSD_INLINE uint64_t prefix_of(Prefix prefix, Ranked item) {
  return (prefix.greatest - (uint64_t)item.key) >> prefix.shift;
}

/* Long enough that few keys share one. It has no digits where all keys are equal. */
MSD_INLINE Prefix telling_prefix(const Ranked *items, int64_t count) {
  int64_t least = items[0].key, greatest = least;
  for (int64_t i = 1; i < count; i++) {
    least = min_i64(least, items[i].key);
    greatest = max_i64(greatest, items[i].key);
  }
  const uint64_t range = (uint64_t)greatest - (uint64_t)least;
  const int bits = range ? 64 - __builtin_clzll(range) : 0;
  /* Floats of both signs spend a digit on the exponents between them, which hardly occur. */
  const int wanted = (count <= 64 ? 1 : count <= 4096 ? 2 : 3) + (bits > 60);
  const int digits = (int)min_i64(wanted, ceil_div(bits, 8));
  return (Prefix){(uint64_t)greatest, digits, (int)max_i64(0, bits - 8 * digits)};
}

static __attribute__((noinline)) void sort_by_prefix(Prefix prefix, Ranked *items, Ranked *spare,
                                                     int64_t count) {
  int64_t places[MOST_DIGITS][256];
  memset(places, 0, (size_t)prefix.digits * sizeof places[0]);
  for (int64_t i = 0; i < count; i++) {
    const uint64_t number = prefix_of(prefix, items[i]);
    UNROLLED for (int digit = 0; digit < MOST_DIGITS; digit++) {
      if (digit < prefix.digits) places[digit][(uint8_t)(number >> 8 * digit)]++;
    }
  }
  Ranked *from = items, *to = spare;
  for (int digit = 0; digit < prefix.digits; digit++, prefix.shift += 8) {
    int64_t *place = places[digit];
    for (int64_t value = 0, start = 0; value < 256; value++) {
      const int64_t end = start + place[value];
      place[value] = start;
      start = end;
    }
    for (int64_t i = 0; i < count; i++) to[place[(uint8_t)prefix_of(prefix, from[i])]++] = from[i];
    Ranked *const sorted = to;
    to = from, from = sorted;
  }
  if (from != items) memcpy(items, from, (size_t)count * sizeof *items);
}

/* Puts at least the first `wanted` in their places. `spare` has room for `count`. */
static void sort_by_key(Ranked *items, Ranked *spare, int64_t count, int64_t wanted) {
  if (count <= MOST_INSERTED) {
    sort_by_insertion(items, count);
    return;
  }
  const Prefix prefix = telling_prefix(items, count);
  sort_by_prefix(prefix, items, spare, count);
  for (int64_t first = 0, end; prefix.shift && first < min_i64(wanted, count); first = end) {
    const uint64_t shared = prefix_of(prefix, items[first]);
    end = first + 1;
    while (end < count && prefix_of(prefix, items[end]) == shared) end++;
    if (end - first > 1) sort_by_key(items + first, spare, end - first, wanted - first);
  }
}

#endif
