"""Kernels that are classes: one instance for each set of attributes, prepared for its shapes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch.locks import ForkSafeLock
from ms_dispatch.dispatch.places import dtype_of
from ms_dispatch.dispatch.signatures import Function, Keywords, Parameters
from ms_dispatch.dispatch.traits import ArrayKind, describe

_MAX_INSTANCES = 1024

#: The values of the inputs that never change, by position.
Constants = Mapping[int, Any] | None


class Prepared:
    """Calls an instance, and before that its `prepare` whenever the dtypes or shapes change.

    Calls take turns, so none meets state that was prepared for another thread's shapes.
    """

    def __init__(self, instance: Any, call: Function) -> None:
        self._instance, self._call = instance, call
        self._kinds: list[Any] | None = None
        self._constants: Constants = None
        self._lock = ForkSafeLock()

    def run(self, constants: Constants, /, *arrays: Any) -> Any:
        kinds = [(getattr(x, "dtype", None), getattr(x, "shape", None)) for x in arrays]
        with self._lock():
            if kinds != self._kinds or constants is not self._constants:
                self._kinds = None
                self._instance.prepare(*_specs(arrays, constants or {}))
                self._kinds, self._constants = kinds, constants
            return self._call(*arrays)


def _specs(arrays: Sequence[Any], constants: Mapping[int, Any]) -> list[Any]:
    specs = list(arrays)
    for position, array in enumerate(arrays):
        if position in constants:
            specs[position] = providers.installed.constant_spec(constants[position])
        elif (traits := describe(array)) and traits.kind not in (
            ArrayKind.CONTAINER,
            ArrayKind.ARRAY_LIKE,
        ):
            dtype = getattr(array, "dtype", None)
            dtype = dtype if isinstance(dtype, np.dtype) else dtype_of(traits.precision)
            specs[position] = providers.installed.spec(dtype, array.shape)
    return specs


class Instances:
    """A class kernel as a function of arrays and attributes."""

    def __init__(self, cls: type, op_parameters: Parameters) -> None:
        self._cls, self._op_parameters = cls, op_parameters
        self._instances: dict[Hashable, Any] = {}
        self._lock = ForkSafeLock()

    def __call__(self, /, *arrays: Any, **attributes: Any) -> Any:
        instance = self._instance(attributes)
        return instance.run(None, *arrays) if type(instance) is Prepared else instance(*arrays)

    def instance(self, attributes: Keywords, constants: Constants) -> Function:
        """The one instance for these attributes, as a function of arrays."""
        instance = self._instance(attributes)
        if type(instance) is Prepared:
            return functools.partial(instance.run, constants or None)
        return cast(Function, instance)

    def _instance(self, attributes: Keywords) -> Any:
        key = self._key(attributes) if attributes else ()
        instance = self._instances.get(key)
        return self._make(key, attributes) if instance is None else instance

    def _key(self, attributes: Keywords) -> Hashable:
        """Spelling out a default makes no second instance."""
        defaults = self._op_parameters.defaults
        frozen = {name: _frozen(value) for name, value in sorted(attributes.items())}
        return tuple(
            (name, value)
            for name, value in frozen.items()
            if name not in defaults or value != _frozen(defaults[name])
        )

    def _make(self, key: Hashable, attributes: Keywords) -> Any:
        with self._lock():
            if key not in self._instances:
                if len(self._instances) >= _MAX_INSTANCES:
                    del self._instances[next(iter(self._instances))]
                takes = Parameters(self._cls)
                needed = self._op_parameters.named_defaults_needed_by(takes, attributes)
                instance = self._cls(**needed, **attributes)
                call = self._with_defaults(instance, attributes)
                has_prepare = hasattr(instance, "prepare")
                self._instances[key] = Prepared(instance, call) if has_prepare else call
            return self._instances[key]

    def _with_defaults(self, instance: Function, attributes: Keywords) -> Function:
        """The instance, given the op's defaults for the inputs that a call leaves out."""
        takes = Parameters(instance)
        needed = functools.cache(
            lambda count: self._op_parameters.defaults_needed_by(takes, count, attributes)
        )
        if not any(any(needed(count)) for count in range(len(takes.positional))):
            return instance

        def call(*arrays: Any) -> Any:
            padding, named = needed(len(arrays))
            return instance(*arrays, *padding, **named)

        return call


class _ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _frozen(value: Any) -> Any:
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
