"""Ops that search along an axis, or read at computed places."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ms_dispatch.codegen.lowerings._tasks import NUMBERS, REALS, compute, kernel, loop
from ms_dispatch.codegen.spelling import c_type
from ms_dispatch.graph.formulas import Term, cast
from ms_dispatch.operators import _sampling
from ms_dispatch.operators._integer import BYTE_TYPES
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.operators.resize import stretches_of
from ms_dispatch.operators.rules import Array, ints, normalize_axis
from ms_dispatch.program import Tensor


def _starts(x: Tensor, axis: int) -> Tensor:
    """The first element of each line along `axis`."""
    return x.sliced(axis, 0, 1)


def _along(task: Lowering, table: Array, axis: int, rank: int) -> Tensor:
    """A constant that has a row for each index along `axis`, as the first elements of those."""
    shape = (len(table), *[1] * (rank - axis - 1))
    return task.constant(table).view(shape, (table[0].size, *[0] * (rank - axis - 1)))


def diagonals(task: Lowering, rows: Any, columns: Any) -> Tensor:
    """Each element's column less its row, from a table of one entry a diagonal."""
    table = task.constant(np.arange(-rows, columns, dtype=np.int32))
    return table.view((rows, columns), (-1, 1), rows)


@kernel("ArgMax ArgMin", *NUMBERS)
def lower_arg_extreme(
    task: Lowering, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis, kind, y = normalize_axis(axis, x.ndim), c_type(x.dtype), task.output()
    beats = (">" if task.node.op == "ArgMax" else "<") + "=" * bool(select_last_index)
    wins = f"value {beats} best"
    if x.dtype.kind == "f":
        wins += " || isnan(value)" if select_last_index else " || (isnan(value) && !isnan(best))"
    body = f"""
        const {kind} *line = &$0;
        {kind} best = line[0];
        $1 = 0;
        for (int32_t k = 1; k < {x.shape[axis]}; k++) {{
          const {kind} value = line[k * {x.strides[axis]}];
          if ({wins}) best = value, $1 = k;
        }}"""
    loop(task, body, [_starts(x, axis)], [task.reshape(y, _starts(x, axis).shape)])
    return y


@kernel("TopK", *NUMBERS)
def lower_top_k(
    task: Lowering, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, **others: int
) -> tuple[Tensor, Tensor]:
    """Inserts each element into the sorted best, behind its equals. NaN counts as the largest."""
    axis, kind = normalize_axis(axis, x.ndim), c_type(x.dtype)
    values = task.output()
    indices, count = task.allocate(np.int64, values.shape), values.shape[axis]
    step = values.strides[axis]
    high, low = ("value", "other") if largest else ("other", "value")
    wins = f"{high} > {low}" + (
        f" || (isnan({high}) && !isnan({low}))" if kind in ("float", "double") else ""
    )
    body = f"""
        {kind} *best = &$1;
        int64_t *places = &$2;
        for (int32_t k = 0; k < {x.shape[axis]}; k++) {{
          const {kind} value = (&$0)[k * {x.strides[axis]}];
          int32_t at = k < {count} ? k : {count};
          for (; at > 0; at--) {{
            const {kind} other = best[(at - 1) * {step}];
            if (!({wins})) break;
            if (at == {count}) continue;
            best[at * {step}] = other;
            places[at * {step}] = places[(at - 1) * {step}];
          }}
          if (at < {count}) best[at * {step}] = value, places[at * {step}] = k;
        }}"""
    if count:
        loop(task, body, [_starts(x, axis)], [_starts(values, axis), _starts(indices, axis)])
    return values, indices


@kernel("CumSum", *REALS, "int32", "int64")
def lower_cumulative_sum(
    task: Lowering, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    at, y = normalize_axis(ints(axis)[0], x.ndim), task.output()
    size, kind = x.shape[at], c_type(x.dtype)
    source, into = (each.sliced(at, size - 1, size, -1) if reverse else each for each in (x, y))
    body = f"""
        {kind if x.dtype.kind == "f" else f"u{kind}"} sum = 0;
        for (int32_t k = 0; k < {size}; k++) {{
          const {kind} before = sum;
          sum += (&$0)[k * {source.strides[at]}];
          (&$1)[k * {into.strides[at]}] = {exclusive} ? before : ({kind})sum;
        }}"""
    if size:
        loop(task, body, [_starts(source, at)], [_starts(into, at)])
    return y


@kernel("GatherElements", "any")
def lower_gather_elements(task: Lowering, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, y = normalize_axis(axis, x.ndim), task.output()
    size = x.shape[axis]
    body = f"""
        if ($1 < -{size} || $1 >= {size}) return 1;
        $2 = (&$0)[($1 < 0 ? $1 + {size} : $1) * {x.strides[axis]}];"""
    loop(task, body, [_starts(x.view(indices.shape, x.strides), axis), indices], [y])
    return y


@kernel("GatherND", "any")
def lower_gather_nd(task: Lowering, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    y, end = task.output(), batch_dims + int(indices.shape[-1])
    listing, slices = indices.ndim - 1 - batch_dims, x.ndim - end
    starts = x.view(y.shape, (*x.strides[:batch_dims], *[0] * listing, *x.strides[end:]))
    tuples = indices.view(y.shape, (*indices.strides[:-1], *[0] * slices))
    lines = ["int64_t at = 0, index;"]
    for axis in range(batch_dims, end):
        size = x.shape[axis]
        lines += [
            f"index = (&$1)[{(axis - batch_dims) * indices.strides[-1]}];",
            f"if (index < -{size} || index >= {size}) return 1;",
            f"at += (index < 0 ? index + {size} : index) * {x.strides[axis]};",
        ]
    loop(task, "\n".join([*lines, "$2 = (&$0)[at];"]), [starts, tuples], [y])
    return y


@kernel("Trilu", "any")
def lower_trilu(task: Lowering, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    y, k = task.output(), k or task.constant(np.zeros((), np.int64))
    inputs = [x, diagonals(task, *x.shape[-2:]), k.view((), ())]
    loop(task, f"$3 = $1 {'>=' if upper else '<='} $2 ? $0 : 0;", inputs, [y])
    return y


def _is_separable(x: Any, *others: Any, mode: str = "nearest", **attributes: Any) -> bool:
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    blends = x.dtype.name in REALS or (mode == "linear" and x.dtype.name in BYTE_TYPES)
    return not crops and (mode == "nearest" or blends)


@kernel("Resize", "any", when=_is_separable)
def lower_resize(
    task: Lowering,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **attributes: Any,
) -> Tensor:
    """Resizes an axis at a time, from tables of the inputs that each output reads."""
    coordinates = _sampling.Coordinates[coordinate_transformation_mode.upper()]
    dtype = x.dtype
    working = dtype if mode == "nearest" or dtype.kind == "f" else np.dtype(np.float32)
    for axis, stretch in stretches_of(x, scales, sizes, mode=mode, **attributes).items():
        if stretch.is_identity:
            continue
        y = task.allocate(
            working, (*x.shape[:axis], stretch.outputs, *x.shape[axis + 1 :]), x.order
        )
        at, size = _sampling.source_coordinates(stretch, coordinates, 0, 1), int(stretch.inputs)
        if y.size and mode == "nearest":
            nearest = _sampling.nearest_inputs(at, _sampling.Rounding[nearest_mode.upper()], size)
            offsets = _along(task, (nearest * x.strides[axis]).astype(np.int32), axis, x.ndim)
            loop(task, "$2 = (&$0)[$1];", [_starts(x, axis), offsets], [y])
        elif y.size:
            _blend(task, x, y, axis, _blending_matrix(at, stretch, mode, **attributes))
        x = y
    return x if x.dtype == dtype else compute(task, partial(_truncated, dtype), x)[0]


def _truncated(dtype: np.dtype[Any], blend: Term) -> Any:
    """A blend of equal integers must not fall a rounding error short of them."""
    return cast(blend * (1 + 2**-20), dtype)


def _blending_matrix(
    at: Array,
    stretch: _sampling.Stretch,
    mode: str,
    *,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    **others: Any,
) -> Array:
    """The weight of each input in each output, as [output, input]."""
    weigh: Any = (
        partial(_sampling.cubic, a=cubic_coeff_a) if mode == "cubic" else _sampling.triangle
    )
    width = max(1.0, 1 / float(stretch.ratio)) if antialias else 1.0
    units, radius = np.eye(int(stretch.inputs)), 2 if mode == "cubic" else 1
    return _sampling.filtered(units, at, weigh, radius, width, bool(exclude_outside)).T


def _blend(task: Lowering, x: Tensor, y: Tensor, axis: int, matrix: Array) -> None:
    taps = int((matrix != 0).sum(1).max())
    places = np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps]
    weights = np.take_along_axis(matrix, places, 1).astype(y.dtype)
    tables = (places * int(x.strides[axis])).astype(np.int32), weights
    body = f"""
        {c_type(y.dtype)} sum = 0;
        for (int32_t k = 0; k < {taps}; k++) {{
          if ((&$2)[k] != 0) sum += (&$2)[k] * (&$0)[(&$1)[k]];
        }}
        $3 = sum;"""
    inputs = [_starts(x, axis), *(_along(task, table, axis, x.ndim) for table in tables)]
    loop(task, body, inputs, [y], macs=y.size * taps)
