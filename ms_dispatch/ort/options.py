"""onnxruntime's options. docs/onnxruntime.md says which of them have an effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from enum import IntEnum
from typing import Any

import numpy as np

from ms_dispatch import runtime
from ms_dispatch.ort import errors
from ms_dispatch.ort.values import OrtValue
from ms_dispatch.records import record

_INTEGER_OPTIONS = (
    "intra_op_num_threads",
    "inter_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
)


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


@record(eq=False, frozen=False)
class SessionOptions:
    """Settings that a session reads once, when it is created."""

    #: 0 or less means as many as the CPU affinity mask and the cgroup quota allow.
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _dimensions: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, repr=False)

    def _check(self) -> None:
        for name in _INTEGER_OPTIONS:
            if not isinstance(getattr(self, name), int | np.integer):
                raise errors.WrongType(f"{name} is an integer, not {getattr(self, name)!r}")

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "SessionOptions")

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the inputs' dims of that name."""
        self._dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: the dim stays free, and so takes this size too."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's initializer of that name."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def has_providers(self) -> bool:
        return False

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
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "RunOptions")


def _entry(entries: dict[str, str], key: str, owner: str) -> str:
    if key not in entries:
        raise errors.RuntimeException(f"{owner} has no config entry {key!r}")
    return entries[key]
