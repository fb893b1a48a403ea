"""Nested tuples, lists and dicts, taken apart into their arrays and put together again."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.opdef.rules import frozen
from ms_dispatch.tracing.trace import require_plain


@dataclass(frozen=True, slots=True)
class Leaf:
    """The place of an array. `convert` gives it the type that belongs there."""

    convert: Callable[[Any], Any] | None = None

    def build(self, arrays: Iterator[Any]) -> Any:
        return next(arrays) if self.convert is None else self.convert(next(arrays))


@dataclass(frozen=True, slots=True)
class Branch:
    """A container. A dict has `keys`."""

    kind: type
    children: tuple[Tree, ...]
    keys: tuple[Hashable, ...] | None = None

    def build(self, arrays: Iterator[Any]) -> Any:
        items = [child.build(arrays) for child in self.children]
        if self.keys is not None:
            return self.kind(zip(self.keys, items, strict=True))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)


class Fixed:
    """Any other object. Two are equal where one trace serves both."""

    __slots__ = ("_key", "content")

    def __init__(self, content: Any) -> None:
        self.content = content
        self._key = frozen(content) if isinstance(content, Hashable) else id(content)

    def build(self, arrays: Iterator[Any]) -> Any:
        return self.content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


Tree = Leaf | Branch | Fixed
#: Takes an array out of a tree: gives what stands for it and its Leaf, or None for other objects.
Extractor = Callable[[Any], tuple[Any, Leaf] | None]
ARRAY = Leaf()
#: Of an array of rank 0, indexing with () gives the scalar.
SCALAR = Leaf(operator.itemgetter(()))


def flatten(root: Any, extract: Extractor, leaves: list[Any]) -> Tree:
    """The structure of `root`. Its arrays are appended to `leaves`."""
    found = extract(root)
    if found is not None:
        leaves.append(found[0])
        return found[1]
    kind = type(root)
    if kind in (tuple, list) or (isinstance(root, tuple) and hasattr(kind, "_fields")):
        return Branch(kind, tuple([flatten(item, extract, leaves) for item in root]))
    if kind in (dict, collections.OrderedDict):
        children = tuple([flatten(item, extract, leaves) for item in root.values()])
        return Branch(kind, children, tuple(root))
    return Fixed(root)


def real_array(candidate: Any) -> tuple[Any, Leaf] | None:
    """The extractor for arguments, where NumPy's scalars count as arrays."""
    if isinstance(candidate, np.ndarray):
        require_plain(candidate)
        return np.asarray(candidate), ARRAY
    return (np.asarray(candidate), SCALAR) if isinstance(candidate, np.generic) else None
