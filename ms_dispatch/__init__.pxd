"""The kernel ABI for Cython, and the functions that register and call kernels.

Put `ms_dispatch.get_include()` on the C include path. The two headers document each name.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "ms_dispatch/kernel.h" nogil:
    enum:
        MSD_ABI_VERSION
        MSD_MAX_RANK
    enum MsdStatus:
        MSD_OK
        MSD_FAILED
    enum MsdTypeCode:
        MSD_INT
        MSD_UINT
        MSD_FLOAT
        MSD_OPAQUE
        MSD_BOOL
    enum MsdAttributeKind:
        MSD_INTS
        MSD_FLOATS
        MSD_STRING

    ctypedef struct MsdDType:
        uint8_t code
        uint8_t bits
        uint16_t lanes

    ctypedef struct MsdDevice:
        int32_t type
        int32_t id

    ctypedef struct MsdTensor:
        void *data
        MsdDevice device
        int32_t ndim
        MsdDType dtype
        const int64_t *shape
        const int64_t *strides
        uint64_t byte_offset

    ctypedef struct MsdAttribute:
        const char *name
        int32_t kind
        int64_t count
        const void *values

    ctypedef void (*MsdJob)(void *context, int64_t item, int32_t thread) noexcept nogil

    ctypedef struct MsdThreads:
        int32_t count
        void *pool
        void (*parallel_for)(void *pool, int64_t items, MsdJob job, void *context) noexcept nogil

    ctypedef struct MsdCall:
        const MsdTensor *inputs
        const MsdTensor *outputs
        int32_t input_count
        int32_t output_count
        const int64_t *params
        int32_t param_count
        void *workspace
        const MsdThreads *threads
        const char *error

    ctypedef struct MsdKernel:
        uint32_t abi_version
        uint32_t size
        const char *name
        int (*run)(void *state, MsdCall *call) noexcept nogil
        int64_t (*workspace)(void *state, const MsdCall *call) noexcept nogil
        int (*create)(const MsdAttribute *attributes, int32_t count, void **state) noexcept nogil
        void (*destroy)(void *state) noexcept nogil
        const char *op
        const char *target
        const char *precision
        const char *layout
        int32_t priority
        int32_t first_opset
        int32_t last_opset

cdef extern from "ms_dispatch/extension.h":
    # Cython imports this class along with any module that cimports this file.
    ctypedef class ms_dispatch.foreign.extension.AbiVersion1 [object PyObject, check_size ignore]:
        pass

    ctypedef int (*MsdRun)(void *state, MsdCall *call) noexcept nogil

    ctypedef struct MsdResolved:
        int (*run)(MsdResolved *self, const void **inputs, void **outputs) noexcept nogil
        const char *error
        int32_t input_count
        int32_t output_count
        const MsdTensor *outputs

    object native_kernel "msd_native_kernel"(MsdRun run)
    object described_kernel "msd_described_kernel"(const MsdKernel *kernel)
    object resolve "msd_resolve"(object op, object arguments, object attributes)
    MsdResolved *resolved "msd_resolved"(object capsule) except NULL


cdef inline int64_t element_count(const MsdTensor *tensor) noexcept nogil:
    cdef int64_t count = 1
    cdef int32_t axis
    for axis in range(tensor.ndim):
        count *= tensor.shape[axis]
    return count
