"""The exceptions that ms_dispatch raises."""

from ms_dispatch.text import printable

__all__ = [
    "CaptureError",
    "CheckError",
    "DispatchError",
    "Error",
    "ExportError",
    "InputError",
    "KernelError",
    "ModelError",
    "RegistrationError",
    "ShapeError",
    "UnsupportedError",
]


class Error(Exception):
    """The base of every error that ms_dispatch raises.

    A message may quote a model, so its control characters, line breaks aside, are spelled out.
    """

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class DispatchError(Error, LookupError):
    """No registration serves a call or a key."""


class RegistrationError(Error, ValueError):
    """A kernel, op, place or plugin was declared wrongly."""


class ModelError(Error, ValueError):
    """A model cannot be read, or breaks ONNX's rules or one of our limits."""


class UnsupportedError(Error, NotImplementedError):
    """A valid model or function uses something that ms_dispatch does not implement."""


class InputError(Error, ValueError):
    """An argument or a feed has the wrong name, type, rank or size."""


class ShapeError(InputError):
    """An op's inputs and attributes do not fit together."""


class KernelError(Error, RuntimeError):
    """A kernel failed while running, or gave a result of the wrong type or shape."""


class CheckError(Error, AssertionError):
    """A kernel disagrees with its op's reference."""


class CaptureError(Error, TypeError):
    """A function does something that cannot be traced."""


class ExportError(Error, ValueError):
    """A model cannot be written as C."""


# The kinds that `ort` tells apart. Users catch their bases.


class MissingFileError(ModelError):
    """A model, or its external data, is not where it should be."""


class UnreadableModelError(ModelError):
    """A file is not an ONNX model, or not a whole one."""


class MissingDataError(MissingFileError):
    """A model's external data is not where the model says."""


class UnreadableDataError(UnreadableModelError):
    """A file of external data does not hold what the model says."""


class Terminated(Error, RuntimeError):
    """A run was stopped by its RunControl."""


class OutOfMemory(KernelError, MemoryError):
    """A run needs more memory than the system gives."""
