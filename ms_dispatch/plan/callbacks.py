"""Tasks that call Python: references, and users' kernels."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import Error, KernelError
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.program import Box, Operand, PythonCall, Task


def lower_callback(task: Lowering, inputs: Sequence[Operand]) -> tuple[Operand, ...]:
    """Emits the call of a node's Python kernel, and gives its outputs."""
    node = task.node
    assert node.choice is not None
    outputs = tuple(
        Box() if spec is None else task.output(at) for at, spec in enumerate(task.specs)
    )
    function = node.choice.implementation
    if not node.choice.overrides:
        function = functools.partial(_run_reference, function)
    if any(isinstance(output, Box) for output in outputs):
        function = functools.partial(_run_detached, function)
    task.emit(Task(PythonCall(function, node.attributes), tuple(inputs), outputs, task.provenance))
    return outputs


def hand_over_box(task: Lowering, box: Box) -> Box:
    """A copy for the caller to own, as the box may hold a feed or a constant."""
    result = Box()
    task.emit(Task(PythonCall(_deep_copy), (box,), (result,), task.provenance))
    return result


def _deep_copy(content: object) -> tuple[object]:
    return (content.copy() if isinstance(content, np.ndarray) else copy.deepcopy(content),)


def _run_reference(reference: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return reference(*inputs, **attributes)
    except Error:
        raise
    except Exception as error:
        raise KernelError(f"{type(error).__name__}: {error}") from error


def _run_detached(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
    return _detached(function(*inputs, **attributes))


def _detached(result: Any) -> Any:
    """A box outlives the arena memory behind the read-only views that its kernel was given."""
    if isinstance(result, np.generic):
        return np.asarray(result)
    if isinstance(result, np.ndarray):
        return result if result.flags.writeable else result.copy()
    if isinstance(result, (tuple, list)):
        return type(result)(map(_detached, result))
    return result
