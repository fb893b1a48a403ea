/* The C ABI of an ms_dispatch kernel.
 *
 * A plugin is a shared library that exports `msd_plugin_kernels` and links to nothing of ours.
 * The built-in kernels are described by the same structures. */
#ifndef MS_DISPATCH_KERNEL_H
#define MS_DISPATCH_KERNEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MSD_ABI_VERSION 1
#define MSD_MAX_RANK 32

enum MsdStatus { MSD_OK = 0, MSD_FAILED = 1 };

/* DLPack's type codes. MSD_OPAQUE stands for any other type of the given width. */
enum MsdTypeCode { MSD_INT = 0, MSD_UINT = 1, MSD_FLOAT = 2, MSD_OPAQUE = 3, MSD_BOOL = 6 };

typedef struct MsdDType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} MsdDType;

typedef struct MsdDevice {
  int32_t type; /* 1 is host memory */
  int32_t id;
} MsdDevice;

/* Laid out as DLPack's DLTensor. Strides count elements and are never NULL; `byte_offset` is
 * always 0. An optional argument that was left out has an `ndim` of -1 and no data. */
typedef struct MsdTensor {
  void *data;
  MsdDevice device;
  int32_t ndim;
  MsdDType dtype;
  const int64_t *shape;
  const int64_t *strides;
  uint64_t byte_offset;
} MsdTensor;

enum MsdAttributeKind { MSD_INTS = 0, MSD_FLOATS = 1, MSD_STRING = 2 };

/* `values` points to `count` int64_t, double or char, and is valid during `create` only. */
typedef struct MsdAttribute {
  const char *name;
  int32_t kind;
  int64_t count;
  const void *values;
} MsdAttribute;

/* One item of parallel work. No two running jobs of one call share a `thread` index. */
typedef void (*MsdJob)(void *context, int64_t item, int32_t thread);

typedef struct MsdThreads {
  int32_t count; /* thread indices are below this */
  void *pool;
  /* Runs `job` for every item in [0, items) and returns when all are done. */
  void (*parallel_for)(void *pool, int64_t items, MsdJob job, void *context);
} MsdThreads;

/* The arguments of one run. The caller owns every buffer, the outputs included. */
typedef struct MsdCall {
  const MsdTensor *inputs;
  const MsdTensor *outputs;
  int32_t input_count;
  int32_t output_count;
  const int64_t *params; /* integers that the planner worked out; none for a plugin's kernel */
  int32_t param_count;
  void *workspace; /* 64-byte aligned, with undefined contents */
  const MsdThreads *threads;
  const char *error; /* a kernel that fails points this at a message that outlives the call */
} MsdCall;

typedef struct MsdKernel {
  uint32_t abi_version; /* MSD_ABI_VERSION */
  uint32_t size;        /* sizeof(MsdKernel) */
  const char *name;

  /* Required. Must be safe to call from several threads at once with one state. */
  int (*run)(void *state, MsdCall *call);
  /* Optional. The scratch bytes that `run` needs; sees shapes and strides, but no data. */
  int64_t (*workspace)(void *state, const MsdCall *call);
  /* Optional. Called once per planned node. */
  int (*create)(const MsdAttribute *attributes, int32_t count, void **state);
  void (*destroy)(void *state);

  /* Where a plugin's kernel is registered. NULL means "cpu", "any" and "contiguous". */
  const char *op; /* "Relu", or "domain::name" */
  const char *target;
  const char *precision;
  const char *layout;
  int32_t priority;
  int32_t first_opset; /* both 0 for every version */
  int32_t last_opset;
} MsdKernel;

/* The one function that a plugin exports: its kernels, and their number in `count`. */
const MsdKernel *msd_plugin_kernels(int32_t *count);

#ifdef __cplusplus
}
#endif

#endif
