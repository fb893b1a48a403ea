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
  const Check *failed;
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

static int passes(const Check *check, const void *data) {
  for (size_t i = 0; i < check->count; i++) {
    const double got = element_at(data, check->kind, i * check->step);
    const double due = element_at(check->expected, check->kind, i);
    if (got == due || fabs(got - due) <= check->tolerance || (isnan(got) && isnan(due))) continue;
    printf("FAILED at %s\n", check->subject);
    printf("  element %lu is %g, not %g\n", (unsigned long)(i * check->step), got, due);
    return 0;
  }
  return 1;
}

static void run_checks(Progress *progress, void *arena, int layer) {
  for (; !progress->failed && progress->next != progress->end; progress->next++) {
    const Check *check = progress->next;
    unsigned char *data = (unsigned char *)arena + check->offset;
    if (check->layer != layer) return;
    if (!passes(check, data)) progress->failed = check;
    if (check->kind >= INT8) {
      memcpy(data, check->expected, check->count * (check->kind >= INT16 ? 2 : 1));
    }
  }
}

/* Prints the result, and returns the program's exit status. */
static int verdict(const Progress *progress, int run_status) {
  if (progress->failed) return 1;
  if (run_status != 0 || progress->next != progress->end) {
    printf("FAILED before %s\n",
           progress->next != progress->end ? progress->next->subject : "the end");
    return 1;
  }
  puts("passed");
  return 0;
}
