"""Kernels that are classes: one instance for each set of attributes, prepared for its shapes."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.dispatch.signatures import Parameters
from ms_dispatch.dispatch.traits import describe

_MOST_INSTANCES = 1024


class Prepared:
    """Calls an instance, and before that its `prepare` whenever the dtypes or shapes change.

    Calls take turns, so none meets state that was prepared for another thread's shapes.
    `constants` gives the values of the inputs that never change, by position.
    """

    def __init__(self, instance: Any, constants: Mapping[int, Any] | None = None) -> None:
        self._instance, self._constants = instance, constants or {}
        self._prepared_for: list[Any] | None = None
        self._lock = threading.RLock()

    def __call__(self, /, *arrays: Any, **keywords: Any) -> Any:
        kinds = [(getattr(x, "dtype", None), getattr(x, "shape", None)) for x in arrays]
        with self._lock:
            if kinds != self._prepared_for:
                self._prepared_for = None
                self._instance.prepare(*self._specs(arrays))
                self._prepared_for = kinds
            return self._instance(*arrays, **keywords)

    def _specs(self, arrays: Sequence[Any]) -> list[Any]:
        spec = importlib.import_module("ms_dispatch.graph").Spec
        specs = list(arrays)
        for position, array in enumerate(arrays):
            if position in self._constants:
                specs[position] = spec.of(self._constants[position])
            elif traits := describe(array):
                dtype = getattr(array, "dtype", None)
                dtype = dtype if isinstance(dtype, np.dtype) else traits.precision
                specs[position] = spec(dtype, array.shape)
        return specs


def instantiate(
    cls: type, attributes: Mapping[str, Any], constants: Mapping[int, Any] | None = None
) -> Callable[..., Any]:
    """A class kernel's instance, as a function of arrays."""
    instance: Callable[..., Any] = cls(**attributes)
    return Prepared(instance, constants) if hasattr(instance, "prepare") else instance


class Instances:
    """A class kernel as a function of arrays and attributes."""

    def __init__(self, cls: type, op_parameters: Parameters) -> None:
        self._cls, self._op_parameters = cls, op_parameters
        self._instances: dict[Hashable, Callable[..., Any]] = {}
        self._lock = threading.RLock()

    def __call__(self, /, *arrays: Any, **attributes: Any) -> Any:
        key = self._key(attributes) if attributes else ()
        instance = self._instances.get(key)
        if instance is None:
            instance = self._make(key, attributes)
        return instance(*arrays)

    def _key(self, attributes: Mapping[str, Any]) -> Hashable:
        """Spelling out a default makes no second instance."""
        defaults = self._op_parameters.defaults
        frozen = {name: _frozen(value) for name, value in sorted(attributes.items())}
        return tuple(
            (name, value)
            for name, value in frozen.items()
            if name not in defaults or value != _frozen(defaults[name])
        )

    def _make(self, key: Hashable, attributes: Mapping[str, Any]) -> Callable[..., Any]:
        with self._lock:
            if key not in self._instances:
                if len(self._instances) >= _MOST_INSTANCES:
                    del self._instances[next(iter(self._instances))]
                _, needed = self._op_parameters.defaults_needed_by(
                    Parameters(self._cls), 0, attributes
                )
                self._instances[key] = instantiate(self._cls, {**needed, **attributes})
            return self._instances[key]


class _ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _frozen(value: Any) -> Hashable:
    """A key that tells apart what Python calls equal: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, float):
        return type(value), value.hex()
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_frozen, value))
    if isinstance(value, dict):
        return dict, tuple((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        content = _frozen(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return value.dtype, value.shape, content
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return type(value), value
