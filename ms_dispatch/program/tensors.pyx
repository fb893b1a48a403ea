# cython: freethreading_compatible=True
"""Where a Program keeps its values: buffers, strided views of them, and object slots."""

cimport cython

from ms_dispatch.graph.dims cimport hint, product, same, same_shape

import numpy as np

from ms_dispatch.program.memory import BufferKind

cdef object ARENA = BufferKind.ARENA


@cython.final
@cython.no_gc
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Buffer:
    """A run of `size` bytes."""

    def __init__(self, kind, size, constant=None, weight=None, below=(), overwrites=None):
        self.kind, self.size, self.constant, self.weight = kind, size, constant, weight
        self.below, self.overwrites = below, overwrites


@cython.final
@cython.no_gc
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Tensor:
    """A strided view of a buffer, never changed. `strides` and `offset` count elements."""

    def __init__(self, Buffer buffer not None, dtype, shape, strides, offset=0, items=None):
        self.buffer, self.dtype, self.offset, self.items = buffer, dtype, offset, items
        self.shape, self.strides = tuple(shape), tuple(strides)

    def __repr__(self):
        return f"Tensor({self.dtype}, {self.shape}, strides={self.strides}, offset={self.offset})"

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return product(self.shape)

    @property
    def is_constant(self):
        """Whether `value` is known. Unlike `value`, this never restores released weights."""
        if self.buffer.constant is None:
            return False
        return type(self.offset) is int and _is_fixed(self.shape) and _is_fixed(self.strides)

    @property
    def value(self):
        """The elements, where they are constant."""
        if not self.is_constant:
            return None
        flat = self.buffer.constant.array.reshape(-1).view(self.dtype)[self.offset :]
        if self.strides == dense_strides(self.shape):
            return flat[: self.size].reshape(self.shape)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)

    @property
    def moving_axes(self):
        """Those along which it has several elements, each in a place of its own."""
        return [
            axis
            for axis in range(len(self.shape))
            if not (same(self.shape[axis], 1) or same(self.strides[axis], 0))
        ]

    @property
    def order(self):
        """The axes from slowest to fastest in memory; those of no extent keep their place."""
        cdef list order = list(range(len(self.shape))), moving = self.moving_axes
        cdef list by_stride = [(-abs(hint(self.strides[axis])), axis) for axis in moving]
        by_stride.sort()
        for at in range(len(moving)):
            order[moving[at]] = by_stride[at][1]
        return tuple(order)

    cpdef bint is_dense(self, order=None) except -1:
        """Whether the elements lie without gaps in that axis order, at every size. Default: C."""
        cdef Py_ssize_t at, axis
        step = 1
        for at in reversed(range(len(self.shape if order is None else order))):
            axis = at if order is None else order[at]
            if not (same(self.strides[axis], step) or same(self.shape[axis], 1)):
                return False
            step = step * self.shape[axis]
        return True

    cpdef Tensor view(self, shape, strides, skip=0):
        """Another view of the same buffer, starting `skip` elements further on."""
        return _tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    cdef Tensor on(self, Buffer buffer):
        """The same view of another buffer."""
        return _tensor(buffer, self.dtype, self.shape, self.strides, self.offset)

    cpdef Tensor transposed(self, axes):
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def sliced(self, axis, start, length, step=1):
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.view(shape, strides, start * self.strides[axis])

    def broadcast_to(self, shape):
        """The view with stride 0 along every added or stretched axis."""
        cdef Py_ssize_t axis, added = len(shape) - len(self.shape)
        if added < 0:
            raise ValueError(f"the shape {self.shape} has more axes than {tuple(shape)}")
        cdef list strides = [0] * len(shape)
        for axis, dim in enumerate(self.shape):
            if not (same(dim, 1) or dim != shape[added + axis]):
                strides[added + axis] = self.strides[axis]
        return self.view(shape, strides)

    def reinterpreted(self, dtype):
        """The same bytes as another type of the same width."""
        return _tensor(self.buffer, dtype, self.shape, self.strides, self.offset)

    def reshaped(self, shape):
        """The same elements in another shape, or None where that takes a copy."""
        if self.is_dense():
            return self.view(shape, dense_strides(shape))
        runs, (run_strides,) = merge_axes(self.shape, [self.strides])
        strides = [0] * len(shape)
        covered = 1
        for axis in reversed(range(len(shape))):
            if same(shape[axis], 1):
                continue
            if not runs:
                return None
            strides[axis] = run_strides[-1] * covered
            covered = covered * shape[axis]
            if same(covered, runs[-1]):
                runs, run_strides, covered = runs[:-1], run_strides[:-1], 1
        return None if runs else self.view(shape, strides)


@cython.dataclasses.dataclass(frozen=True, repr=False, eq=False)
cdef class ObjectSlot:
    """A slot for a Python object: a sequence, a map, strings, or an array of unforeseen shape."""

    #: For a constant, the number of the object that the slot holds from the start.
    constant: object = None


#: What a task reads or writes. None stands for an optional argument that was left out.
Operand = <object>Tensor | <object>ObjectSlot | None


def allocate(dtype, shape, order=None):
    """A gapless tensor in a new buffer of the arena."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.kind, buffer.size, buffer.below = ARENA, product(shape) * dtype.itemsize, ()
    return _tensor(buffer, dtype, tuple(shape), dense_strides(shape, order), 0)


cpdef tuple dense_strides(shape, order=None):
    """The strides of a gapless array whose axes lie in `order`, slowest first. Default: C."""
    cdef list strides = [0] * len(shape)
    cdef Py_ssize_t at, axis
    step = 1
    for at in reversed(range(len(shape if order is None else order))):
        axis = at if order is None else order[at]
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def merge_axes(shape, strides):
    """Drops axes of size 1, and joins neighbours that every one of `strides` walks as one."""
    cdef list merged = [], innermost = []
    for axis, dim in enumerate(shape):
        if same(dim, 1):
            continue
        if merged and _walk_as_one(strides, innermost[-1], axis, dim):
            merged[-1], innermost[-1] = merged[-1] * dim, axis
        else:
            merged.append(dim)
            innermost.append(axis)
    return tuple(merged), [tuple([each[axis] for axis in innermost]) for each in strides]


def merge_alike(tensors, order, bint keeps_last_axis):
    """Views of tensors of one shape, with their axes in `order` and then merged."""
    cdef Tensor x
    cdef list turned = [x.transposed(order) for x in tensors]
    cdef Py_ssize_t end = len(order) - keeps_last_axis
    shape, strides = merge_axes(turned[0].shape[:end], [x.strides for x in turned])
    if not shape and not keeps_last_axis:
        shape, strides = (1,), [(1,)] * len(turned)
    views = zip(turned, strides)
    return tuple([x.view(shape + x.shape[end:], own + x.strides[end:]) for x, own in views])


cpdef bint lie_alike(Tensor a, Tensor b) except -1:
    """Whether each element of one is as far into its buffer as that of the other."""
    return (
        a.dtype.itemsize == b.dtype.itemsize
        and same(a.offset, b.offset)
        and same_shape(a.shape, b.shape)
        and same_shape(a.strides, b.strides)
    )


cdef bint _walk_as_one(strides, outer, inner, inner_dim) except -1:
    for each in strides:
        if not same(each[outer], each[inner] * inner_dim):
            return False
    return True


cdef bint _is_fixed(tuple dims) noexcept:
    for dim in dims:
        if type(dim) is not int:
            return False
    return True


cdef Tensor _tensor(Buffer buffer, dtype, tuple shape, tuple strides, offset):
    cdef Tensor tensor = Tensor.__new__(Tensor)
    tensor.buffer, tensor.dtype, tensor.offset = buffer, dtype, offset
    tensor.shape, tensor.strides = shape, strides
    return tensor
