from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from ms_dispatch.dispatch.places import Place

_Class = TypeVar("_Class", bound=type[Dispatcher | Forwarder])
_Function = TypeVar("_Function", bound=Callable[..., Any])

class Index:
    def __init__(self, name: str, key_names: tuple[str, ...]) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def key_names(self) -> tuple[str, ...]: ...
    def lookup(self, *key: Hashable) -> tuple[Any, ...]: ...
    def _store(self, key: tuple[Hashable, ...], values: tuple[Any, ...]) -> None: ...

@final
class Scope:
    def __init__(self, places: tuple[Place, ...]) -> None: ...
    @property
    def places(self) -> tuple[Place, ...]: ...

@final
class Route:
    def __init__(
        self,
        call: Callable[..., Any],
        when: Callable[..., Any] | None = None,
        otherwise: Route | None = None,
    ) -> None: ...
    def allow_shortcuts(self) -> None: ...
    def bind_elementwise(
        self,
        name: str,
        address: int,
        params: Sequence[int],
        input_types: Sequence[np.dtype[Any]],
        result_type: np.dtype[Any],
        has_out: bool,
    ) -> None: ...

@final
class Shortcut:
    def __init__(
        self,
        function: Any = None,
        sources: Sequence[Any] = (),
        out: int = -1,
        copy_out: Callable[[Any, Any], Any] | None = None,
        depends_on_shapes: bool = False,
        kept: object = None,
    ) -> None: ...

class Dispatcher:
    def __init__(self, keywords: tuple[str, ...], kernels: Index = ...) -> None: ...
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...
    def _forget(self) -> None: ...

class Forwarder:
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...

def enter_scope(scope: Scope) -> object: ...
def leave_scope(token: object) -> None: ...
def set_default_scope(scope: Scope) -> None: ...
def current_scope() -> Scope: ...
def enable_vectorcall(cls: _Class) -> _Class: ...
def make_lookup(ops: Index, cls: type[Dispatcher], fallback: _Function) -> _Function: ...
