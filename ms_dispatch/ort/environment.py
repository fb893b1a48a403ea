"""onnxruntime's providers and process-wide switches. There is one provider, and no telemetry."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ms_dispatch.ort.errors import InvalidArgument, RuntimeException, require_integer

#: The release of onnxruntime whose API this package follows.
API_VERSION = "1.32.0"
CPU_PROVIDER = "CPUExecutionProvider"
_INFO, _WARNING, _MAX_SEVERE = 1, 2, 4

Providers: TypeAlias = "Sequence[str | tuple[str, Mapping[Any, Any]]] | None"
#: Takes the severity, the category, the logid, the place in the code and the message.
LogCallback: TypeAlias = Callable[[int, str, str, str, str], None]


class _Settings:
    log_callback: LogCallback | None = None
    log_severity = _WARNING
    thread_pool_sizes: tuple[int, int] | None = None


_settings = _Settings()


def warn(message: str) -> None:
    """Logs, and warns at the line that called into this package."""
    _log(_WARNING, "", message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def log_info(logid: str, message: str) -> None:
    _log(_INFO, logid, message)


def _log(severity: int, logid: str, message: str) -> None:
    if _settings.log_callback and severity >= _settings.log_severity:
        _settings.log_callback(severity, "onnxruntime", logid, "ms_dispatch", message)


def check_providers(providers: Providers, options: Sequence[Mapping[Any, Any]] | None) -> None:
    """Warns of each provider that is asked for and not available."""
    if not isinstance(providers, Iterable | None):
        raise InvalidArgument(f"'providers' is a list, not {providers!r}")
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if options and providers is not None and len(options) != len(entries):
        raise InvalidArgument("'providers' and 'provider_options' must have the same length")
    for entry in entries:
        is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Mapping)
        name = entry[0] if is_pair else entry
        if not isinstance(name, str):
            raise InvalidArgument(f"a provider is a name or a (name, options) pair, not {entry!r}")
        if name != CPU_PROVIDER:
            warn(
                f"Specified provider {name!r} is not in available provider names. "
                f"Falling back to {CPU_PROVIDER!r}."
            )


def require_cpu(device_type: str, device_id: int = 0) -> None:
    require_integer("device_id", device_id)
    if not isinstance(device_type, str) or device_type.lower() != "cpu":
        raise RuntimeException(f"memory can be on the 'cpu' alone, not on {device_type!r}")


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


def print_debug_info() -> None:
    """Prints what a report of a fault needs."""
    import platform

    import numpy as np

    print(get_build_info())
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}")
    print(f"Available providers: {get_available_providers()}")


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Sets the threads of later sessions whose `use_per_session_threads` is off."""
    _settings.thread_pool_sizes = (
        require_integer("intra_op_num_threads", intra_op_num_threads),
        require_integer("inter_op_num_threads", inter_op_num_threads),
    )


def set_seed(seed: int) -> None:
    """Makes repeatable the random ops that have no `seed` of their own."""
    from ms_dispatch.graph import seeds

    seeds.set_seed(seed)


def global_thread_pool_sizes() -> tuple[int, int] | None:
    return _settings.thread_pool_sizes


def set_default_logger_callback(callback: LogCallback | None, severity: int = _WARNING) -> None:
    """Has this package's warnings, and from severity 1 down each load, told to `callback`."""
    if callback is not None and not callable(callback):
        raise RuntimeException(f"callback is a function or None, not {callback!r}")
    _check_severity(severity)
    _settings.log_callback = callback
    if callback is not None:
        _settings.log_severity = severity


def set_default_logger_severity(severity: int) -> None:
    """Sets the least severity that the logger's callback is told of."""
    _check_severity(severity)
    _settings.log_severity = severity


def _check_severity(severity: int) -> None:
    if not 0 <= require_integer("severity", severity) <= _MAX_SEVERE:
        raise RuntimeException(f"a severity is from 0 to {_MAX_SEVERE}, not {severity}")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: there are no verbose messages."""


def enable_telemetry_events() -> None:
    """Has no effect: nothing is ever sent anywhere."""


def disable_telemetry_events() -> None:
    """Has no effect: nothing is ever sent anywhere."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect: no such library is needed."""
