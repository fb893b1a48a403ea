"""The built-in kernels, by name and ISA level."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from ms_dispatch.errors import DispatchError, Error
from ms_dispatch.native import _native

if TYPE_CHECKING:
    from pathlib import Path

    from ms_dispatch.program import KernelRef

#: The builds that add one CPU feature to a level. They have the sources that ask for that feature.
_EXTENDED = {
    "avx512vnni": ("avx512", "vnni"),
    "avx512amx": ("avx512", "amx"),
    "neondot": ("neon", "dotprod"),
}

#: A kernel's source file, and its address in every build, by the CPU features that the build needs.
_Entry = tuple[str, dict[tuple[str, ...], int]]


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
    return tuple(name for name in _allowed_builds() if name not in _EXTENDED)


def has_extension(level: str, extension: str) -> bool:
    """Whether `extension` is a feature that extends `level`, and can be used here."""
    return (level, extension) in map(_features_of, _allowed_builds())


@functools.cache
def has_separate_adders() -> bool:
    """Whether additions of floats leave this CPU's multipliers free. It bears only on speed."""
    return _native.has_separate_adders()


@functools.cache
def is_permitted(feature: str) -> bool:
    """Whether the system lets this process use a feature that the CPU has.

    Asking for AMX enlarges the process's signal frames, so only a plan that wants it should.
    """
    return feature != "amx" or _native.request_amx()


@functools.cache
def _catalogue() -> dict[str, _Entry]:
    catalogue: dict[str, _Entry] = {}
    for name, source, build, address in _native.builtin_kernels():
        first_source, addresses = catalogue.setdefault(name, (source, {}))
        if first_source != source:
            raise Error(f"{first_source}.c and {source}.c both list a kernel {name!r}")
        addresses[_features_of(build)] = address
    return catalogue


def _entry(name: str) -> _Entry:
    entry = _catalogue().get(name)
    if entry is None:
        raise DispatchError(f"no built-in native kernel is called {name!r}")
    return entry


def kernel_names() -> tuple[str, ...]:
    return tuple(_catalogue())


@functools.cache
def cpu_features() -> frozenset[str]:
    """The ISA levels and their extensions that this CPU has and MS_DISPATCH_ISA allows."""
    return frozenset(feature for build in _allowed_builds() for feature in _features_of(build))


def _features_of(build: str) -> tuple[str, ...]:
    return _EXTENDED.get(build, (build,))


@functools.cache
def builtin_kernel(name: str, level: str, extension: str = "") -> KernelRef:
    """A built-in kernel at an ISA level, in the build for that extension of it if one is given."""
    _entry(name)
    if level not in levels():
        raise DispatchError(f"the ISA level {level!r} is not among {', '.join(levels())}")
    return _named(name, (level, extension) if extension else (level,))


@functools.cache
def _named(name: str, features: tuple[str, ...]) -> KernelRef:
    from ms_dispatch.program import KernelRef, Provider

    return KernelRef(Provider.BUILT_IN, name, features)


def builtin_address(kernel: KernelRef) -> int:
    """The address of a built-in kernel's MsdKernel."""
    return address_in_build(kernel.name, kernel.cpu_features)


def address_in_build(name: str, features: tuple[str, ...]) -> int:
    """The same, given its name and the CPU features that its build needs."""
    _, addresses = _entry(name)
    if features not in addresses:
        needed = " with ".join(features)
        raise DispatchError(f"the native kernel {name!r} is not built for {needed}")
    if not is_permitted(features[-1]):
        raise DispatchError(f"the system does not let {name!r} use {features[-1]} in this process")
    return addresses[features]


def kernel_address(name: str, level: str) -> int:
    """The address of `builtin_kernel(name, level)`, for a call outside any Program."""
    return builtin_address(builtin_kernel(name, level))


def kernel_source(name: str) -> str:
    """The file in csrc/kernels that defines a built-in kernel, as "family/stem"."""
    return _entry(name)[0]


def csrc_folder() -> Path:
    """The C sources: inside the package in a wheel, and beside it in a checkout."""
    from pathlib import Path  # which no run needs, and start-up should not pay for

    package = Path(__file__).resolve().parent.parent
    shipped = package / "csrc"
    return shipped if shipped.is_dir() else package.parent / "csrc"
