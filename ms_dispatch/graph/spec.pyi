from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, final

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch.graph.dims import Dim, Shape
from ms_dispatch.graph.elements import Array, Elements
from ms_dispatch.graph.reals import Real

_Derived = TypeVar("_Derived")

@final
class Constant:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    def __init__(
        self,
        array: Array,
        compute: Callable[..., Array] | None = None,
        sources: Sequence[Constant] = (),
    ) -> None: ...
    @property
    def elements(self) -> Elements: ...
    @property
    def array(self) -> Array: ...
    def holds(self, array: Array) -> bool: ...
    def derive(self, key: Hashable, compute: Callable[[], _Derived]) -> _Derived: ...
    def release(self, restore: Callable[[], Array]) -> None: ...

@final
class Spec:
    dtype: np.dtype[Any]
    shape: Shape
    def __init__(self, dtype: DTypeLike, shape: Iterable[Dim]) -> None: ...
    @property
    def value(self) -> Array | None: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> Dim: ...

def constant_spec(content: Array | Constant) -> Spec: ...
def constant_of(spec: Spec | None) -> Constant | None: ...
def items_of(spec: Spec) -> Array | None: ...
def reals_of(spec: Spec) -> tuple[Real, ...] | None: ...
def whole_of(spec: Spec) -> Dim | None: ...
def learn(
    spec: Spec,
    *,
    constant: Constant | None = None,
    items: Array | None = None,
    reals: tuple[Real, ...] | None = None,
    whole: Dim | None = None,
) -> Spec: ...
