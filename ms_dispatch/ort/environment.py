"""onnxruntime's providers and process-wide switches. There is one provider, and no telemetry."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ms_dispatch.ort.errors import InvalidArgument, RuntimeException

#: The release of onnxruntime whose API this package follows.
API_VERSION = "1.32.0"
CPU_PROVIDER = "CPUExecutionProvider"
_MOST_SEVERE = 4

Providers: TypeAlias = "Sequence[str | tuple[str, Mapping[Any, Any]]] | None"


def check_providers(providers: Providers, options: Sequence[Mapping[Any, Any]] | None) -> None:
    """Warns of each provider that is asked for and not available."""
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if options and len(options) != len(entries):
        raise InvalidArgument("'providers' and 'provider_options' must have the same length")
    for entry in entries:
        is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Mapping)
        name = entry[0] if is_pair else entry
        if not isinstance(name, str):
            raise InvalidArgument(f"a provider is a name or a (name, options) pair, not {entry!r}")
        if name != CPU_PROVIDER:
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names. "
                f"Falling back to {CPU_PROVIDER!r}.",
                stacklevel=3,
            )


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    from ms_dispatch import __version__

    return f"ms_dispatch {__version__}, with the API of onnxruntime {API_VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Checks the level, and has no other effect: nothing is logged."""
    if not 0 <= severity <= _MOST_SEVERE:
        raise RuntimeException(f"a severity is from 0 to {_MOST_SEVERE}, not {severity}")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: nothing is logged."""


def enable_telemetry_events() -> None:
    """Has no effect: nothing is ever sent anywhere."""


def disable_telemetry_events() -> None:
    """Has no effect: nothing is ever sent anywhere."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect: no such library is needed."""
