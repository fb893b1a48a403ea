"""IOBinding: inputs and outputs that stay attached to a session between runs."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from copy import deepcopy
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.ort.errors import RuntimeException
from ms_dispatch.ort.feeds import unknown_name
from ms_dispatch.ort.values import Array, OrtValue, as_dtype, require_cpu, unwrap

if TYPE_CHECKING:
    from ms_dispatch.ort.options import RunOptions
    from ms_dispatch.ort.session import InferenceSession


class IOBinding:
    """Bound inputs are read where they lie. Results are copied into bound output memory."""

    def __init__(self, session: InferenceSession) -> None:
        feedable = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = [argument.name for argument in feedable]
        self._inputs: dict[str, Any] = {}
        #: None where a run allocates the output.
        self._targets: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise RuntimeException(unknown_name("input", name, self._input_names))
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrap(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the memory at `buffer_ptr` alive."""
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise RuntimeException(f"binding {name!r} to memory needs its element_type and shape")
        else:
            self._targets[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [
            target or self._results.get(name) or OrtValue(None)
            for name, target in self._targets.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(unwrap(value)) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Host memory needs no synchronizing."""

    def synchronize_outputs(self) -> None:
        """Host memory needs no synchronizing."""

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise RuntimeException("no output is bound")
        results = session.run(list(self._targets), self._inputs, run_options)
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if target is None:
                self._results[name] = OrtValue(result)
                continue
            memory, result = target.numpy(), OrtValue(result).numpy()
            if (memory.dtype, memory.shape) != (result.dtype, result.shape):
                raise RuntimeException(
                    f"output {name!r} is {result.dtype}{list(result.shape)}, "
                    f"but is bound to {memory.dtype}{list(memory.shape)}"
                )
            memory[...] = result


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = as_dtype(element_type)
    size = prod(shape) * dtype.itemsize
    if dtype.hasobject or min(shape, default=0) < 0 or (size and not address):
        raise RuntimeException(f"cannot bind {dtype}{list(shape)} at the address {address}")
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))
