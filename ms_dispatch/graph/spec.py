"""What is known of an array before it exists."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar, final

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph.dims import Dim, Expr, Shape
from ms_dispatch.graph.elements import Elements, frozen_array
from ms_dispatch.graph.reals import Real

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Derived = TypeVar("Derived")


@final
class Constant:
    """An array that never changes, with whatever has been worked out from it.

    Every plan of a session shares its constants, so weights are packed once.
    """

    __slots__ = ("__weakref__", "_derived", "dtype", "elements", "shape")

    def __init__(
        self,
        array: np.ndarray[Any, Any],
        compute: Callable[..., np.ndarray[Any, Any]] | None = None,
        sources: Sequence[Constant] = (),
    ) -> None:
        """`compute` gives the same array again from the arrays of `sources`."""
        array = frozen_array(array)
        self.dtype, self.shape = array.dtype, array.shape
        self.elements: Elements = Elements(array, compute, [each.elements for each in sources])
        self._derived: dict[Hashable, Any] = {}

    @property
    def array(self) -> np.ndarray[Any, Any]:
        """The elements, C-contiguous and read-only. After `release`, each read rebuilds them."""
        return self.elements.read()

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.array,)

    def holds(self, array: np.ndarray[Any, Any]) -> bool:
        """Whether `array` is this constant's own."""
        return array is self.elements.at_hand

    def derive(self, key: Hashable, compute: Callable[[], Derived]) -> Derived:
        """What `compute` gave the first time that `key` was asked for."""
        if key not in self._derived:
            self._derived[key] = compute()
        result: Derived = self._derived[key]
        return result

    def release(self, restore: Callable[[], np.ndarray[Any, Any]]) -> None:
        """Lets go of the elements; `restore` rebuilds them exactly, from a packed copy say."""
        shape = self.shape
        self.elements.release(lambda: restore().reshape(shape))


@final
class Spec:
    """An array's dtype and shape, and its `value` where that is constant.

    A dim is an int, or an expression that can be used as one.
    """

    __slots__ = ("_constant", "_items", "_reals", "_whole", "dtype", "shape")

    def __init__(self, dtype: DTypeLike, shape: Iterable[Dim]) -> None:
        try:
            self.dtype: np.dtype[Any] = np.dtype(dtype)
            self.shape: Shape = tuple([d if type(d) is int else _as_dim(d) for d in shape])
        except (TypeError, ValueError, OverflowError):
            raise ShapeError(
                f"a Spec is a dtype and a sequence of integers, not {dtype!r} and {shape!r}"
            ) from None
        self._constant: Constant | None = None
        self._items: np.ndarray[Any, Any] | None = None
        self._reals: tuple[Real, ...] | None = None
        self._whole: Dim | None = None

    @property
    def value(self) -> np.ndarray[Any, Any] | None:
        return None if self._constant is None else self._constant.array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.dtype, self.shape) == (other.dtype, other.shape)

    def __hash__(self) -> int:
        return hash((self.dtype, self.ndim))

    def __repr__(self) -> str:
        return f"Spec({self.dtype}, {self.shape})"


def _as_dim(size: Any) -> Dim:
    if isinstance(size, Expr):
        return size
    if int(size) != size:
        raise ValueError
    return int(size)


# What the planner knows of the elements. Users hold Specs, so these are not members.


def constant_spec(content: np.ndarray[Any, Any] | Constant) -> Spec:
    """The spec of a constant."""
    spec = Spec(content.dtype, content.shape)
    spec._constant = content if isinstance(content, Constant) else Constant(content)
    return spec


def constant_of(spec: Spec | None) -> Constant | None:
    return None if spec is None else spec._constant


def items_of(spec: Spec) -> np.ndarray[Any, Any] | None:
    """The elements as an object array of dims, where they follow from the inputs' shapes."""
    return spec._items


def reals_of(spec: Spec) -> tuple[Real, ...] | None:
    """The elements of a float input as symbols, where a shape follows from them."""
    return spec._reals


def whole_of(spec: Spec) -> Dim | None:
    """The dim that a float of one element was cast from."""
    return spec._whole


def learn(
    spec: Spec,
    *,
    constant: Constant | None = None,
    items: np.ndarray[Any, Any] | None = None,
    reals: tuple[Real, ...] | None = None,
    whole: Dim | None = None,
) -> Spec:
    """Adds to what is known of the spec's elements, and returns it."""
    if constant is not None:
        spec._constant = constant
    if items is not None:
        spec._items = items
    if reals is not None:
        spec._reals = reals
    if whole is not None:
        spec._whole = whole
    return spec
