"""onnxruntime's descriptions of devices and allocators. All memory here is the host's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from ms_dispatch.ort.environment import require_cpu, warn
from ms_dispatch.ort.errors import RuntimeException, WrongType, require_integer

_HOST = "Cpu"
_CPU_DEVICE_TYPE = 0


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True, slots=True)
class OrtDevice:
    """A device on which memory may lie."""

    _device_id: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name, device_id)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._device_id

    def device_type(self) -> int:
        return _CPU_DEVICE_TYPE


class OrtMemoryInfo:
    """A kind of memory. Its name must be "Cpu"."""

    __slots__ = ("allocator_type", "device_id", "mem_type", "name")

    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        if not isinstance(allocator_type, OrtAllocatorType) or not isinstance(mem_type, OrtMemType):
            raise WrongType("OrtMemoryInfo takes a name, an OrtAllocatorType, an id, an OrtMemType")
        if name != _HOST:
            raise RuntimeException(f"the only memory is {_HOST!r}, not {name!r}")
        self.name, self.allocator_type, self.mem_type = name, allocator_type, mem_type
        self.device_id = require_integer("device_id", device_id)


def host_memory() -> OrtMemoryInfo:
    return OrtMemoryInfo(_HOST, OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """The settings of an arena: a dict of them, or the first four in order."""

    max_mem = 0
    arena_extend_strategy = -1
    initial_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = -1
    max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        given: Mapping[str, object]
        if len(settings) == 1 and isinstance(settings[0], Mapping):
            given = settings[0]
        elif len(settings) == 4:
            given = dict(zip(names, settings, strict=False))
        else:
            raise WrongType(f"OrtArenaCfg takes a dict, or the integers {names[:4]}")
        for name, value in given.items():
            if name not in names:
                raise RuntimeException(f"an arena has no setting {name!r}; it has {names}")
            setattr(self, name, require_integer(name, value))


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Sessions size their arenas from their plans, so the only setting that matters is a cap."""
    if not isinstance(memory_info, OrtMemoryInfo) or not isinstance(arena, OrtArenaCfg | None):
        raise WrongType("create_and_register_allocator takes an OrtMemoryInfo and an OrtArenaCfg")
    if arena is not None and arena.max_mem > 0:
        warn(f"max_mem={arena.max_mem} is not enforced: limit the process's memory instead")
