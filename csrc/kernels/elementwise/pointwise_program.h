/* The programs that the pointwise interpreter runs. They travel as a task's params: a Header, an
 * Operand for each input and output, the Literals and the Instructions.
 * ms_dispatch/lowering/bytecode.py writes them, and lists the enums in the same order.
 *
 * A program works on slots, each one block of elements. The tensors have the first slots, the
 * literals the next, and the rest hold intermediate results. */
#ifndef MSD_KERNELS_POINTWISE_PROGRAM_H
#define MSD_KERNELS_POINTWISE_PROGRAM_H

#include <stddef.h>
#include <stdint.h>

enum { MAX_SLOTS = 256, SCRATCH_BYTES = 32768 };

/* The types that arithmetic is done in. Narrower ones are converted, and a truth is 0 or 1.
 * The steps from and to the narrower types stand apart from these, under NARROW_TYPES. */
enum Domain { IN_FLOAT32, IN_FLOAT64, IN_INT32, IN_INT64, IN_UINT64, NARROW_TYPES };

enum Operation {
  OP_COPY,
  OP_WHERE,
  OP_EQUAL,
  OP_NOT_EQUAL,
  OP_LESS,
  OP_LESS_EQUAL,
  OP_ADD,
  OP_SUBTRACT,
  OP_MULTIPLY,
  OP_DIVIDE,
  OP_REMAINDER,
  OP_POWER,
  OP_NEGATIVE,
  OP_ABSOLUTE,
  OP_MAXIMUM,
  OP_MINIMUM,
  OP_MULTIPLY_ADD,
  OP_CLAMP,
  OP_AND,
  OP_OR,
  OP_XOR,
  OP_SHIFT_LEFT,
  OP_SHIFT_RIGHT,
  OP_COPYSIGN,
  OP_FLOOR,
  OP_CEIL,
  OP_RINT,
  OP_SQRT,
  OP_EXP,
  OP_EXPM1,
  OP_LOG,
  OP_LOG1P,
  OP_TANH,
  OP_SIGMOID,
  OP_ERF,
  OP_GELU,
  OP_GELU_TANH,
  OP_SIN,
  OP_COS,
  OP_TAN,
  OP_ASIN,
  OP_ACOS,
  OP_ATAN,
  OP_SINH,
  OP_COSH,
  OP_ASINH,
  OP_ACOSH,
  OP_ATANH,
  OP_LOG2,
  OP_LOG10,
  OP_EXP2,
  OP_CBRT,
  OP_ERFC,
  OP_ATAN2,
  OP_TO_FLOAT32,
  OP_TO_FLOAT64,
  OP_TO_INT32,
  OP_TO_INT64,
  OP_TO_UINT64,
  OP_TO_FLOAT16,
  OP_TO_ODD_FLOAT32,
  OP_TO_INT8,
  OP_TO_INT16,
  OP_FROM_BOOL,
  OP_FROM_INT8,
  OP_FROM_UINT8,
  OP_FROM_INT16,
  OP_FROM_UINT16,
  OP_FROM_UINT32,
  OP_FROM_FLOAT16,
  OP_ROW_SUM,
  OP_ROW_MEAN,
  OP_ROW_MAX,
  OP_ROW_MIN,
  OP_SPREAD,
  OPERATION_COUNT
};

typedef struct {
  int64_t literal_count;
  int64_t instruction_count;
  int64_t slot_count;
  int64_t widest; /* the bytes of the widest element in any slot */
  int64_t block;  /* elements in a slot; with a spare vector each, the slots fit SCRATCH_BYTES */
  int64_t cost;   /* the time that one element takes, in multiply-adds */
} Header;

typedef struct {
  int64_t per_row; /* whether it has one element for each row, not one for each column too */
} Operand;

typedef struct {
  int64_t width;
  int64_t pattern; /* eight bytes of repeats of the value */
} Literal;

typedef struct {
  int64_t domain;
  int64_t operation;
  int64_t per_row;
  int64_t result;
  int64_t arguments[3];
} Instruction;

/* One operation in one domain, on `count` elements, or on `count` rows of `columns`. `result` is
 * apart from each argument or at the same address. Gives NULL, or a message on failure. */
typedef const char *Step(void *result, const void *first, const void *second, const void *third,
                         int64_t count, int64_t columns);

#define STEP_PARAMETERS                                                                  \
  void *result, const void *first, const void *second, const void *third, int64_t count, \
      int64_t columns

#if defined(__clang__)
#define INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
/* Unrolled, the few scalar iterations after the vectors would double the time to compile. */
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

/* Defines the Step that gives `expression` of the elements a, b and c, for the compiler to
 * vectorise. An argument that the operation lacks repeats the first. */
#define STEP(name, Result, Argument, expression)                                \
  static const char *name(STEP_PARAMETERS) {                                    \
    INDEPENDENT_ITERATIONS for (int64_t i = 0; i < count; i++) {                \
      const Argument a = ((const Argument *)first)[i];                          \
      const Argument b __attribute__((unused)) = ((const Argument *)second)[i]; \
      const Argument c __attribute__((unused)) = ((const Argument *)third)[i];  \
      ((Result *)result)[i] = (Result)(expression);                             \
    }                                                                           \
    return NULL;                                                                \
  }

#endif
