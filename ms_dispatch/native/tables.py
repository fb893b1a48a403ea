"""The built-in kernels, by name and ISA level."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from ms_dispatch.errors import DispatchError, Error
from ms_dispatch.native import _native

if TYPE_CHECKING:
    from pathlib import Path

#: Builds that add dot-product instructions to a level, and exist for integer kernels only.
_REFINEMENTS = {"avx512": "avx512vnni", "neon": "neondot"}


@functools.cache
def _allowed_builds() -> tuple[str, ...]:
    supported = dict(_native.isa_levels())
    names = list(supported)
    asked = os.environ.get("MS_DISPATCH_ISA", "")
    cap = asked.strip().lower() or names[-1]
    if cap == "baseline":
        cap = names[0]
    if cap not in names:
        raise Error(f"MS_DISPATCH_ISA is {asked!r}; here it may be one of {', '.join(names)}")
    return tuple(name for name in names[: names.index(cap) + 1] if supported[name])


@functools.cache
def levels() -> tuple[str, ...]:
    """The ISA levels that this CPU has and MS_DISPATCH_ISA allows, lowest first."""
    return tuple(name for name in _allowed_builds() if name not in _REFINEMENTS.values())


def sums_byte_products(level: str) -> bool:
    """Whether the integer kernels of `level` have exact products of any two bytes."""
    return level == "neon" or _REFINEMENTS.get(level) in _allowed_builds()


@functools.cache
def _catalogue() -> dict[str, tuple[str, dict[str, int]]]:
    """Each kernel's source file, and its address in every build."""
    catalogue: dict[str, tuple[str, dict[str, int]]] = {}
    for name, source, build, address in _native.builtin_kernels():
        first_source, addresses = catalogue.setdefault(name, (source, {}))
        if first_source != source:
            raise Error(f"{first_source}.c and {source}.c both list a kernel {name!r}")
        addresses[build] = address
    return catalogue


def _entry(name: str) -> tuple[str, dict[str, int]]:
    entry = _catalogue().get(name)
    if entry is None:
        raise DispatchError(f"no built-in native kernel is called {name!r}")
    return entry


def kernel_names() -> tuple[str, ...]:
    return tuple(_catalogue())


def kernel_address(name: str, level: str) -> int:
    """The address of a built-in MsdKernel. Its dot-product build wins where that can run."""
    _, addresses = _entry(name)
    if level not in levels():
        raise DispatchError(f"the ISA level {level!r} is not among {', '.join(levels())}")
    refined = _REFINEMENTS.get(level, level)
    if refined in addresses and refined in _allowed_builds():
        return addresses[refined]
    if level not in addresses:
        raise DispatchError(f"the native kernel {name!r} is not built for {level}")
    return addresses[level]


def kernel_source(name: str) -> str:
    """The stem of the file in csrc/kernels that defines a built-in kernel."""
    return _entry(name)[0]


def csrc_folder() -> Path:
    """The C sources: inside the package in a wheel, and beside it in a checkout."""
    from pathlib import Path  # which no run needs, and start-up should not pay for

    package = Path(__file__).resolve().parent.parent
    shipped = package / "csrc"
    return shipped if shipped.is_dir() else package.parent / "csrc"
