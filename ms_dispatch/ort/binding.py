"""IOBinding: inputs and outputs that stay attached to a session between runs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from copy import deepcopy
from math import prod
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ms_dispatch.errors import Error
from ms_dispatch.graph.metadata import may_be_cache
from ms_dispatch.importer.bits import stored_size
from ms_dispatch.ort.environment import require_cpu
from ms_dispatch.ort.errors import (
    BoundRunError,
    InvalidArgument,
    RuntimeException,
    WrongType,
    WrongValue,
    require_integer,
    translating,
)
from ms_dispatch.ort.feeds import unknown_name, unwrap
from ms_dispatch.ort.values import (
    OrtValue,
    as_dtype,
    as_shape,
    require_ortvalue,
    tensor_in,
    wrap,
)

if TYPE_CHECKING:
    from ms_dispatch.ort.loaded import LoadedModel
    from ms_dispatch.ort.options import RunOptions
    from ms_dispatch.ort.runners import Call


class _Session(Protocol):
    _sess: LoadedModel


class IOBinding:
    """Bound inputs are read where they lie. Results are copied into bound output memory.

    Where GroupQueryAttention's past and present share memory, only the new positions are written.
    """

    def __init__(self, session: _Session) -> None:
        self._session = session._sess
        feedable = (*self._session.inputs_meta, *self._session.overridable_initializers)
        self._input_types = {argument.name: argument.type for argument in feedable}
        self._inputs: dict[str, Any] = {}
        #: None where a run allocates the output.
        self._targets: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}
        #: The results that were handed out. Later runs write into these, and replace the others.
        self._held: set[str] = set()
        self._caches = {x.name for x in self._session.inputs_meta if may_be_cache(x.shape)}
        #: What runs the model with the outputs that share a cache's memory, once that is known.
        self._call: Call | None = None
        self._shared: dict[str, str] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        is_array = hasattr(arr_on_cpu, "__array__") or hasattr(arr_on_cpu, "__dlpack__")
        if self._input_type(name).startswith("tensor(") and not is_array:
            kind = type(arr_on_cpu).__name__
            raise RuntimeException(f"input {name!r} is bound to an array, not to a {kind}")
        self._inputs[name] = arr_on_cpu
        if name in self._caches:
            self._call = None

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        content = require_ortvalue(ortvalue)._content
        # Only an array may take a run's fast path, and what is packed is unpacked for each run.
        self.bind_cpu_input(name, content if isinstance(content, np.ndarray) else ortvalue)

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
        require_cpu(device_type, device_id)
        self.bind_ortvalue_input(name, _value_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise WrongValue(f"binding {name!r} to memory needs its element_type and shape")
        else:
            self._bind_output(name, _value_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue if require_ortvalue(ortvalue).has_value() else None)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound. Each follows later runs until it is bound anew."""
        self._held.update(self._results)
        return self._outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(unwrap(value)) for value in self._outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._call = None

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._call = None
        self._results.clear()
        self._held.clear()

    def synchronize_inputs(self) -> None:
        """Host memory needs no synchronizing."""

    def synchronize_outputs(self) -> None:
        """Host memory needs no synchronizing."""

    def _input_type(self, name: str) -> str:
        _require_name(name)
        if name not in self._input_types:
            raise RuntimeException(unknown_name("input", name, self._input_types))
        return self._input_types[name]

    def _bind_output(self, name: str, target: OrtValue | None) -> None:
        _require_name(name)
        if name not in self._targets or self._targets[name] is not target:
            self._call = None
        self._targets[name] = target
        self._results.pop(name, None)
        self._held.discard(name)

    def _outputs(self) -> list[OrtValue]:
        return [
            target or self._results.get(name) or OrtValue(None)
            for name, target in self._targets.items()
        ]

    def _run(self, session: LoadedModel, run_options: RunOptions | None) -> None:
        if session is not self._session:
            raise InvalidArgument("an IOBinding must be used with the session that made it")
        if not self._targets:
            raise RuntimeException("no output is bound")
        try:
            self._call = self._call or self._new_call()
            with translating():
                outputs = self._call(self._inputs, run_options)
        except Error as error:
            if isinstance(error, RuntimeError | TypeError):
                raise
            raise BoundRunError(str(error)) from error
        results = dict(zip(self._targets, outputs, strict=True))
        targets = [
            (name, target)
            for name, target in self._targets.items()
            if results[name] is not None or name not in self._shared
        ]
        for name, target in targets:
            if target is not None and not _fits(results[name], target):
                raise RuntimeException(
                    f"output {name!r} is {_describe(OrtValue(results[name]))}, "
                    f"but is bound to {_describe(target)}"
                )
        for name, target in targets:
            if target is not None:
                target._store(results[name])
            else:
                self._keep(name, results[name])

    def _new_call(self) -> Call:
        names = tuple(self._targets)
        pasts = {_memory(self._inputs.get(name)): name for name in self._caches}
        pasts.pop(None, None)
        self._shared = {
            name: pasts[memory]
            for name, target in (self._targets.items() if pasts else ())
            if target is not None and (memory := _memory(target._content)) in pasts
        }
        sharing = self._shared and self._session.runners.call_sharing(names, self._shared)
        return sharing or functools.partial(self._session.run, names)

    def _keep(self, name: str, result: Any) -> None:
        if name not in self._held:
            self._results[name] = wrap(result)
        elif _fits(result, self._results[name]):
            self._results[name]._store(result)
        else:
            self._results[name]._content = wrap(result)._content


def _require_name(name: object) -> None:
    if not isinstance(name, str):
        raise WrongType(f"a name is a str, not {name!r}")


def _memory(value: object) -> tuple[object, ...] | None:
    """Equal for arrays that are the same memory. None unless a run can write it where it lies."""
    if not (isinstance(value, np.ndarray) and value.flags.carray and value.dtype.isnative):
        return None
    return (value.ctypes.data, value.shape, value.dtype) if value.size else None


def _fits(result: Any, target: OrtValue) -> bool:
    if not isinstance(result, np.ndarray) or not target.is_tensor():
        return False
    tensor = target._tensor()
    return bool(tensor.dtype == result.dtype and tensor.shape == result.shape)


def _describe(value: OrtValue) -> str:
    return f"{value._tensor().dtype}{value.shape()}" if value.is_tensor() else "no tensor"


def _value_at(address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    address, sizes = require_integer("buffer_ptr", address), as_shape(shape)
    dtype = as_dtype(element_type)
    size = stored_size(dtype, prod(sizes))
    if dtype.hasobject or not 0 <= address < 2**63 or (size and not address):
        raise RuntimeException(f"cannot bind {dtype}{list(sizes)} at the address {address}")
    memory = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
    return OrtValue(tensor_in(memory, dtype, sizes))
