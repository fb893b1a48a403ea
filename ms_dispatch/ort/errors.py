"""onnxruntime's exception classes. Each is also the `msd.Error` of the same meaning."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

from ms_dispatch import errors
from ms_dispatch.errors import (
    MissingDataError,
    MissingFileError,
    UnreadableDataError,
    UnreadableModelError,
)


class Fail(errors.Error):
    """A failure of no more particular kind."""


class InvalidArgument(errors.InputError):
    """A feed, an output name or an option is wrong."""


class WrongType(InvalidArgument, TypeError):
    """An argument is of a type for which onnxruntime raises TypeError."""


class NoSuchFile(MissingFileError):
    """A model, or its external data, does not exist."""


class InvalidProtobuf(UnreadableModelError):
    """A file is not an ONNX model."""


class InvalidGraph(errors.ModelError, Fail):
    """A model breaks ONNX's rules or one of our limits."""


class NotImplemented(errors.UnsupportedError, Fail):
    """A model uses an op or a type for which there is no kernel."""


class RuntimeException(errors.KernelError):
    """A kernel failed."""


class ModelLoadCanceled(errors.Error):
    """`set_load_cancellation_flag` stopped a load."""


class DeviceReset(errors.Error):
    """Never raised; clients may still name it in an `except`. So it is with those below."""


class EPFail(errors.Error): ...


class EngineError(errors.Error): ...


class ModelLoaded(errors.Error): ...


class ModelRequiresCompilation(errors.Error): ...


class NoModel(errors.Error): ...


class NotFound(errors.Error): ...


# Which class onnxruntime raises for a failing node depends on the op, so these are all of them.
class ShapeError(errors.ShapeError, InvalidArgument, RuntimeException, Fail):
    """An op's inputs and attributes do not fit together."""


class KernelError(RuntimeException, InvalidArgument, Fail):
    """A kernel failed while running, or gave a result of the wrong type or shape."""


class DispatchError(errors.DispatchError, NotImplemented):
    """No kernel in the scope serves a node."""


class Terminated(errors.Terminated, Fail, RuntimeError):
    """`RunOptions.terminate` stopped the run."""


class UnknownOp(NotImplemented, InvalidGraph):
    """A model has an op that nothing defines."""


class MissingData(MissingDataError, NoSuchFile, Fail):
    """A model's external data does not exist."""


class UnreadableData(UnreadableDataError, InvalidProtobuf, Fail):
    """A model's external data is too short, or is something else."""


class MissingInput(InvalidArgument, Fail):
    """None is fed for an input that is not optional."""


class BadDestination(InvalidArgument, Fail):
    """A model or a profile cannot be written where it was asked for."""


class WrongValue(InvalidArgument, RuntimeException):
    """An argument for which onnxruntime raises ValueError in one place, RuntimeError in another."""


class NotAnOrtValue(WrongType, RuntimeException, AttributeError):
    """Something else was given for an OrtValue. onnxruntime's class depends on the method."""


class NotExportable(RuntimeException, BufferError):
    """DLPack cannot carry a tensor."""


class BoundRunError(RuntimeException, InvalidArgument, Fail):
    """A run with an IOBinding failed, which in onnxruntime is always a RuntimeError."""


_COUNTERPARTS: dict[type[errors.Error], type[errors.Error]] = {
    errors.Error: Fail,
    errors.InputError: InvalidArgument,
    errors.ShapeError: ShapeError,
    errors.KernelError: KernelError,
    errors.DispatchError: DispatchError,
    errors.ModelError: InvalidGraph,
    errors.UnsupportedError: NotImplemented,
    errors.Terminated: Terminated,
    MissingFileError: NoSuchFile,
    MissingDataError: MissingData,
    UnreadableModelError: InvalidProtobuf,
    UnreadableDataError: UnreadableData,
}


def require_model(source: object) -> None:
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise WrongType(f"a model is a path or bytes, not {type(source)}")


def require_integer(what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise WrongType(f"{what} is an integer, not {value!r}") from None


def translate(error: errors.Error) -> None:
    """Narrows an error's class in place, so that clients of onnxruntime catch it too."""
    error.__class__ = _COUNTERPARTS.get(type(error), type(error))


@contextlib.contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except errors.Error as error:
        translate(error)
        raise
