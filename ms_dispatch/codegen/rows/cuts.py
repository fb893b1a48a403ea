"""Finds which tasks can make their results row by row, and what each row reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ms_dispatch.program import Buffer, Task, Tensor


@dataclass(frozen=True, slots=True)
class RowWindow:
    """Row r of a kernel's result reads `span` rows of its first input, from `r * stride - pad`."""

    #: Those of the result, or of the input where it `folds`.
    rows: int
    columns: int
    x_rows: int
    span: int = 1
    stride: int = 1
    pad: int = 0
    images: int = 1
    #: Whether it gathers the rows of the input into outputs that last from band to band.
    folds: bool = False


class Pointwise:
    """Each element of the result reads only the like elements of tensors that have its shape."""


RowAccess = RowWindow | Pointwise


class Image(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class Cut:
    """A task that can be run a band of rows at a time."""

    task: Task
    window: RowWindow
    #: The axis that a pointwise task is cut along, or None if its kernel takes a band.
    axis: int | None
    #: The buffers that it reads from top to bottom, and those that it may read anywhere.
    streamed: tuple[Buffer, ...]
    others: tuple[Buffer, ...]
    #: None where it folds.
    result: Buffer | None
    scratch_bytes: int


def find_cuts(tasks: Sequence[Task], accesses: Sequence[RowAccess | None]) -> list[Cut | None]:
    """For each task its Cut, or None if it has to run whole."""
    writes = Counter(y.buffer for task in tasks for y in task.outputs if isinstance(y, Tensor))
    able = {
        task: access
        for task, access in zip(tasks, accesses, strict=True)
        if access and _can_be_cut(task, access, writes)
    }
    images = _find_images(able)
    return [_cut(task, able[task], images) if task in able else None for task in tasks]


def _fills_buffer(x: object) -> bool:
    if not isinstance(x, Tensor) or x.buffer.constant is not None:
        return False
    return x.is_dense() and x.offset == 0 and 0 < x.size * x.dtype.itemsize == x.buffer.size


def _result(task: Task) -> Tensor:
    result = task.outputs[0]
    assert isinstance(result, Tensor)
    return result


def _can_be_cut(task: Task, access: RowAccess, writes: Mapping[Buffer, int]) -> bool:
    if not task.outputs or not _fills_buffer(task.outputs[0]) or writes[_result(task).buffer] > 1:
        return False
    return access.images == 1 if isinstance(access, RowWindow) else len(task.outputs) == 1


def _streamed(task: Task, access: RowAccess) -> tuple[Buffer, ...]:
    """A buffer that is also read in another way is not among them."""
    tensors = [x for x in task.inputs if isinstance(x, Tensor)]
    if isinstance(access, RowWindow):
        fitting = [x for x in tensors[:1] if _fills_buffer(x) and x not in tensors[1:]]
    else:
        fitting = [x for x in tensors if _fills_buffer(x) and x.shape == _result(task).shape]
    spoilt = {x.buffer for x in tensors if x not in fitting}
    return tuple(dict.fromkeys(x.buffer for x in fitting if x.buffer not in spoilt))


def _find_images(able: Mapping[Task, RowAccess]) -> dict[Buffer, Image]:
    """A pointwise task has no rows of its own, so it takes those of the nearest window."""
    images: dict[Buffer, Image] = {}
    links = []
    for task, access in able.items():
        result, streamed = _result(task).buffer, _streamed(task, access)
        if isinstance(access, RowWindow):
            for buffer in streamed:
                images.setdefault(buffer, Image(access.x_rows, access.columns))
            if not access.folds:
                images[result] = Image(access.rows, access.columns)
        else:
            links.append((*streamed, result))
    for linked in (*links, *reversed(links)):
        if known := [images[buffer] for buffer in linked if buffer in images]:
            images |= {buffer: known[0] for buffer in linked if buffer not in images}
    return images


def _cut(task: Task, access: RowAccess, images: Mapping[Buffer, Image]) -> Cut | None:
    result, streamed, axis = _result(task), _streamed(task, access), None
    if isinstance(access, RowWindow):
        window = access
    elif image := images.get(result.buffer):
        window = RowWindow(image.rows, image.columns, image.rows)
        axis = next((at for at, dim in enumerate(result.shape) if dim != 1), None)
        if axis is None or result.shape[axis] % image.rows:
            return None
    else:
        return None
    if window.rows == 1:
        return None
    read = (x.buffer for x in task.inputs if isinstance(x, Tensor))
    others = tuple(buffer for buffer in read if buffer not in streamed)
    scratch = sum(int(x.buffer.size) for x in task.outputs[1:] if isinstance(x, Tensor))
    return Cut(
        task, window, axis, streamed, others, None if window.folds else result.buffer, scratch
    )
