"""What a session keeps of the registries and of the scope."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, final

from ms_dispatch import dispatch, runtime, storage
from ms_dispatch.dispatch import KernelEntry, Op, OpEntry, Place, Registry, snapshot_of
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.registry import WatchedRegistry, as_shipped, caller_source, is_ours
from ms_dispatch.dispatch.scope import STANDARD_PLACES
from ms_dispatch.dispatch.traits import targets
from ms_dispatch.errors import RegistrationError
from ms_dispatch.graph import Node
from ms_dispatch.plan import conversions
from ms_dispatch.storage.layout import layouts

if TYPE_CHECKING:
    from ms_dispatch.dispatch.pins import PinEntry
    from ms_dispatch.fusion.rewriting import Rewrites

_CONVERSIONS = (conversions.io_copy, conversions.calib, conversions.layout)
_RUNTIME_KERNELS = "ms_dispatch.runtime.kernel"


@final
class Candidates(NamedTuple):
    """An op, with the kernels and pins that it had."""

    op: OpEntry
    kernels: Sequence[KernelEntry]
    pins: Sequence[PinEntry] = ()


class Snapshot:
    """The registries and the `use` scope as they stand now, and a session's own overrides.

    With `builtin_only`, the scope is the default, our ops have neither users' kernels nor pins,
    and only our builders fuse. Such a snapshot looks ops up as it needs them, and so costs little.
    """

    def __init__(
        self, overrides: Mapping[str, Callable[..., Any]] | None = None, builtin_only: bool = False
    ) -> None:
        self.overrides = _checked(overrides)
        #: Where the overrides were given.
        self.source = caller_source()
        #: Set once their names have been checked. Later graphs may be mere parts of the model.
        self.has_met_model = False
        #: Called during a run with each node, and the name and content of each named result.
        self.observer: Callable[[Node, str, Any], None] | None = None
        self._is_builtin_only = builtin_only
        load_plugins()
        self.places = STANDARD_PLACES if builtin_only else dispatch.current_places()
        self.targets = snapshot_of(targets)
        self.formats, self.layouts = snapshot_of(storage.formats), snapshot_of(layouts)
        if _RUNTIME_KERNELS in sys.modules:
            self.runtime_kernels = snapshot_of(runtime.kernels)
        self._builtin: dict[str, Candidates | None] = {}
        self._used: set[str] = set()
        self._custom: dict[str, Candidates] = {}
        if builtin_only:
            return
        self.builders, self.rewrites = snapshot_of(_builders()), _rewrites()
        for op in dispatch.all_ops():
            kept = self._builtin if op.builtin else self._custom
            kept.setdefault(op.key, Candidates(op, op.kernels, op.pins))

    @classmethod
    def as_shipped(cls) -> Snapshot:
        """As it would have been before anything was registered, removed, pinned or put in scope."""
        with as_shipped(), dispatch.use(*STANDARD_PLACES):
            snapshot = cls()
            snapshot._custom.clear()
            for op in snapshot.builtin_ops:
                kernels = [each.value._entry for each in snapshot_of(op.registry).handles()]
                snapshot._builtin[op.key] = Candidates(op, kernels)
        return snapshot

    @cached_property
    def runtime_kernels(self) -> Registry:
        """Most plans need none, so they are loaded only now unless they may have been changed."""
        with as_shipped():
            return snapshot_of(runtime.kernels)

    @cached_property
    def builders(self) -> Registry:
        return snapshot_of(_builders(), only=is_ours)

    @cached_property
    def rewrites(self) -> Rewrites:
        return _rewrites()

    @property
    def builtin_ops(self) -> list[OpEntry]:
        """Those of our ops whose kernels it holds."""
        return [found.op for found in self._builtin.values() if found]

    def builtin(self, key: str) -> Candidates | None:
        """Our op of that name. One that was loaded since has its built-in kernels only."""
        if key not in self._builtin:
            op = dispatch.find_op(key, builtin=True)
            ours = [kernel for kernel in op.kernels if kernel.builtin] if op else []
            self._builtin[key] = Candidates(op, ours) if op else None
        return self._builtin[key]

    def find(self, key: str) -> Candidates | None:
        """The op that a model's nodes of that name run: a user's, and else ours."""
        self._used.add(key)
        if self._is_builtin_only and (op := dispatch.find_op(key)) and not op.builtin:
            self._custom.setdefault(key, Candidates(op, op.kernels, op.pins))
        return self._custom.get(key) or self.builtin(key)

    @cached_property
    def has_users_formats(self) -> bool:
        return not all(map(is_ours, self.formats.handles()))

    @property
    def has_users_layout_kernel(self) -> bool:
        found = self._builtin.get(str(conversions.layout))
        return found is not None and not all(kernel.builtin for kernel in found.kernels)

    def __reduce__(self) -> tuple[Any, ...]:
        """The scope and the users' kernels of the ops in use travel, as they decide the answers.

        All that only decides the speed is the receiver's own.
        """
        keys = self._used | set(map(str, _CONVERSIONS))
        kernels = {
            found.op: sorted(
                (kernel for kernel in found.kernels if not kernel.builtin),
                key=lambda kernel: kernel.precedence,
                reverse=True,
            )
            for key in sorted(keys)
            if (found := self._custom.get(key) or self.builtin(key))
        }
        named = {place.target for place in self.places}
        own_arrays = {name: found for name in named for found in self.targets.lookup(name)[:1]}
        return _revive, (self.overrides, self.places, kernels, own_arrays)


def _builders() -> Registry:
    """Most eager calls fuse nothing, so the package loads late."""
    from ms_dispatch import fusion

    return fusion.builders


def _rewrites() -> Rewrites:
    from ms_dispatch.fusion.rewriting import Rewrites

    return Rewrites()


def _revive(
    overrides: dict[str, Callable[..., Any]],
    places: tuple[Place, ...],
    kernels: Mapping[OpEntry, Sequence[KernelEntry]],
    own_arrays: Mapping[str, Any],
) -> Snapshot:
    with dispatch.use(*places):
        snapshot = Snapshot(overrides)
    snapshot.targets = WatchedRegistry("targets", ("name",))
    for name, target in own_arrays.items():
        snapshot.targets.add(name, target)
    snapshot._builtin.clear()
    snapshot._custom.clear()
    for op, users in kernels.items():
        ours = [kernel for kernel in op.kernels if kernel.builtin]
        kept = snapshot._builtin if op.builtin else snapshot._custom
        kept[op.key] = Candidates(op, [*users, *ours])
    return snapshot


def _checked(overrides: Any) -> dict[str, Callable[..., Any]]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping):
        raise RegistrationError(
            f"kernels= maps op types or node names to functions; it is not {overrides!r}"
        )
    for name, function in overrides.items():
        if not isinstance(name, str | Op):
            raise RegistrationError(f"a key of kernels= is an op type or node name, not {name!r}")
        if not callable(function):
            raise RegistrationError(f"kernels[{name!r}] must be callable, not {function!r}")
    return {str(name): function for name, function in overrides.items()}
