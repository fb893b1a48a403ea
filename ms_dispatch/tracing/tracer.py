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
from ms_dispatch.graph import Shape, Spec, Value, constant_of, items_of
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.operators.rules import constant, describe
from ms_dispatch.tracing.sizes import Size, dims_of, size_of
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.trees import ARRAY, flatten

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
    def spec(self) -> Spec:
        assert self._value.spec is not None
        return self._value.spec

    @property
    def dims(self) -> Shape:
        return tuple(map(simplify, self.spec.shape))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.spec.shape))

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
        return Tracer(read(Tracer(self.value)).value, self.memory, Window(self, read, write))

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

    def real(self) -> np.ndarray[Any, Any] | None:
        """A read-only array of the elements, where they do not depend on the arguments'."""
        spec = self.value.spec
        assert spec is not None
        if constant_of(spec) is None and items_of(spec) is None and self.materialize is None:
            return None
        array = self.materialize() if self.materialize else constant(spec)
        array.flags.writeable = False
        return array

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tracer:
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        return lift(self, dtype)

    def copy(self, order: str = "C") -> Tracer:
        return Tracer(self.value)

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        is_one = len(axes) == 1 and not isinstance(axes[0], (int, np.integer))
        return np.transpose(self, axes[0] if is_one else axes or None)

    def flatten(self) -> Any:
        return np.ravel(self.copy())

    def fill(self, value: Any) -> None:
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
        array = self.real()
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

    def __repr__(self) -> str:
        return f"<traced array: {self.dtype}, shape {self.spec.shape}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        array = self.real()
        if array is None:
            refuse(f"ndarray.{name} cannot be captured")
        return getattr(array, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return TRACED["ufunc"](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        implementation = TRACED.get(function)
        name = f"{function.__module__}.{function.__name__}"
        if implementation is None:
            return on_real_arrays(function, arguments, keywords, f"{name} cannot be captured")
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
    elif isinstance(operand, (list, tuple)) and holds_tracers(operand):
        operand = TRACED[np.stack](operand)
    elif isinstance(operand, np.ndarray):
        operand = Tracer(trace.weight(operand))
    elif not isinstance(operand, Tracer):
        operand = Tracer(trace.weight(np.array(operand, dtype)))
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


def write_out(result: Tracer, out: Any) -> Tracer:
    """Does what `out=` asks, as in an augmented assignment."""
    if not isinstance(out, Tracer):
        refuse("a captured function must not write to an array that it closes over")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        refuse(f"a result of {result.dtype} cannot be written to an array of {out.dtype}")
    out.assign(broadcast(lift(result, out.dtype), out.dims))
    return out


def holds_tracers(root: Any) -> bool:
    leaves: list[Any] = []
    flatten(root, lambda x: (x, ARRAY) if isinstance(x, Tracer) else None, leaves)
    return bool(leaves)


def on_real_arrays(
    function: Callable[..., Any], arguments: Any, keywords: Any, complaint: str
) -> Any:
    """Calls a function that cannot be traced, provided that its arrays are constants."""
    tracers: list[Tracer] = []
    tree = flatten(
        (arguments, keywords), lambda x: (x, ARRAY) if isinstance(x, Tracer) else None, tracers
    )
    arrays = [tracer.real() for tracer in tracers]
    if any(array is None for array in arrays):
        refuse(complaint)
    arguments, keywords = tree.build(iter(arrays))
    return function(*arguments, **keywords)
