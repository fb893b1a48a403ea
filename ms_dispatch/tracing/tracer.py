"""The stand-in for an array while a function is traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Shape, Spec, Value, constant_of, describe, items_of
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.rules import constant
from ms_dispatch.tracing.sizes import Size, dims_of, size_of
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.trees import ARRAY, Leaf, flatten

Function = TypeVar("Function", bound=Callable[..., Any])

#: How to trace each of NumPy's functions. The other modules of this package fill it.
TRACED: dict[Any, Callable[..., Any]] = {}


def traces(*functions: Any) -> Callable[[Function], Function]:
    """Declares how these functions are traced. It takes their arguments, or a part of them."""

    def declare(implementation: Function) -> Function:
        TRACED.update(dict.fromkeys(functions, implementation))
        return implementation

    return declare


@dataclass(eq=False)
class Memory:
    """What an array shares with its views."""

    is_argument: bool = False
    #: Counts writes, so that a view knows when to read its parent again.
    version: int = 0


@dataclass(frozen=True)
class Window:
    """How a view is made from its parent, and how the parent changes with it."""

    parent: Tracer
    read: Callable[[Tracer], Tracer]
    #: None where NumPy gives a view or a copy, depending on strides that a trace does not know.
    write: Callable[[Tracer, Tracer], Tracer] | None


def _forward(function: Callable[..., Any]) -> Any:
    return lambda self, *arguments, **keywords: function(self, *arguments, **keywords)


def _augmented(ufunc: np.ufunc) -> Any:
    """NumPy's scalars cannot change, so for them `+=` and the like make another."""
    return lambda self, other: ufunc(self, other, **{} if self.is_scalar else {"out": (self,)})


class Tracer(NDArrayOperatorsMixin):
    """Records what is done to it. Like an array it can be written to, and its views follow."""

    def __init__(
        self, value: Value, memory: Memory | None = None, window: Window | None = None
    ) -> None:
        self._value, self._window = value, window
        self._trace, self.memory = current(), memory or Memory()
        self._version = self.memory.version
        #: Makes the real array, for one that depends on sizes alone.
        self.materialize: Callable[[], np.ndarray[Any, Any]] | None = None

    @property
    def value(self) -> Value:
        if current() is not self._trace:
            refuse("an array is left over from another tracing")
        if self._version != self.memory.version:
            if self._window is None or self._window.write is None:
                refuse("this array may share memory with a reshaped one that was written to")
            self._value = self._window.read(Tracer(self._window.parent.value)).value
            self._version = self.memory.version
        return self._value

    @property
    def is_scalar(self) -> bool:
        """Of rank 0, only views and arguments are arrays."""
        return self.ndim == 0 and self._window is None and not self.memory.is_argument

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` take the branch that it would for the real thing."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def spec(self) -> Spec:
        assert self._value.spec is not None
        return self._value.spec

    @property
    def dims(self) -> Shape:
        return tuple(map(simplify, self.spec.shape))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.spec.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        refuse("setting the shape cannot be captured; use reshape")

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> Any:
        return size_of(self.spec.size)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> Tracer:
        return self

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    def viewed(
        self,
        read: Callable[[Tracer], Tracer],
        write: Callable[[Tracer, Tracer], Tracer] | None = None,
    ) -> Tracer:
        """`read(self)` as a view. `write(parent, view)` gives the parent after a write to it."""
        parent = self.copy() if self.is_scalar else self
        return Tracer(read(self.copy()).value, parent.memory, Window(parent, read, write))

    def assign(self, content: Tracer) -> None:
        """Overwrites every element. `content` has this array's dtype and shape."""
        if self.memory.is_argument:
            refuse("a captured function must not write to an argument; copy it first")
        value, window = content.value, self._window
        if window is not None and window.write is not None:
            window.parent.assign(window.write(Tracer(window.parent.value), content))
        else:
            self.memory.version += 1
        self._value, self._version, self.materialize = value, self.memory.version, None

    def known(self) -> np.ndarray[Any, Any] | None:
        """A read-only array of the elements, where they do not depend on the arguments'."""
        spec = self.value.spec
        assert spec is not None
        if constant_of(spec) is None and items_of(spec) is None and self.materialize is None:
            return None
        array = self.materialize() if self.materialize else constant(spec)
        array.flags.writeable = False
        return array

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Tracer:
        if not np.can_cast(self.dtype, np.dtype(dtype), casting):
            refuse(f"{self.dtype} cannot be cast to {np.dtype(dtype)} under the rule {casting!r}")
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        return lift(self, dtype)

    def copy(self, order: str = "C") -> Tracer:
        return Tracer(self.value)

    def __copy__(self, memo: Any = None) -> Tracer:
        return self.copy()

    __deepcopy__ = __copy__

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        is_one = len(axes) == 1 and not isinstance(axes[0], (int, np.integer))
        return np.transpose(self, axes[0] if is_one else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self.copy(), order)

    def conj(self) -> Tracer:
        return self

    def fill(self, value: Any) -> None:
        if not self.is_scalar:
            self[...] = value

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options)

    all, any, dot = _forward(np.all), _forward(np.any), _forward(np.dot)
    argmax, argmin, argsort = _forward(np.argmax), _forward(np.argmin), _forward(np.argsort)
    cumprod, cumsum = _forward(np.cumprod), _forward(np.cumsum)
    max, mean, min = _forward(np.max), _forward(np.mean), _forward(np.min)
    prod, std, sum, var = _forward(np.prod), _forward(np.std), _forward(np.sum), _forward(np.var)
    ravel, repeat, round = _forward(np.ravel), _forward(np.repeat), _forward(np.round)
    squeeze, swapaxes, take = _forward(np.squeeze), _forward(np.swapaxes), _forward(np.take)
    diagonal, trace = _forward(np.diagonal), _forward(np.trace)

    __iadd__, __isub__ = _augmented(np.add), _augmented(np.subtract)
    __imul__, __itruediv__ = _augmented(np.multiply), _augmented(np.divide)
    __ifloordiv__, __imod__ = _augmented(np.floor_divide), _augmented(np.remainder)
    __ilshift__, __irshift__ = _augmented(np.left_shift), _augmented(np.right_shift)
    __iand__, __ior__ = _augmented(np.bitwise_and), _augmented(np.bitwise_or)
    __ipow__, __ixor__ = _augmented(np.power), _augmented(np.bitwise_xor)

    def __getitem__(self, key: Any) -> Any:
        return TRACED["getitem"](self, key)

    def __setitem__(self, key: Any, content: Any) -> None:
        TRACED["setitem"](self, key, content)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(self.dims[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        array = self.known()
        if array is None:
            refuse(
                "the values of an array are needed, which are not known while tracing "
                "(a branch on a value, a write into a real array, or a call that cannot be traced)"
            )
        return np.array(array, dtype, copy=copy or None)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __float__(self) -> float:
        return float(self.__array__())

    def __index__(self) -> int:
        return self.__array__().__index__()

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self)) if digits is None else np.round(self, digits)

    def __format__(self, specification: str) -> str:
        return format(self.__array__(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        return f"<traced array: {self.dtype}, shape {self.spec.shape}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        member, complaint = getattr(np.ndarray, name), f"ndarray.{name} cannot be captured"
        if callable(member):
            return lambda *given, **named: on_real_arrays(member, (self, *given), named, complaint)
        array = self.known()
        if array is None or name == "flat":
            refuse(complaint)
        return getattr(array, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return TRACED["ufunc"](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        implementation = TRACED.get(function)
        name = f"{function.__module__}.{function.__name__}"
        if implementation is None:
            return on_real_arrays(function, arguments, keywords, f"{name} cannot be captured")
        current().refuse_kept_lists(arguments)
        keywords = dict(keywords)
        out = keywords.pop("out", None)
        try:
            inspect.signature(implementation).bind(*arguments, **keywords)
        except TypeError as error:
            return on_real_arrays(function, arguments, keywords, f"{name} as captured: {error}")
        result = implementation(*arguments, **keywords)
        return result if out is None else write_out(result, out)

    def __msd_trace__(self, op: Any, arguments: Any, keywords: Any) -> Any:
        return TRACED["op"](op, arguments, keywords)


def node(op: str, *inputs: Any, **attributes: Any) -> Any:
    """Adds a node, and gives a Tracer for each output. Inputs are as for `Builder.add`."""
    values = [x.value if isinstance(x, Tracer) else x for x in inputs]
    result = current().add(op, *values, **attributes)
    return tuple(map(Tracer, result)) if isinstance(result, tuple) else Tracer(result)


def lift(operand: Any, dtype: DTypeLike | None = None) -> Tracer:
    """Anything that NumPy takes for an array, as a Tracer of that dtype."""
    trace = current()
    if isinstance(operand, Size):
        operand = Tracer(trace.builder.constant(operand.dim))
    elif isinstance(operand, (list, tuple)) and tracers_in(operand):
        trace.refuse_kept_lists([operand])
        operand = TRACED[np.stack](operand)
    elif not isinstance(operand, Tracer):
        is_array = isinstance(operand, np.ndarray)
        operand = Tracer(trace.weight(operand if is_array else np.array(operand, dtype)))
    if dtype is not None and np.dtype(dtype) != operand.dtype:
        operand = node("Cast", operand, to=number_of(dtype))
    tracer: Tracer = operand
    return tracer


def is_weak(operand: Any) -> bool:
    """Whether it is a Python number, which adapts to the dtype of the arrays beside it."""
    return type(operand) in (bool, int, float, Size)


def promoted(*operands: Any) -> list[Tracer]:
    """The operands in the dtype that NumPy would combine them in."""
    operands = tuple(x if is_weak(x) else lift(x) for x in operands)
    kinds = [0 if isinstance(x, Size) else x if is_weak(x) else x.dtype for x in operands]
    dtype = np.result_type(*kinds)
    return [lift(x, dtype) for x in operands]


def broadcast(x: Tracer, shape: Any) -> Tracer:
    dims = dims_of(shape)
    result: Tracer = node("Expand", x, dims)
    if result.dims != tuple(dims):
        raise ShapeError(f"{describe(x.dims)} does not broadcast to {describe(dims)}")
    return result


def write_out(result: Tracer, out: Any, where: Any = True) -> Tracer:
    """Does what `out=` and `where=` ask, as in an augmented assignment."""
    if not isinstance(out, Tracer):
        refuse(
            "a captured function can write only to arrays that it has computed from its arguments "
            "or made with np.zeros and the like"
        )
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        refuse(f"a result of {result.dtype} cannot be written to an array of {out.dtype}")
    result = lift(result, out.dtype)
    if where is not True:
        result = node("Where", lift(where, bool), result, out)
    out.assign(broadcast(result, out.dims))
    return out


def _a_tracer(candidate: Any) -> tuple[Tracer, Leaf] | None:
    return (candidate, ARRAY) if isinstance(candidate, Tracer) else None


def tracers_in(root: Any) -> list[Tracer]:
    """Those in nested tuples, lists and dicts."""
    found: list[Tracer] = []
    flatten(root, _a_tracer, found)
    return found


def on_real_arrays(
    function: Callable[..., Any], arguments: Any, keywords: Any, complaint: str
) -> Any:
    """Calls a function that cannot be traced, provided that its arrays are constants."""
    tracers: list[Tracer] = []
    tree = flatten((arguments, keywords), _a_tracer, tracers)
    originals: list[Any] = [tracer.known() for tracer in tracers]
    if any(array is None for array in originals):
        refuse(complaint)
    arrays = [array.copy() for array in originals]
    arguments, keywords = tree.build(iter(arrays))
    result = function(*arguments, **keywords)
    for tracer, array, original in zip(tracers, arrays, originals, strict=True):
        if array.tobytes() != original.tobytes():
            tracer.assign(lift(array))
        for part in result if isinstance(result, (list, tuple)) else [result]:
            # A write to a view of the copy would be lost.
            if isinstance(part, np.ndarray) and np.may_share_memory(part, array):
                part.flags.writeable = False
    return result
