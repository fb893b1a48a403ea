"""The executor's slow paths: its errors, and results that need converting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ms_dispatch.errors import Error, KernelError, OutOfMemory, ShapeError, Terminated
from ms_dispatch.graph.elements import Array
from ms_dispatch.program.tasks import Task, describe
from ms_dispatch.text import printable


class Reporter:
    """What the executor calls for one Program. Steps are positions in `tasks`."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tuple(tasks)

    def _subject(self, step: int) -> str:
        return describe(self.tasks[step]) if step < len(self.tasks) else "an output"

    def _kernel(self, step: int) -> str:
        kernel = printable(self.tasks[step].provenance.kernel)
        return f"{self._subject(step)}: the kernel {kernel}"

    def unfit(self) -> Error:
        return Error("the Program that was planned for these arguments does not accept them")

    def terminated(self) -> Error:
        return Terminated("Exiting due to terminate flag being set to true.")

    def impossible(self, step: int) -> Error:
        return ShapeError(f"{self._subject(step)}: a size is negative, or too large to allocate")

    def out_of_memory(self, step: int, size: int) -> Error:
        amount = f"{size:,} bytes" if size else "memory"
        return OutOfMemory(f"{self._subject(step)}: cannot allocate {amount}")

    def kernel_failed(self, step: int, message: bytes | None) -> Error:
        reason = f": {message.decode(errors='replace')}" if message else ""
        return KernelError(f"{self._kernel(step)} failed{reason}")

    def python_failed(self, step: int, error: BaseException) -> BaseException:
        """The kernel's own exception, which gains the node's name."""
        if isinstance(error, Error) and len(error.args) == 1:
            if self._subject(step) not in str(error):
                error.args = (f"{self._subject(step)}: {error}",)
        else:
            note = f"in {self._kernel(step)}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
        return error

    def too_few_results(self, step: int, count: int) -> Error:
        wanted = len(self.tasks[step].outputs)
        return KernelError(f"{self._kernel(step)} gave {count} of the node's {wanted} results")

    def convert_result(self, step: int, output: int, result: object, target: Array) -> None:
        """Writes a result that is not simply an array like `target`, or says why it won't do."""
        array = _as_array(result)
        if array is None:
            got = type(result).__name__
        elif array.dtype.newbyteorder("=") != target.dtype or array.shape != target.shape:
            got = f"dtype {array.dtype} and shape {array.shape}"
        else:
            target[...] = array
            return
        raise KernelError(
            f"{self._kernel(step)} gave {got} as result {output}, "
            f"where dtype {target.dtype} and shape {target.shape} are expected"
        )


def _as_array(result: object) -> Array | None:
    if hasattr(result, "__array__") or isinstance(result, (bool, int, float)):
        return np.asarray(result)
    return np.from_dlpack(result) if hasattr(result, "__dlpack__") else None
