"""Arrays and numbers that only a run can tell, and how translations make nodes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Expr, Shape, Spec, Value, same, same_shape
from ms_dispatch.graph.atoms import INT64_BOUNDS
from ms_dispatch.graph.dims import MAX_DIM, simplify
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.graph.traced import Coverage
from ms_dispatch.tracing import inference
from ms_dispatch.tracing.aliases import ArrayLike, Index, Integer, ShapeLike
from ms_dispatch.tracing.memory import Memory
from ms_dispatch.tracing.sizes import Size, Symbolic, dims_of, size_of
from ms_dispatch.tracing.strides import Strides, c_order
from ms_dispatch.tracing.table import ATTRIBUTES, METHODS, TRACED, Translated
from ms_dispatch.tracing.trace import INT64, current, refuse, require_numeric, tick

#: A function and its further arguments, by which NumPy makes a view of a real array.
Replay = tuple[Any, ...]
_PYTHON_TYPES = {"b": bool, "f": float, "c": complex}


class Cut(NamedTuple):
    """What is taken of one axis. With a step of 0 it is one element, and the axis goes."""

    start: Dim
    step: int
    length: Dim = 1

    def is_whole(self, size: Dim) -> bool:
        return self.step == 1 and same(self.start, 0) and same(self.length, size)


@dataclass(frozen=True, eq=False)
class Window:
    """How a view is made from its parent, and how the parent changes with it."""

    parent: Tracer
    read: Callable[[Tracer], Tracer]
    write: Callable[[Tracer, Tracer], Tracer] | None
    replay: Replay | None
    #: For a view that is a part of its parent, which part.
    cuts: tuple[Cut, ...] | None = None


def _augmented(ufunc: np.ufunc) -> Any:
    """NumPy's scalars cannot change, so for them `+=` and the like make another."""
    return lambda self, other: ufunc(self, other, **{} if self.is_scalar else {"out": (self,)})


class Tracer(Translated, NDArrayOperatorsMixin):
    """An ndarray or a NumPy scalar. An array can be written to, and its views follow."""

    def __init__(
        self, value: Value, memory: Memory | None = None, window: Window | None = None
    ) -> None:
        self.spec: Spec = current().types[value]
        self.memory, self.window = memory or Memory(value), window
        self.serial = tick()
        self.is_scalar = self.ndim == 0 and window is None and memory is None
        self.strides = c_order(self.ndim)
        #: Where NumPy gives a view or a copy, depending on strides, how it does so.
        self.derivation: Window | None = None
        #: After a branch or a loop, the older arrays that this may be, by their serial numbers,
        #: and the int64 scalar that tells which. None if it may also be some view of one.
        self.candidates: dict[int, Tracer] | None = {}
        self.identity: Value | None = None
        #: As the rows of a list of arrays: whether two items may share memory, and else the array
        #: that is the last item, where there is any.
        self.has_repeats = False
        self.last_row: Tracer | None = None

    @property
    def value(self) -> Value:
        content, window = self.memory.value, self.window
        if window is None:
            return content
        return current().cached(
            (self.serial, content), lambda: window.read(Tracer(window.parent.value)).value
        )

    @property
    def dims(self) -> Shape:
        return tuple(map(simplify, self.spec.shape))

    @property
    def shape(self) -> tuple[Integer, ...]:
        return tuple(map(size_of, self.spec.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> Integer:
        return size_of(self.spec.size)

    @property
    def is_c_ordered(self) -> bool:
        """Whether NumPy's array is known to have its axes in C's order, with or without gaps."""
        return self.strides.is_c_ordered(self.spec.shape)

    @property
    def is_dense(self) -> bool:
        """Whether it is known to be C-contiguous."""
        return self.strides.is_packed and self.is_c_ordered

    def viewed(
        self,
        read: Callable[[Tracer], Tracer],
        write: Callable[[Tracer, Tracer], Tracer] | None = None,
        replay: Replay | None = None,
        cuts: tuple[Cut, ...] | None = None,
    ) -> Tracer:
        """`read(self)` as a view. `write(parent, view)` gives the parent after a write to it.

        With no `write`, only the strides would tell whether NumPy gives a view or a copy.
        Its own strides are unknown until the caller sets them.
        """
        parent = self.as_array()
        value, window = read(self.copy()).value, Window(parent, read, write, replay, cuts)
        if write is None:
            result = Tracer(value).as_array()
            result.memory.may_be(parent.memory.family)
            result.derivation, result.candidates = window, None
        else:
            result = Tracer(value, parent.memory, window)
            current().scope.cache[result.serial, parent.memory.value] = value
        result.strides = Strides.unknown([parent.strides])
        return result

    def assign(self, content: Tracer, coverage: Coverage = Coverage.ALL) -> None:
        """`content` has this array's dtype and shape, and keeps the elements not written."""
        if self.is_scalar:
            raise TypeError("a NumPy scalar cannot be written to")
        window = self.window
        if window is None:
            self.memory.write(content.value, coverage)
            return
        assert window.write is not None
        parent = window.parent
        if self.dtype != parent.dtype or not same(self.spec.size, parent.spec.size):
            is_stored = window.cuts is not None and coverage is Coverage.ALL
            coverage = Coverage.STORED if is_stored else Coverage.MASKED
        parent.assign(window.write(Tracer(parent.value), content), coverage)

    def known(self) -> Array | None:
        """A read-only array of the elements, where they are constant."""
        return current().types[self.value].value

    def as_array(self) -> Tracer:
        """A 0-d array in place of a NumPy scalar."""
        if not self.is_scalar:
            return self
        array = self.copy()
        array.is_scalar = False
        return array

    def as_dim(self, low: int | None = None) -> Dim:
        """An integer scalar as a dim. With `low`, it is known to be a size of at least that."""
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only an integer scalar can be an index or a size")
        trace, limits = current(), np.iinfo(self.dtype)
        if self.dtype == np.uint64:
            require(self <= INT64_BOUNDS[1])
        least, most = (limits.min, min(limits.max, INT64_BOUNDS[1]))
        if low is not None:
            least, most = low, min(most, MAX_DIM)
        return trace.dim_in(lift(self, INT64).value, least, most)

    def copy(self) -> Tracer:
        """The present elements in memory of their own. Of rank 0, that is a NumPy scalar."""
        return Tracer(self.value)

    def duplicate(self) -> Tracer:
        """As `copy`, but a 0-d array stays an array."""
        return self.copy() if self.is_scalar else self.copy().as_array()

    __iadd__, __isub__ = _augmented(np.add), _augmented(np.subtract)
    __imul__, __itruediv__ = _augmented(np.multiply), _augmented(np.divide)
    __ifloordiv__, __imod__ = _augmented(np.floor_divide), _augmented(np.remainder)
    __ilshift__, __irshift__ = _augmented(np.left_shift), _augmented(np.right_shift)
    __iand__, __ior__ = _augmented(np.bitwise_and), _augmented(np.bitwise_or)
    __ipow__, __ixor__ = _augmented(np.power), _augmented(np.bitwise_xor)

    def __getitem__(self, key: Index) -> Any:
        return TRACED["getitem"](self, key)

    def __setitem__(self, key: Index, content: ArrayLike) -> None:
        TRACED["setitem"](self, key, content)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return current().pin(self.dims[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        array, pins = self.known(), current().pins
        if array is None and self.is_scalar and self.value in pins:
            array = current().pinned[self.value] = np.array(pins[self.value](None), self.dtype)
        if array is None:
            refuse("it needs the elements of an array, which only a run can tell")
        return np.array(array, dtype, copy=copy or None)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __float__(self) -> float:
        return float(self.__array__())

    def __index__(self) -> int:
        return self.__array__().__index__()

    def __repr__(self) -> str:
        return f"<array of {self.dtype}, shape {self.spec.shape}>"

    def __getattr__(self, name: str) -> Any:
        if name in ATTRIBUTES:
            return ATTRIBUTES[name](self)
        if name in METHODS:
            return functools.partial(TRACED["method"], name, self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        refuse(f"ndarray.{name} is not compiled")


class Number(Symbolic):
    """A Python float, bool or complex, as a scalar of NumPy's type for it."""

    __slots__ = ("tracer",)

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = lift(tracer, _PYTHON_TYPES[tracer.dtype.kind]).copy()

    @property
    def type(self) -> type:
        return _PYTHON_TYPES[self.tracer.dtype.kind]

    def as_dim(self, low: int | None = None) -> Dim:
        if self.type is not bool:
            raise TypeError(f"a {self.type.__name__} cannot be an index or a size")
        return current().dim_in(lift(self.tracer, INT64).value, 0, 1)

    def __bool__(self) -> bool:
        return bool(self.tracer)

    def __float__(self) -> float:
        return float(self.tracer)

    def __repr__(self) -> str:
        return f"<{self.type.__name__}>"


def node(op: str, *inputs: ArrayLike, dims: ShapeLike = None, **attributes: object) -> Any:
    """Adds a node, and gives a Tracer for each output. `dims` states those of the outputs."""
    given = [_as_operand(x) for x in inputs]
    values = inference.add(op, given, attributes, None if dims is None else tuple(dims_of(dims)))
    return Tracer(values[0]) if len(values) == 1 else tuple(map(Tracer, values))


def typed_node(
    op: str,
    inputs: Sequence[Tracer | None],
    dtype: np.dtype[Any],
    dims: Sequence[Dim],
    may_fail: bool = False,
    **attributes: object,
) -> Tracer:
    """Adds a node of one output, whose inputs the caller has checked. This asks no shape rule."""
    trace, values = current(), [None if x is None else x.value for x in inputs]
    result = trace.emit(op, values, Spec(dtype, dims), may_fail=may_fail, **attributes)
    return Tracer(result)


def require_at_least(size: Dim, least: Dim) -> None:
    current().require_not_negative(size - least)


def _as_operand(given: object) -> object:
    if isinstance(given, list | tuple) and any(isinstance(x, Size) for x in given):
        return dims_of(given)
    if isinstance(given, Number):
        return given.tracer.value
    if isinstance(given, Size):
        return given.dim
    return given.value if isinstance(given, Tracer) else given


def require(condition: ArrayLike) -> None:
    """Makes a run fail, and so Python take over, unless every element is true."""
    if isinstance(condition, bool | np.bool_):
        current().require(bool(condition))
    else:
        truth = lift(condition, bool)
        current().require((truth.all() if truth.ndim else truth).value)


def is_symbolic(operand: object) -> bool:
    """Whether it is, or its nested tuples and lists hold, anything that is not constant."""
    if isinstance(operand, list | tuple):
        return any(map(is_symbolic, operand))
    return isinstance(operand, Tracer | Symbolic | Expr)


def lift(operand: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    """Anything that NumPy takes for an array, as a Tracer of that dtype."""
    trace = current()
    if isinstance(operand, Size | Expr):
        dim = operand.dim if isinstance(operand, Size) else operand
        if dtype is not None and np.dtype(dtype).kind in "iu" and np.dtype(dtype) != INT64:
            # NumPy raises for a Python int that the type cannot hold.
            limits = np.iinfo(np.dtype(dtype).name)
            for margin in (dim - limits.min, min(limits.max, INT64_BOUNDS[1]) - dim):
                trace.require_not_negative(margin)
        operand = Tracer(trace.integer(dim))
    elif isinstance(operand, Number):
        operand = operand.tracer
        if dtype is not None and np.dtype(dtype).kind in "iu" and operand.dtype.kind != "b":
            limits = np.iinfo(np.dtype(dtype).name)
            require((operand > float(limits.min) - 1) & (operand < float(limits.max)))
    elif isinstance(operand, list | tuple) and is_symbolic(operand):
        operand = TRACED[np.stack]([lift(item, dtype) for item in operand])
    elif not isinstance(operand, Tracer):
        is_array = isinstance(operand, np.ndarray | np.generic)
        operand = Tracer(trace.constant(operand if is_array else np.array(operand, dtype)))
    if dtype is not None and np.dtype(dtype) != operand.dtype:
        require_numeric(np.dtype(dtype))
        if "c" in (np.dtype(dtype).kind, operand.dtype.kind):
            operand = TRACED["complex cast"](operand, np.dtype(dtype))
        else:
            operand = node("Cast", operand, to=number_of(dtype))
    tracer: Tracer = operand
    return tracer


def is_weak(operand: ArrayLike) -> bool:
    """Whether it is a Python number, which adapts to the dtype of the arrays beside it."""
    return type(operand) in (bool, int, float, complex, Size, Number)


def python_type(number: ArrayLike) -> type:
    """bool, int, float or complex."""
    if isinstance(number, Number):
        return number.type
    return int if isinstance(number, Size) else type(number)


def promoted(*operands: ArrayLike) -> list[Tracer]:
    """The operands in the dtype that NumPy would combine them in."""
    operands = tuple(x if is_weak(x) else lift(x) for x in operands)
    dtype = np.result_type(*(python_type(x)() if is_weak(x) else x.dtype for x in operands))
    return [lift(x, dtype) for x in operands]


def broadcast(x: Tracer, shape: ShapeLike) -> Tracer:
    """The elements, stretched to that shape in memory of their own."""
    dims = tuple(dims_of(shape))
    if same_shape(x.dims, dims):
        return x.copy()
    result: Tracer = node("Expand", inference.stretched(x.value, dims), dims)
    if result.ndim != len(dims):
        raise ShapeError("an array does not broadcast to fewer axes")
    return result


def write_out(result: Tracer, out: ArrayLike, where: ArrayLike = True) -> Tracer:
    """Does what `out=` and `where=` ask, as in an augmented assignment."""
    if not isinstance(out, Tracer):
        raise TypeError("out= must be an array")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"a result of {result.dtype} cannot be written to an array of {out.dtype}")
    result = lift(result, out.dtype)
    if where is not True:
        result = node("Where", lift(where, bool), result, out)
    out.assign(broadcast(result, out.dims), Coverage.ALL if where is True else Coverage.MASKED)
    return out
