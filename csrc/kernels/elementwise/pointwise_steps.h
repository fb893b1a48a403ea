/* Every step of the pointwise interpreter, by domain and operation. */
#ifndef MSD_KERNELS_POINTWISE_STEPS_H
#define MSD_KERNELS_POINTWISE_STEPS_H

#include "kernels/common/common.h"
#include "kernels/elementwise/pointwise_program.h"
#include "simd/half.h"
#include "simd/logarithms.h"
#include "simd/math.h"
#include "simd/math64.h"

#define Element float
#define Wrapping float
#define Vector vf
#define VECTOR(function) vf_##function
#define LIBM(function) function##f
#define NAMED(step) step##_float32
#include "kernels/elementwise/pointwise_floats.h"

#define Element double
#define Wrapping double
#define Vector vd
#define VECTOR(function) vd_##function
#define LIBM(function) function
#define NAMED(step) step##_float64
#include "kernels/elementwise/pointwise_floats.h"

MSD_INLINE int32_t quotient_by_doubles(int32_t a, int32_t b) { return (int32_t)((double)a / b); }

#define Element int32_t
#define Wrapping uint32_t
#define IS_SIGNED 1
#define NAMED(step) step##_int32
#include "kernels/elementwise/pointwise_integers.h"

#define Element int64_t
#define Wrapping uint64_t
#define IS_SIGNED 1
#define NAMED(step) step##_int64
#include "kernels/elementwise/pointwise_integers.h"

#define Element uint64_t
#define Wrapping uint64_t
#define IS_SIGNED 0
#define NAMED(step) step##_uint64
#include "kernels/elementwise/pointwise_integers.h"

STEP(to_float16, uint16_t, float, half_from_float(a))
STEP(to_odd_float32, float, double, float_rounded_to_odd(a))
STEP(to_int8, uint8_t, int32_t, a)
STEP(to_int16, uint16_t, int32_t, a)
STEP(from_bool, int32_t, uint8_t, a != 0)
STEP(from_int8, int32_t, int8_t, a)
STEP(from_uint8, int32_t, uint8_t, a)
STEP(from_int16, int32_t, int16_t, a)
STEP(from_uint16, int32_t, uint16_t, a)
STEP(from_uint32, int64_t, uint32_t, a)
STEP(from_float16, float, uint16_t, half_to_float(a))

static Step *const narrow_type_steps[OPERATION_COUNT] = {
    [OP_TO_FLOAT16] = to_float16,     [OP_TO_ODD_FLOAT32] = to_odd_float32,
    [OP_TO_INT8] = to_int8,           [OP_TO_INT16] = to_int16,
    [OP_FROM_BOOL] = from_bool,       [OP_FROM_INT8] = from_int8,
    [OP_FROM_UINT8] = from_uint8,     [OP_FROM_INT16] = from_int16,
    [OP_FROM_UINT16] = from_uint16,   [OP_FROM_UINT32] = from_uint32,
    [OP_FROM_FLOAT16] = from_float16,
};

static Step *const *const steps_by_domain[] = {
    [IN_FLOAT32] = steps_float32, [IN_FLOAT64] = steps_float64, [IN_INT32] = steps_int32,
    [IN_INT64] = steps_int64,     [IN_UINT64] = steps_uint64,   [NARROW_TYPES] = narrow_type_steps,
};

#endif
