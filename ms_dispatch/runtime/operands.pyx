# cython: auto_pickle=False, freethreading_compatible=True
"""The linker's tables of buffers and operands."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ms_dispatch.graph.dims cimport Expr, same, same_shape, structure
from ms_dispatch.program.tensors cimport Buffer, Tensor

from ms_dispatch import native
from ms_dispatch.errors import Error, UnsupportedError
from ms_dispatch.graph.limits import MAX_RANK
from ms_dispatch.program import BufferKind
from ms_dispatch.program.tasks import Store
from ms_dispatch.runtime.image import NONE
from ms_dispatch.storage.weights import WeightStore

# The kinds of buffers, as in csrc/runtime/program.h.
cdef enum:
    ARENA, INPUT, OUTPUT, CONSTANT

cdef tuple LEAVING = (BufferKind.OUTPUT, BufferKind.STATE)
cdef tuple ABSENT = _row_without_tensor(NONE)


@cython.final
cdef class OperandTables:
    """Numbers a Program's buffers and object slots, and describes its operands."""

    cdef readonly list buffers, operands
    cdef readonly dict object_slots
    #: The tensors that are computed straight into an array that outlives the run. Guard bytes
    #: need room around a buffer, so with them those are computed in the arena and copied.
    cdef readonly dict allocated
    #: Those that a task reads.
    cdef readonly object weights
    cdef object _code, _store
    cdef dict _numbers, _first_steps, _owners, _words, _type_codes
    cdef set _planned
    cdef tuple _top

    def __init__(self, plan, code, guard_bytes):
        program, self._store, self.weights = plan.program, plan.externals.weights, WeightStore()
        self.buffers, self.operands, self.object_slots, self._code = [], [], {}, code
        self._numbers, self._first_steps, self._words, self._type_codes = {}, {}, {}, {}
        leaving = list(program.outputs)
        for step, task in enumerate(program.tasks):
            for output in task.outputs:
                if isinstance(output, Tensor):
                    self._first_steps.setdefault((<Tensor>output).buffer, step)
            if isinstance(task.action, Store):
                leaving += task.inputs
        self.allocated = {
            tensor.buffer: tensor
            for tensor in leaving
            if isinstance(tensor, Tensor) and tensor.buffer.kind in LEAVING and not guard_bytes
        }
        given = {tensor.buffer: tensor for tensor in program.inputs if isinstance(tensor, Tensor)}
        self._owners, self._planned = given | self.allocated, set(program.arena)
        self._top = ()
        self._top = tuple([self.buffer(buffer) for buffer in program.arena])

    cpdef object_slot(self, object_slot):
        return self.object_slots.setdefault(object_slot, len(self.object_slots))

    cpdef buffer(self, Buffer buffer):
        number = self._numbers.get(buffer)
        if number is None:
            self.buffers.append(self._buffer_row(buffer))
            number = self._numbers[buffer] = len(self.buffers) - 1
        return number

    cpdef add(self, operands):
        """Appends the operands, and gives the position of the first."""
        first = len(self.operands)
        for operand in operands:
            if isinstance(operand, Tensor):
                self.operands.append(self._tensor_row(operand))
            elif operand is None:
                self.operands.append(ABSENT)
            else:
                self.operands.append(_row_without_tensor(self.object_slot(operand)))
        return first

    def add_task(self, task, params):
        """Appends its operands, and gives the six fields of its StepRow that follow the kind."""
        inputs, outputs = task.inputs, task.outputs
        first = self.add(inputs)
        self.add(outputs)
        words = self.words_of(tuple([_as_word(param) for param in params]))
        return first, len(inputs), len(outputs), words, len(params), self.words_of((task.macs,))

    cdef words_of(self, tuple dims):
        """As `ShapeCode.words_of`. Most runs of dims have come up before."""
        key = dims
        for dim in dims:
            if type(dim) is Expr:
                key = tuple([structure(each) for each in dims])
                break
        first = self._words.get(key)
        if first is None:
            first = self._words[key] = self._code.words_of(dims)
        return first

    cdef tuple _buffer_row(self, Buffer buffer):
        size, step = self.words_of((buffer.size,)), self._first_steps.get(buffer, 0)
        if buffer in self._planned:
            below = tuple([self._numbers[lower] for lower in buffer.below])
            overwrites = NONE if buffer.overwrites is None else self._numbers[buffer.overwrites]
            return <int>ARENA, size, step, overwrites, below, None
        if buffer in self._owners:
            return <int>(OUTPUT if buffer in self.allocated else INPUT), size, step, NONE, (), None
        if buffer.weight is not None:
            constant = self.weights[buffer.weight] = self._store[buffer.weight]
            return <int>CONSTANT, size, step, NONE, (), constant.array
        if buffer.kind is BufferKind.INPUT:
            raise Error("a Program reads an input buffer that is not among its inputs")
        below, self._top = self._top, (len(self.buffers),)
        return <int>ARENA, size, step, NONE, below, None

    cdef tuple _tensor_row(self, Tensor tensor):
        rank = len(tensor.shape)
        if rank > MAX_RANK:
            raise UnsupportedError(f"a rank of {rank} is above the limit, {MAX_RANK}")
        type_code = self._type_code(tensor.dtype)
        return (
            NONE,
            self.buffer(tensor.buffer),
            tensor.dtype,
            type_code,
            rank,
            self.words_of(tensor.shape),
            self.words_of(tensor.strides),
            self.words_of((tensor.offset,)),
            self._is_whole(tensor),
        )

    cdef _type_code(self, dtype):
        if dtype not in self._type_codes:
            if dtype.hasobject:
                raise Error(
                    "a Program keeps Python objects in a tensor, where they need an ObjectSlot"
                )
            self._type_codes[dtype] = native.type_code(dtype)
        return self._type_codes[dtype]

    cdef bint _is_whole(self, Tensor tensor) except -1:
        cdef Tensor owner = self._owners.get(tensor.buffer)
        return owner is tensor or (
            owner is not None
            and owner.dtype == tensor.dtype
            and same_shape(owner.shape, tensor.shape)
            and same(tensor.offset, 0)
            and tensor.is_dense()
        )


cdef tuple _row_without_tensor(object_slot):
    return object_slot, NONE, None, 0, -1, 0, 0, 0, False


cdef _as_word(param):
    """A param as the dim that a kernel sees: a float is the bits of a double."""
    cdef double number
    cdef int64_t bits = 0
    if type(param) is Expr:
        return param
    if type(param) is float:
        number = param
        memcpy(&bits, &number, sizeof(bits))
        return bits
    word = param if type(param) is int else native.param_bits(param)
    return word - (1 << 64) if word >> 63 == 1 else word
