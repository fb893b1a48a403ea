# cython: freethreading_compatible=True
"""What is known of an array before it exists."""

cimport cython

from ms_dispatch.graph.dims cimport Expr, hint, product, simplify

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph.elements import Elements, frozen_array
from ms_dispatch.graph.limits import MAX_RANK, MAX_TENSOR_BYTES

cdef object numpy_dtype = np.dtype


@cython.final
cdef class Constant:
    """An array that never changes, with whatever has been worked out from it.

    Every plan of a session shares its constants, so weights are packed once.
    """

    def __init__(self, array, compute=None, sources=()):
        """`compute` gives the same array again from the arrays of `sources`."""
        array = frozen_array(array)
        self.dtype, self.shape = array.dtype, array.shape
        self._elements = Elements(array, compute, [each.elements for each in sources])
        self._derived = {}

    cdef void _note_look(self) noexcept:
        with cython.critical_section(self):
            self.looks += 1

    @property
    def elements(self):
        self._note_look()
        return self._elements

    @property
    def array(self):
        """The elements, C-contiguous and read-only. After `release`, each read rebuilds them."""
        return self.elements.read()

    def __reduce__(self):
        return Constant, (self.array,)

    def holds(self, array):
        """Whether `array` is this constant's own."""
        return array is self.elements.at_hand

    def derive(self, key, compute):
        """What `compute` gave the first time that `key` was asked for."""
        self._note_look()
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def release(self, restore):
        """Lets go of the elements; `restore` rebuilds them exactly, from a packed copy say."""
        shape = self.shape
        self._elements.release(lambda: restore().reshape(shape))


@cython.final
cdef class Spec:
    """Spec(dtype, shape)\n--\n\nAn array's dtype and shape, and its `value` if constant.

    A dim is an int, or an expression that can be used as one.
    """

    def __init__(self, dtype, shape):
        try:
            self.dtype = dtype if isinstance(dtype, numpy_dtype) else numpy_dtype(dtype)
            self.shape = _as_shape(shape)
        except (TypeError, ValueError, OverflowError):
            raise ShapeError(
                f"a Spec is a dtype and a sequence of integers, not {dtype!r} and {shape!r}"
            ) from None

    @property
    def value(self):
        return None if self.constant is None else self.constant.array

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return product(self.shape)

    def __eq__(self, other):
        return isinstance(other, Spec) and (self.dtype, self.shape) == (other.dtype, other.shape)

    def __hash__(self):
        return hash((self.dtype, len(self.shape)))

    def __repr__(self):
        return f"Spec({self.dtype}, {self.shape})"


cdef Spec new_spec(dtype, tuple shape):
    """`Spec(dtype, shape)`, of what is known to be a dtype and dims."""
    cdef Spec spec = Spec.__new__(Spec)
    spec.dtype, spec.shape = dtype, shape
    return spec


def checked(spec):
    """A fresh copy of what a shape rule gave. Refuses a tensor that cannot exist."""
    if not isinstance(spec, Spec):
        raise ShapeError(f"its shape rule gave {spec!r}, not a Spec")
    shape = tuple([simplify(dim) for dim in spec.shape])
    sizes = tuple([hint(dim) for dim in shape])
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor of rank {len(shape)} is beyond the limit of {MAX_RANK}")
    for dim in shape:
        if dim < 0:
            raise ShapeError(f"an output would have the shape {sizes}")
    if product(filter(None, sizes)) * spec.dtype.itemsize > MAX_TENSOR_BYTES:
        raise ShapeError(f"a {spec.dtype} tensor of shape {sizes} is beyond the limit of 1 TiB")
    return new_spec(spec.dtype, shape)


cdef tuple _as_shape(sizes):
    cdef tuple shape = tuple(sizes)
    for size in shape:
        if type(size) is not int and type(size) is not Expr:
            return tuple([_as_dim(each) for each in shape])
    return shape


cdef _as_dim(size):
    if isinstance(size, Expr):
        return size
    if int(size) != size:
        raise ValueError
    return int(size)


# What the planner knows of the elements. Users hold Specs, so Python sees no such members.


def constant_spec(content):
    """The spec of an array or a Constant."""
    cdef Spec spec = new_spec(content.dtype, content.shape)
    spec.constant = content if isinstance(content, Constant) else Constant(content)
    return spec


def constant_of(Spec spec):
    return None if spec is None else spec.constant


def items_of(Spec spec not None):
    """The elements as an object array of dims, where they follow from the inputs' shapes."""
    return spec.items


def reals_of(Spec spec not None):
    """The elements of a float input as symbols, where a shape follows from them."""
    return spec.reals


def whole_of(Spec spec not None):
    """The dim that a float of one element was cast from."""
    return spec.whole


def learn(Spec spec not None, *, Constant constant=None, items=None, reals=None, whole=None):
    """Adds to what is known of the spec's elements, and returns it."""
    if constant is not None:
        spec.constant = constant
    if items is not None:
        spec.items = items
    if reals is not None:
        spec.reals = reals
    if whole is not None:
        spec.whole = whole
    return spec
