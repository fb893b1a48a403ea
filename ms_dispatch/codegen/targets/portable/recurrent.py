"""RNN, GRU and LSTM, with their default activations or Relu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.codegen.narrow_weights import Levels, PackedRows, packed_rows, rows_of
from ms_dispatch.codegen.targets.portable.lowering import call, coder, loop
from ms_dispatch.codegen.targets.portable.packed import tables_of
from ms_dispatch.graph import Dim, Shape, Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.recurrent.recurrent import Layer
from ms_dispatch.program import Tensor

_ROLES = ("gate", "candidate", "exit")


def _has_plain_activations(
    *inputs: Spec | None, activations: Sequence[str] = (), **_: object
) -> bool:
    return all(name.lower() in ("sigmoid", "tanh", "relu") for name in activations or ())


def _checked_lengths(ctx: LoweringContext, lengths: Tensor, steps: Dim) -> Tensor:
    """A dense copy. A length beyond the steps fails the run, as it does a session's."""
    checked = ctx.allocate(lengths.dtype, lengths.shape)
    loop(ctx, f"if ($0 < 0 || $0 > {steps}) return 1;\n$1 = $0;", [lengths], [checked])
    return checked


def _own_rows(table: Tensor | None, direction: int, width: Dim) -> Tensor | None:
    """A single scale serves both directions."""
    return table and (table if table.size == 1 else table.sliced(0, direction * width, width))


@coder("RNN GRU LSTM", "float32", when=_has_plain_activations)
def lower_recurrent(
    ctx: LoweringContext,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *optional: Tensor | None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    op, specs = ctx.node.op, ctx.node.input_specs
    weights = rows_of(op, specs[1]) or w, rows_of(op, specs[2]) or r
    return _emit(ctx, Layer(op=op, **attributes), x, *weights, r.shape, optional)


def _has_fixed_weights(projected: Spec, *inputs: Spec | None, **attributes: Any) -> bool:
    return _has_plain_activations(**attributes) and _integer_rows(*inputs[:3]) is not None


def _integer_rows(*specs: Spec | None) -> PackedRows | None:
    """The R of an IntegerLSTM, given with its scales and zero points."""
    r, scales, zeros = (spec.value if spec else None for spec in specs)
    if r is None or scales is None or zeros is None:
        return None
    steps = r.swapaxes(1, 2).astype(np.int32) - zeros[..., None]
    parts = steps, np.broadcast_to(scales[..., None], steps.shape)
    return packed_rows(Levels(*(part.reshape(-1, r.shape[1]) for part in parts)))


@coder("ms_dispatch::IntegerLSTM", "float32", when=_has_fixed_weights)
def lower_integer_lstm(
    ctx: LoweringContext, projected: Tensor, r: Tensor, *others: Tensor | None, **attributes: Any
) -> tuple[Tensor, ...]:
    rows, (directions, hidden, width) = _integer_rows(*ctx.node.input_specs[1:4]), r.shape
    assert rows is not None
    sizes, optional = (directions, width, hidden), (None, *others[2:])
    layer = Layer(op="LSTM", quantizes_state=True, **attributes)
    return _emit(ctx, layer, projected, None, rows, sizes, optional)


def _emit(
    ctx: LoweringContext,
    layer: Layer,
    x: Tensor,
    w: Tensor | PackedRows | None,
    r: Tensor | PackedRows,
    sizes: Shape,
    optional: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """One call for each direction, on views in ONNX's first layout.

    Without `w` it is an IntegerLSTM, whose `x` has been multiplied already.
    """
    b, lengths, first_h, first_c, peepholes = (*optional, *[None] * 5)[:5]
    swap = layer.batch_second
    x = ctx.dense(x.transposed(swap))
    (steps, batch, features), (directions, width, hidden) = x.shape, sizes
    lengths = lengths and _checked_lengths(ctx, lengths, steps)
    y = ctx.allocate(np.float32, (steps, directions, batch, hidden))
    firsts = (first_h, first_c) if layer.op == "LSTM" else (first_h,)
    states = [ctx.allocate(np.float32, (directions, batch, hidden)) for _ in firsts]
    for state, first in zip(states, firsts, strict=True):
        ctx.copy(first.transposed(swap) if first else ctx.constant(np.zeros((), "f")), state)

    for at, names in enumerate(layer.activation_names()):
        fields: dict[str, object] = {
            "cell": f"CELL_{layer.op}",
            "steps": steps,
            "batch": batch,
            "features": features,
            "hidden": hidden,
            "y_step": y.strides[0],
            "backwards": layer.reversals[at],
            "linear_before_reset": layer.linear_before_reset,
            "input_forget": layer.input_forget,
            "rounds_state": layer.quantizes_state,
            "clip": np.float32(layer.bound),
        }
        fields |= {role: f"APPLY_{name.upper()}" for role, name in zip(_ROLES, names, strict=False)}
        own: list[Tensor | None] = []
        for name, matrix in (("w", w), ("r", r)):
            if isinstance(matrix, PackedRows):
                fields[name] = matrix.fields
                own += (_own_rows(each, at, width) for each in tables_of(ctx, matrix))
            else:
                own += (matrix and ctx.dense(matrix).sliced(0, at, 1), None, None)
        own += (each and ctx.dense(each).sliced(0, at, 1) for each in (b, peepholes))
        h, c, *_ = (*(state.sliced(0, at, 1) for state in states), None)
        scratch = ctx.allocate(np.float32, (2 * width + (hidden if layer.quantizes_state else 0),))
        outputs = [y.sliced(1, at, 1), h, c, scratch]
        macs = steps * batch * width * (hidden if w is None else features + hidden)
        given = [x.sliced(2, at * width, width) if w is None else x, *own, lengths]
        call(ctx, "recurrent_f32", "Recurrence", fields, given, outputs, macs=macs)
    sequence = y.transposed((2, 0, 1, 3)) if layer.layout else y
    return sequence, *(state.transposed(swap) for state in states)
