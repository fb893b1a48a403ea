"""What shape rules are written with. References and lowerings may use it too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from ms_dispatch.errors import Error, ShapeError
from ms_dispatch.graph import (
    Array,
    Dim,
    Real,
    Shape,
    Spec,
    describe,
    hint,
    items_of,
    reals_of,
    same,
)
from ms_dispatch.graph.dims import structure
from ms_dispatch.graph.seeds import Seed
from ms_dispatch.program import Tensor

_SYMBOLIC_FLOATS = ("float32", "float64")


class Shaped(Protocol):
    """An array, a Spec or a Tensor: what a reference, a rule and a lowering can all be asked."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> Dim: ...


class NeedsValue(Error):
    """A rule needs the elements of an input that is known only at run time."""

    def __init__(self, spec: Any, *, as_symbols: bool = False) -> None:
        super().__init__("the value of an input is needed before it exists")
        self.spec = spec
        #: Whether symbolic floats will do, so that one plan serves other values too.
        self.as_symbols = as_symbols


def ints(source: Any) -> Shape:
    """The elements of an integer Spec, Tensor or array, flattened. They may be symbolic."""
    if not isinstance(source, np.ndarray):
        items = _items(source)
        known = source.value if items is None else items
        if known is None:
            raise NeedsValue(source)
        source = known
    if source.dtype.kind not in "iubO" and source.size:
        raise ShapeError(f"integers are needed, not {source.dtype}")
    return tuple(source.ravel().tolist())


def reals(source: Spec | Array) -> tuple[Real, ...]:
    """The elements of a Spec or array, flattened, as floats that may be symbolic."""
    if isinstance(source, Spec) and source.value is None and source.dtype.name in _SYMBOLIC_FLOATS:
        symbols = reals_of(source)
        if symbols is None:
            raise NeedsValue(source, as_symbols=True)
        return symbols
    return tuple(map(Real.of, constant(source).astype(np.float64).ravel().tolist()))


def constant(source: Spec | Tensor | Array) -> Array:
    """The elements of a Spec, Tensor or array. The plan then serves those values alone."""
    if isinstance(source, np.ndarray):
        return source
    if (items := _items(source)) is not None:
        return np.array([int(item) for item in items.flat], source.dtype).reshape(items.shape)
    value: Array | None = source.value
    if value is None:
        raise NeedsValue(source)
    return value


def _items(source: Spec | Tensor) -> Array | None:
    return items_of(source) if isinstance(source, Spec) else source.items


def normalize_axis(axis: Dim, rank: int) -> int:
    """`axis` counted from the front."""
    if isinstance(axis, float):
        raise ShapeError(f"an axis is an integer, not {axis}")
    axis = int(axis)
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[Dim], rank: int) -> tuple[int, ...]:
    """`axes` counted from the front, in their own order. None may come twice."""
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) != len(result):
        raise ShapeError(f"the axes {result} name one axis twice")
    return result


def reduced_axes(
    rank: int, axes: Spec | Tensor | Array | None, noop_with_empty_axes: int = 0
) -> tuple[int, ...]:
    """The axes that a Reduce op folds, ascending. Naming one twice is naming it once."""
    listed = () if axes is None or same(axes.size, 0) else ints(axes)
    if not listed and not noop_with_empty_axes:
        return tuple(range(rank))
    return normalize_axes(sorted({normalize_axis(axis, rank) for axis in listed}), rank)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """NumPy's broadcasting, with a guard wherever symbols leave it open."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            current = result[axis]
            if same(dim, 1):
                continue
            if same(current, 1):
                result[axis] = dim
            elif dim == current:
                result[axis] = dim if isinstance(dim, int) else current
            elif hint(current) == 1 and current == 1:
                result[axis] = dim
            elif dim != 1:
                raise ShapeError(f"the shapes {describe(*shapes)} do not broadcast")
    return tuple(result)


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of NumPy's matmul."""
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ShapeError(f"the shapes {describe(a, b)} do not multiply")
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def as_tuple(result: Any) -> tuple[Any, ...]:
    """The results of a rule, a reference or a lowering, however many there are."""
    return result if isinstance(result, tuple) else (result,)


def frozen(value: Any) -> Any:
    """A key that is equal only for attributes of the same meaning, so not for 0.0 and -0.0."""
    if type(value) is int or type(value) is str:
        return value
    if isinstance(value, dict):
        return tuple([(name, frozen(item)) for name, item in value.items()])
    if isinstance(value, (tuple, list)):
        return tuple([frozen(item) for item in value])
    if isinstance(value, np.ndarray):
        content = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
        return value.dtype, value.shape, content
    if isinstance(value, (float, np.floating)):
        return value.stream if isinstance(value, Seed) else (float, float(value).hex())
    return value.stream if isinstance(value, Seed) else (type(value), structure(value))
