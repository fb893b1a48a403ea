"""A built-in op's inputs and attributes, as its reference spells them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import InputError

_NUMBERS = (bool, int, float)
#: How a reference annotates an input that cannot be left out.
_ARRAYS = ("Array", "Element")


class CallError(InputError, TypeError):
    """A call does not fit an op's parameters, for which a function would raise TypeError."""


class Signature:
    """Puts a call's arguments in the one form that rules, references and lowerings take."""

    def __init__(
        self, key: str, reference: Callable[..., Any], operands: tuple[int, ...], takes_lists: bool
    ) -> None:
        self.key, self.operands, self._takes_lists = key, operands, takes_lists
        self.reference = reference

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return self._names(inspect.Parameter.POSITIONAL_OR_KEYWORD)

    @cached_property
    def attributes(self) -> tuple[str, ...]:
        return self._names(inspect.Parameter.KEYWORD_ONLY)

    def check(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        """Raises unless the reference takes these attributes and inputs, None where it is."""
        try:
            self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise CallError(f"{self.key}: {error}") from None
        self._check_present(inputs)

    def by_position(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """`inputs` with the named ones in their places, and None in any gap."""
        result = list(inputs)
        for name, value in named.items():
            position = self.inputs.index(name)
            if position < len(inputs) and inputs[position] is not None:
                raise CallError(f"{self.key} got its input {name!r} twice")
            result += [None] * (position + 1 - len(result))
            result[position] = value
        return result

    def normalized(
        self, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """An eager call as arrays by position and attributes by keyword."""
        if keywords and not keywords.keys().isdisjoint(self.inputs):
            named = {name: keywords[name] for name in self.inputs if name in keywords}
            arguments = self.by_position(arguments, named)
            keywords = {name: value for name, value in keywords.items() if name not in named}
        for argument in arguments:
            if type(argument) is not np.ndarray:
                return [self._as_array(arguments, at) for at in range(len(arguments))], keywords
        return arguments, keywords

    def data_dtype(self, dtypes: Sequence[np.dtype[Any] | None], position: int) -> Any:
        """The dtype that a Python number at `position` takes, or None for NumPy's default."""
        if position in self.operands:
            return None
        data = (dtype for at, dtype in enumerate(dtypes) if at not in self.operands)
        return next((dtype for dtype in data if dtype is not None), None)

    def accepting_literals(self) -> Callable[..., Any]:
        """The reference for eager calls: it takes lists and numbers, and gives fresh arrays."""
        reference = self.reference

        @functools.wraps(reference)
        def call(*arguments: Any, **keywords: Any) -> Any:
            inputs, attributes = self.normalized(arguments, keywords)
            inputs = [np.asarray(x) if hasattr(x, "__array__") else x for x in inputs]
            self._check_present(inputs)
            try:
                result = reference(*inputs, **attributes)
            except Exception:
                self.check(inputs, attributes)
                raise
            if isinstance(result, tuple):
                return tuple(_owned(each, inputs) for each in result)
            return _owned(result, inputs)

        call.__doc__ = reference.__doc__ or f"ONNX's {self.key}."
        return call

    def _names(self, kind: Any) -> tuple[str, ...]:
        parameters = self._signature.parameters.values()
        return tuple(parameter.name for parameter in parameters if parameter.kind is kind)

    def _check_present(self, inputs: Sequence[Any]) -> None:
        """NumPy would take a None for NaN."""
        for name, given in zip(self.inputs, inputs, strict=False):
            parameter = self._signature.parameters[name]
            if given is None and parameter.default is not None and parameter.annotation in _ARRAYS:
                raise CallError(f"input {name} of {self.key} must be an array, not None")

    def _as_array(self, arguments: Sequence[Any], position: int) -> Any:
        argument = arguments[position]
        if hasattr(argument, "mask") and np.ma.is_masked(argument):
            raise InputError(f"input {position} of {self.key} has masked elements: fill them first")
        if isinstance(argument, np.generic):
            return np.asarray(argument)
        if isinstance(argument, _NUMBERS):
            return self._from_literal(arguments, position)
        if not isinstance(argument, list | tuple):
            return argument
        holds_arrays = all(hasattr(x, "keys") or hasattr(x, "ndim") for x in argument)
        if holds_arrays and self._takes_lists:
            return argument
        if not self.inputs and argument and all(getattr(x, "ndim", 0) for x in argument):
            raise InputError(f"{self.key} takes its arrays as separate arguments, not as a list")
        return self._from_literal(arguments, position)

    def _from_literal(self, arguments: Sequence[Any], position: int) -> Any:
        """A number or a list as an array, of the data's dtype where it is data."""
        argument = arguments[position]
        try:
            array = np.asarray(argument)
        except ValueError:
            raise InputError(f"input {position} of {self.key} is a ragged list") from None
        dtype = self.data_dtype([getattr(x, "dtype", None) for x in arguments], position)
        if dtype is None or (array.dtype.kind not in "biuf" and not isinstance(argument, int)):
            return array.astype(np.int64) if array.size == 0 else array
        if array.dtype.kind == "f" and dtype.kind in "biu" and array.size:
            raise InputError(f"input {position} of {self.key} is a float, but the data is {dtype}")
        try:
            return np.array(argument, dtype.newbyteorder("="))
        except OverflowError as error:
            raise InputError(f"input {position} of {self.key}: {error}") from None


def _owned(result: Any, inputs: Sequence[Any]) -> Any:
    """Kernels return fresh arrays, so a reference that returns a view must not show through."""
    if isinstance(result, np.generic):
        return np.asarray(result)
    if isinstance(result, np.ndarray):
        arrays = (x for x in inputs if isinstance(x, np.ndarray))
        if not result.flags.writeable or any(np.may_share_memory(result, x) for x in arrays):
            return result.copy()
    return result
