/* Compares what the layers of an exported model write with known answers.
 *
 * Correct integer kernels round differently, and in a deep model the differences add up. So a
 * layer of integers that passes is replaced by its known answer, and each is tested alone. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* Wider integers are compared as bytes. */
typedef enum { FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, INT16, UINT16 } ElementKind;

/* The layer of the checks that are made after the run. */
enum { OUTPUTS = -1 };

/* The offset of a result that is never whole, and is checked band by band. */
#define IN_BANDS ((size_t)-1)

typedef struct Check {
  int layer;
  size_t offset; /* in the arena */
  ElementKind kind;
  size_t count, step;
  double tolerance;
  const void *expected;
  const char *subject;
} Check;

typedef struct Progress {
  const Check *next, *end;
  const Check *failed; /* the first to fail in the order of the layers, if not of time */
  size_t element;
  double got, due;
} Progress;

static double half_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double magnitude = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

static double element_at(const void *data, ElementKind kind, size_t index) {
  switch (kind) {
    case FLOAT32:
      return ((const float *)data)[index];
    case FLOAT64:
      return ((const double *)data)[index];
    case FLOAT16:
      return half_value(((const uint16_t *)data)[index]);
    case INT8:
      return ((const int8_t *)data)[index];
    case INT16:
      return ((const int16_t *)data)[index];
    case UINT16:
      return ((const uint16_t *)data)[index];
    default:
      return ((const uint8_t *)data)[index];
  }
}

/* `data` is `size` bytes of the check's result, from byte `first` on. */
static void compare(Progress *progress, const Check *check, unsigned char *data, size_t first,
                    size_t size) {
  static const size_t widths[] = {2, 4, 8, 1, 1, 2, 2};
  const size_t width = widths[check->kind], start = first / width;
  if (progress->failed && progress->failed <= check) return;
  for (size_t i = (start + check->step - 1) / check->step; i < check->count; i++) {
    const size_t at = i * check->step - start;
    if (at >= size / width) break;
    const double got = element_at(data, check->kind, at);
    const double due = element_at(check->expected, check->kind, i);
    if (got == due || fabs(got - due) <= check->tolerance || (isnan(got) && isnan(due))) continue;
    progress->failed = check;
    progress->element = i * check->step;
    progress->got = got;
    progress->due = due;
    return;
  }
  if (check->kind >= INT8) {
    const size_t left = check->count * width - first;
    memcpy(data, (const unsigned char *)check->expected + first, size < left ? size : left);
  }
}

static inline void check_band(Progress *progress, int layer, unsigned char *data, size_t first,
                              size_t size) {
  for (const Check *check = progress->next; check != progress->end; check++) {
    if (check->layer != layer || check->offset != IN_BANDS) continue;
    compare(progress, check, data, first, size);
    return;
  }
}

static void run_checks(Progress *progress, void *arena, int layer) {
  for (; progress->next != progress->end && progress->next->layer == layer; progress->next++) {
    const Check *check = progress->next;
    if (check->offset == IN_BANDS) continue;
    compare(progress, check, (unsigned char *)arena + check->offset, 0, SIZE_MAX);
  }
}

/* Prints the result, and returns the program's exit status. */
static int verdict(const Progress *progress, int run_status) {
  if (progress->failed) {
    printf("FAILED at %s\n", progress->failed->subject);
    printf("  element %lu is %g, not %g\n", (unsigned long)progress->element, progress->got,
           progress->due);
    return 1;
  }
  if (run_status != 0 || progress->next != progress->end) {
    printf("FAILED before %s\n",
           progress->next != progress->end ? progress->next->subject : "the end");
    return 1;
  }
  puts("passed");
  return 0;
}
