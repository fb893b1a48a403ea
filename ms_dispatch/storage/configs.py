"""The storage-format registry: per op and input index, which layout that input is kept in."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple, Self

import numpy as np

from ms_dispatch.dispatch import Op, Registry
from ms_dispatch.dispatch.catalog import canonical_key, warn_if_misspelt
from ms_dispatch.dispatch.registry import Removable, WatchedRegistry
from ms_dispatch.errors import RegistrationError
from ms_dispatch.graph import Node, Spec
from ms_dispatch.storage.layout import is_mask

Choose = Callable[[Node, Spec], str | tuple[str, ...] | None]

#: A FormatInfo under each (op, index), and each StorageConfig itself under (op, None).
formats = WatchedRegistry("storage formats", ("op", "index"))


class FormatInfo(NamedTuple):
    """How one input is kept.

    `choose` names a layout, or offers a tuple of them, or gives None to leave it to older ones.
    """

    choose: Choose
    expand_dims: str = ""


class Format(NamedTuple):
    """What a `choose` said of one input of a node."""

    layouts: tuple[str, ...]
    #: Whether it named one layout. Else they are offers, and a kernel need take none.
    is_required: bool
    expand_dims: str

    def among(self, readable: Collection[str]) -> str | None:
        """The first of the layouts that a kernel reads. No kernel reads one under a mask."""
        for layout in () if self.expand_dims else self.layouts:
            if ("contiguous" if layout == "nchw" else layout) in readable:
                return layout
        return None


def choose_format(registry: Registry, node: Node, index: int, spec: Spec) -> Format | None:
    """The answer of the newest `choose` that has one, in `formats` or a snapshot of it."""
    for info in registry.lookup(node.op, index):
        chosen = info.choose(node, spec)
        if chosen is None:
            continue
        names = chosen if isinstance(chosen, tuple) else (chosen,)
        if not all(isinstance(name, str) for name in names):
            raise RegistrationError(
                f"the storage format of input {index} of {node.op} gave {chosen!r}, "
                "not a layout's name, a tuple of those, or None"
            )
        return Format(names, isinstance(chosen, str), info.expand_dims) if names else None
    return None


class StorageConfig(Removable):
    """The formats that one `register` call adds to an op. As a context manager it removes them."""

    def __init__(self, op: str) -> None:
        self.op = op
        self._registrations = [formats.add((op, None), self)]

    def set_index_format(self, index: int, choose: Choose, expand_dims: str = "") -> Self:
        """Has `choose(node, spec)` pick the layout of that input, before any older choice."""
        if not self._registrations:
            raise RegistrationError(f"this storage config of {self.op} has been removed")
        if not isinstance(index, int | np.integer) or index < 0:
            raise RegistrationError(f"an input index of {self.op} is 0 or more, not {index!r}")
        if not callable(choose):
            raise RegistrationError(f"choose is a function of (node, spec), not {choose!r}")
        if not is_mask(expand_dims):
            raise RegistrationError(f"expand_dims is a string of 0s and 1s, not {expand_dims!r}")
        self._registrations.append(formats.add((self.op, index), FormatInfo(choose, expand_dims)))
        return self

    def info(self, index: int) -> FormatInfo | None:
        """The newest format of that input, whichever of the op's configs set it."""
        return next(iter(formats.lookup(self.op, index)), None)

    def remove(self) -> None:
        while self._registrations:
            self._registrations.pop().remove()

    def __repr__(self) -> str:
        return f"StorageConfig({self.op!r})"


def register(op: Op | str) -> StorageConfig:
    """A fresh config for an op or an op's name. It adds to the formats that the op has."""
    if not op or not isinstance(op, Op | str):
        raise RegistrationError(f"a storage config is for an op or an op's name, not {op!r}")
    key = canonical_key(str(op))
    warn_if_misspelt(key)
    return StorageConfig(key)


def config(op: Op | str) -> StorageConfig | None:
    """The op's newest config, or None."""
    return next(iter(formats.lookup(canonical_key(str(op)), None)), None)
