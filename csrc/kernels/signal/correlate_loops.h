/* The kernel of correlate.c. Included once for each precision, with `Element`, its `Vector`,
 * VECTOR(x) for the functions of that, and NAMED(x). */
#define WIDTH ((int64_t)(sizeof(Vector) / sizeof(Element)))

/* `vectors` vectors of neighbouring results, a compile-time constant. */
MSD_INLINE void NAMED(slide)(const Element *x, const Element *taps, int64_t count, Element *y,
                             int vectors) {
  Vector sums[CORRELATE_CHAINS] = {0};
  for (int64_t k = 0; k < count; k++) {
    const Vector tap = VECTOR(splat)(taps[k]);
    for (int v = 0; v < vectors; v++) {
      sums[v] = VECTOR(fma)(tap, VECTOR(load)(x + k + v * WIDTH), sums[v]);
    }
  }
  for (int v = 0; v < vectors; v++) VECTOR(store)(y + v * WIDTH, sums[v]);
}

MSD_INLINE Element NAMED(dot)(const Element *x, const Element *taps, int64_t count) {
  Vector sums = {0};
  int64_t k = 0;
  for (; k + WIDTH <= count; k += WIDTH) {
    sums = VECTOR(fma)(VECTOR(load)(x + k), VECTOR(load)(taps + k), sums);
  }
  Element sum = VECTOR(sum_lanes)(sums);
  for (; k < count; k++) sum += x[k] * taps[k];
  return sum;
}

static void NAMED(correlate_range)(const MsdCall *call, int64_t at, int64_t end, int32_t thread) {
  const MsdTensor *signal = &call->inputs[CORRELATE_SIGNAL];
  const Element *x = signal->data, *taps = call->inputs[CORRELATE_TAPS].data;
  const int64_t length = signal->shape[0], count = call->inputs[CORRELATE_TAPS].shape[0];
  const int64_t lead = call->params[CORRELATE_LEAD];
  const int64_t covered_end = min_i64(end, length - count + 1 + lead);
  Element *y = call->outputs[0].data;
  while (at < end) {
    const int64_t start = at - lead, covered = start < 0 ? 0 : covered_end - at;
    if (covered >= CORRELATE_CHAINS * WIDTH) {
      NAMED(slide)(x + start, taps, count, y + at, CORRELATE_CHAINS);
      at += CORRELATE_CHAINS * WIDTH;
    } else if (covered >= WIDTH) {
      NAMED(slide)(x + start, taps, count, y + at, 1);
      at += WIDTH;
    } else {
      const int64_t first = max_i64(0, -start), last = min_i64(count, length - start);
      y[at++] = first < last ? NAMED(dot)(x + (start + first), taps + first, last - first) : 0;
    }
  }
}

static int NAMED(correlate)(void *state, MsdCall *call) {
  const int64_t count = call->outputs[0].shape[0];
  const int64_t work = count * call->inputs[CORRELATE_TAPS].shape[0] * 2;
  for_each_range(call, count, work, NAMED(correlate_range));
  return MSD_OK;
}

#undef WIDTH
#undef Element
#undef Vector
#undef VECTOR
#undef NAMED
