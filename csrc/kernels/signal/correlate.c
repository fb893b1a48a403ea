/* The dot products of dense taps with a dense signal that they slide along. The first starts
 * `lead` samples before the signal. Taps that lie beyond either end are left out. */
#include "kernels/common/lines.h"
#include "simd/math64.h"

enum { CORRELATE_SIGNAL, CORRELATE_TAPS };
enum { CORRELATE_LEAD };

/* Independent sums, which hide the latency of a multiply-add. */
#define CORRELATE_CHAINS 8

#define Element float
#define Vector vf
#define VECTOR(function) vf_##function
#define NAMED(function) function##_f32
#include "kernels/signal/correlate_loops.h"

#define Element double
#define Vector vd
#define VECTOR(function) vd_##function
#define NAMED(function) function##_f64
#include "kernels/signal/correlate_loops.h"

MSD_KERNELS(MSD_KERNEL(correlate_f32, NULL), MSD_KERNEL(correlate_f64, NULL))
