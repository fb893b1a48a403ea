"""onnxruntime's options. docs/onnxruntime.md says which of them have an effect."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import runtime
from ms_dispatch.ort import entries, environment, errors
from ms_dispatch.runtime.threads import default_threads

if TYPE_CHECKING:
    from ms_dispatch.graph import Array
    from ms_dispatch.ort.values import OrtValue

DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_INTEGER_OPTIONS = (
    "intra_op_num_threads",
    "inter_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
)
_PATH_OPTIONS = ("optimized_model_filepath", "profile_file_prefix")


class GraphOptimizationLevel(IntEnum):
    """ORT_DISABLE_ALL switches fusion off; the other levels are alike."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ORT_PARALLEL runs independent branches on parallel streams."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _FileInMemory:
    """Keeps no view of its buffer, which would stop the owner from closing or resizing that."""

    def __init__(self, buffer: Any, length: int) -> None:
        self._buffer, self._length = buffer, length

    def content(self) -> Array:
        return np.frombuffer(self._buffer, np.uint8)[: self._length]

    def __reduce__(self) -> tuple[Any, ...]:
        return _FileInMemory, (self.content().tobytes(), self._length)


class SessionOptions:
    """Settings that a session reads once, when it is created."""

    # No dataclass, as defining one would be a tenth of a warm start.
    __slots__ = (
        "_data_files",
        "_entries",
        "_has_providers",
        "_initializers",
        "_is_cancelled",
        "_required_initializers",
        "_sizes_by_denotation",
        "_sizes_by_name",
        "enable_cpu_mem_arena",
        "enable_mem_pattern",
        "enable_mem_reuse",
        "enable_profiling",
        "execution_mode",
        "execution_order",
        "graph_optimization_level",
        "inter_op_num_threads",
        "intra_op_num_threads",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "optimized_model_filepath",
        "profile_file_prefix",
        "use_deterministic_compute",
        "use_per_session_threads",
    )

    def __init__(self, **settings: object) -> None:
        #: 0 or less means as many as the CPU affinity mask and the cgroup quota allow.
        self.intra_op_num_threads = 0
        self.inter_op_num_threads = 0
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.enable_profiling = False
        self.profile_file_prefix = "onnxruntime_profile_"
        self.execution_order = ExecutionOrder.DEFAULT
        self.enable_cpu_mem_arena = True
        self.enable_mem_pattern = True
        self.enable_mem_reuse = True
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.optimized_model_filepath = ""
        self.use_deterministic_compute = False
        self.use_per_session_threads = True
        self._entries: dict[str, str] = {}
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}
        self._initializers: dict[str, OrtValue] = {}
        #: Those of the initializers that a model must have.
        self._required_initializers: frozenset[str] = frozenset()
        self._data_files: dict[str, _FileInMemory] = {}
        self._has_providers = False
        self._is_cancelled = False
        for name, value in settings.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__slots__ if name[0] != "_")
        return f"SessionOptions({', '.join(shown)})"

    def _copy(self) -> SessionOptions:
        """Options that change apart from these, and share their weights."""
        values = ((name, getattr(self, name)) for name in SessionOptions.__slots__)
        return SessionOptions(**{name: x.copy() if type(x) is dict else x for name, x in values})

    def _for_session(self) -> SessionOptions:
        """A checked copy, with the numbers of threads and the config entries that apply."""
        for name in _INTEGER_OPTIONS:
            errors.require_integer(name, getattr(self, name))
        for name in _PATH_OPTIONS:
            if not isinstance(getattr(self, name), str | os.PathLike):
                raise errors.WrongType(f"{name} is a path, not {getattr(self, name)!r}")
        options = self._copy()
        options._entries = entries.with_defaults(self._entries)
        if not self.use_per_session_threads and (sizes := environment.global_thread_pool_sizes()):
            options.intra_op_num_threads, options.inter_op_num_threads = sizes
        return options

    def _streams(self) -> int:
        """How many threads share the independent tasks of a run."""
        if self.execution_mode != ExecutionMode.ORT_PARALLEL:
            return 1
        return max(self.inter_op_num_threads, 0) or max(2, default_threads())

    def add_session_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._entries, key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "SessionOptions")

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the inputs' dims of that name."""
        self._sizes_by_name[name] = _size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the inputs' dims of that denotation, in whichever case it is written."""
        size = _size(denotation, size)
        self._sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's initializer of that name. A session warns if there is none."""
        from ms_dispatch.ort.values import require_ortvalue

        self._initializers[name] = require_ortvalue(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Replaces the model's initializers of these names, which it must have."""
        if len(names) != len(values):
            raise errors.WrongValue(f"got {len(names)} names and {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._required_initializers |= set(names)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of the model's external data files, and then no file is read."""
        if not len(names) == len(buffers) == len(lengths):
            raise errors.WrongValue("names, buffers and lengths must be equally long")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            file = _FileInMemory(buffer, _size(name, length))
            try:
                found = file.content().size
            except (TypeError, ValueError, BufferError) as error:
                raise errors.WrongType(f"the content of {name!r} is no buffer: {error}") from None
            if found < length:
                raise errors.WrongValue(f"{name!r} has {found:,} bytes, not {length:,}")
            self._data_files[name] = file

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        """Any provider but the CPU's is not available: that warns, and sessions fall back."""
        if not isinstance(provider_name, str) or not provider_name.endswith("ExecutionProvider"):
            raise errors.RuntimeException(f"{provider_name!r} is not the name of a provider")
        environment.check_providers([(provider_name, provider_options)], None)
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """While it is set, a load with these options stops at the end of its present stage."""
        self._is_cancelled = cancel

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(
            f"{path!r} is written for onnxruntime's C API; "
            "define its ops with msd.op, or load a kernel library with msd.load_plugin"
        )


class RunOptions(runtime.RunControl):
    """Setting `terminate` stops the runs that were given this object."""

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}

    def add_run_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._entries, key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "RunOptions")


def _size(name: str, size: int) -> int:
    if not isinstance(name, str):
        raise errors.WrongType(f"a name is a str, not {name!r}")
    size = errors.require_integer(f"the size of {name!r}", size)
    if size < 0:
        raise errors.WrongValue(f"the size of {name!r} is negative: {size}")
    return size


def _add_entry(entries: dict[str, str], key: str, value: str) -> None:
    if not isinstance(key, str) or not isinstance(value, str):
        raise errors.WrongType(f"a config entry is two strings, not {key!r} and {value!r}")
    if not key:
        raise errors.RuntimeException("a config entry needs a key")
    entries[key] = value


def _entry(entries: dict[str, str], key: str, owner: str) -> str:
    if key not in entries:
        raise errors.RuntimeException(f"{owner} has no config entry {key!r}")
    return entries[key]
