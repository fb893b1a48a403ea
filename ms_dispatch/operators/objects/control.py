"""If, Loop and Scan. A subgraph reaches these references as a function of its inputs.

The planner turns a model's control flow into jumps, so they serve eager calls alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import as_tuple, normalize_axis
from ms_dispatch.runtime.python_kernels import stack_items

Subgraph = Callable[..., Any]
Item = TypeVar("Item")


class Stacking(NamedTuple):
    """How the items of a scan output, one from each trip, are put together."""

    axis: int = 0
    reverse: bool = False

    def shape(self, trips: Item, item_shape: Iterable[Item]) -> tuple[Item, ...]:
        shape = list(item_shape)
        shape.insert(normalize_axis(self.axis, len(shape) + 1), trips)
        return tuple(shape)

    def stack(self, items: Sequence[Array]) -> Array:
        return stack_items(items, (), dtype="float32", axis=self.axis, reverse=self.reverse)


def per_scanned(given: Sequence[int] | None, count: int, name: str) -> Sequence[int]:
    """One of Scan's lists of axes or directions, which default to zeros."""
    if given and len(given) != count:
        raise ShapeError(f"{name} has {len(given)} entries, not {count}")
    return given or [0] * count


def _results(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _stacked(rows: Sequence[Sequence[Any]], stackings: Sequence[Stacking] = ()) -> list[Array]:
    columns = [[np.asarray(item) for item in column] for column in zip(*rows, strict=True)]
    return [*map(Stacking.stack, stackings or [Stacking()] * len(columns), columns)]


@operator("If", shape=None, pure=False)
def if_(cond: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    return then_branch() if np.asarray(cond).item() else else_branch()


@operator("Loop", shape=None, pure=False)
def loop(limit: Array | None, cond: Array | None, *carried: Any, body: Subgraph) -> Any:
    """With no trip there are no scan outputs, as only the body could tell their number."""
    rows: list[Sequence[Any]] = []
    going = True if cond is None else np.asarray(cond).item()
    while going and (limit is None or len(rows) < np.asarray(limit).item()):
        again, *results = as_tuple(body(np.array(len(rows), np.int64), np.array(True), *carried))
        going, carried = np.asarray(again).item(), tuple(results[: len(carried)])
        rows.append(results[len(carried) :])
    return _results([*carried, *_stacked(rows)])


@operator("Scan", shape=None, pure=False)
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> Any:
    carried, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = per_scanned(scan_input_axes, len(scanned), "scan_input_axes")
    directions = per_scanned(scan_input_directions, len(scanned), "scan_input_directions")
    sources = [
        np.moveaxis(source, axis, 0)[:: -1 if backward else 1]
        for source, axis, backward in zip(scanned, axes, directions, strict=True)
    ]
    if len({len(source) for source in sources}) > 1:
        raise ShapeError(f"the scanned inputs differ in length: {[*map(len, sources)]}")
    rows = []
    for trip in range(len(sources[0])):
        results = as_tuple(body(*carried, *(source[trip, ...] for source in sources)))
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    if not rows:
        return _results(carried)
    axes = per_scanned(scan_output_axes, len(rows[0]), "scan_output_axes")
    directions = per_scanned(scan_output_directions, len(rows[0]), "scan_output_directions")
    return _results([*carried, *_stacked(rows, [*map(Stacking, axes, map(bool, directions))])])
