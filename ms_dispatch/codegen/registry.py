"""The registries of coders and of their targets."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch.codegen.coder import OperatorCoder, TaskCoder
from ms_dispatch.codegen.target import CAPTURE, PORTABLE, Target
from ms_dispatch.dispatch import Op, Registry
from ms_dispatch.dispatch.catalog import canonical_key, warn_if_misspelt
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.dispatch.registry import Handle
from ms_dispatch.errors import Error, RegistrationError

coders = Registry("coders", ("target", "precision", "op"))
_targets = Registry("export targets", ("name",))

Coder = TypeVar("Coder", bound=type[OperatorCoder])


def register(target: str, precision: DTypeLike, op: str | Op) -> Callable[[Coder], Coder]:
    """Registers an OperatorCoder subclass. The precision is that of the node's first input."""
    _require_name(target)
    try:
        is_any = isinstance(precision, str) and precision == ANY
        key = (target, ANY if is_any else np.dtype(precision).name, canonical_key(str(op)))
    except TypeError:
        raise RegistrationError(f'a precision is a dtype or "any", not {precision!r}') from None

    def add(coder: Coder) -> Coder:
        if not (isinstance(coder, type) and issubclass(coder, OperatorCoder)):
            raise RegistrationError(f"a coder is a subclass of OperatorCoder, not {coder!r}")
        if coder.layout not in ("contiguous", "nchw", "nhwc", ANY):
            layouts = '"contiguous", "nhwc" or "any"'
            raise RegistrationError(f"a layout is {layouts}, not {coder.layout!r}")
        if not _is_ours(coder) and all(key[2] != each[2] for each in coders):
            warn_if_misspelt(key[2])
        coders.add(key, coder)
        return coder

    return add


def register_target(
    name: str,
    extends: str | None = PORTABLE,
    *,
    alignment: int | None = None,
    index_bits: int | None = None,
    sources: str | os.PathLike[str] | None = None,
) -> Handle:
    """Registers a target that starts with all the coders, builders and settings of `extends`.

    `alignment` is that of constant arrays in bytes, and `index_bits` bounds the arena. `sources`
    is a folder of headers for `include_source`, which is searched before those of `extends`.
    """
    _require_name(name)
    if alignment not in (None, 1, 2, 4, 8, 16, 32, 64):
        raise RegistrationError(f"alignment is a power of two up to 64, not {alignment!r}")
    if index_bits not in (None, 16, 32, 64):
        raise RegistrationError(f"index_bits is 16, 32 or 64, not {index_bits!r}")
    is_folder = isinstance(sources, str | os.PathLike) and os.path.isdir(sources)
    if sources is not None and not is_folder:
        raise RegistrationError(f"sources is a folder, and {sources!r} is none")
    fallback = None if extends is None else find_target(extends, RegistrationError)
    base = fallback or Target(name, None)
    folders = (Path(sources).resolve(), *base.sources) if sources else base.sources
    settings = int(alignment or base.alignment), index_bits or base.index_bits, folders
    return _targets.add(name, Target(name, fallback, *settings))


def _is_ours(coder: type[OperatorCoder]) -> bool:
    return coder.__module__.startswith("ms_dispatch.")


def _require_name(target: object) -> None:
    if not isinstance(target, str) or not target:
        raise RegistrationError(f"a target is a name, not {target!r}")
    if target == CAPTURE:
        raise RegistrationError(f"{CAPTURE!r} is no export target; give the op a kernel instead")


def find_target(name: str, error: type[Error]) -> Target:
    """One that only a coder names extends the portable target."""
    names = sorted({str(key[0]) for key in (*_targets, *coders)} - {CAPTURE})
    if name not in names:
        raise error(f"there is no target {name!r}; the targets are {', '.join(names)}")
    found: Target = _targets.need(name if name in _targets else PORTABLE)
    return found if found.name == name else Target(name, found, sources=found.sources)


def candidates(target: Target, precision: str, *ops: str) -> Iterator[type[OperatorCoder]]:
    """The coders for any of `ops`, best first: by target, then users' before ours, then by key.

    Of ours, those that keep weights packed come first.
    """
    keys = [(each, op) for op in (*ops, ANY) for each in dict.fromkeys((precision, ANY))]
    ranked = []
    for distance, name in enumerate(target.lineage):
        for coder in (coder for key in keys for coder in coders.lookup(name, *key)):
            is_ours = _is_ours(coder)
            refines = is_ours and issubclass(coder, TaskCoder) and coder.refines
            keeps_weights = is_ours and issubclass(coder, TaskCoder) and coder.keeps_weights
            ranked.append(((distance + refines, is_ours, not keeps_weights), coder))
    return (coder for _, coder in sorted(ranked, key=lambda pair: pair[0]))
