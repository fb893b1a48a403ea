"""RNN, GRU and LSTM, with their default activations or Relu."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import numpy as np

from ms_dispatch.codegen.narrow_weights import Levels, PackedRows, packed_rows, rows_of
from ms_dispatch.codegen.targets.portable.lowering import call, coder
from ms_dispatch.codegen.targets.portable.packed import tables_of
from ms_dispatch.graph import Dim, Shape, Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor

_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_ROLES = ("gate", "candidate", "exit")


def _has_plain_activations(
    *inputs: Spec | None, activations: Sequence[str] = (), **_: object
) -> bool:
    return all(name.lower() in ("sigmoid", "tanh", "relu") for name in activations or ())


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
    return _emit(ctx, op, x, *weights, r.shape, optional, attributes)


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
    return _emit(ctx, "LSTM", projected, None, rows, sizes, optional, attributes)


def _emit(
    ctx: LoweringContext,
    op: str,
    x: Tensor,
    w: Tensor | PackedRows | None,
    r: Tensor | PackedRows,
    sizes: Shape,
    optional: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
) -> tuple[Tensor, ...]:
    """One call for each direction, on views in ONNX's first layout.

    Without `w` it is an IntegerLSTM, whose `x` has been multiplied and whose state is rounded.
    """
    rounds_state, is_batch_first = w is None, attributes.get("layout", 0)
    b, lengths, first_h, first_c, peepholes = (*optional, *[None] * 5)[:5]
    swap = (1, 0, 2) if is_batch_first else (0, 1, 2)
    x = ctx.dense(x.transposed(swap))
    (steps, batch, features), (directions, width, hidden) = x.shape, sizes
    y = ctx.allocate(np.float32, (steps, directions, batch, hidden))
    states = [
        ctx.allocate(np.float32, (directions, batch, hidden)) for _ in range(1 + (op == "LSTM"))
    ]
    for state, first in zip(states, (first_h, first_c), strict=False):
        ctx.copy(first.transposed(swap) if first else ctx.constant(np.zeros((), "f")), state)

    count = len(_DEFAULTS[op])
    names = attributes.get("activations") or _DEFAULTS[op] * int(directions)
    for at in range(int(directions)):
        fields: dict[str, object] = {
            "cell": f"CELL_{op}",
            "steps": steps,
            "batch": batch,
            "features": features,
            "hidden": hidden,
            "y_step": y.strides[0],
            "backwards": at == 1 or attributes.get("direction") == "reverse",
            "linear_before_reset": attributes.get("linear_before_reset", 0),
            "input_forget": attributes.get("input_forget", 0),
            "rounds_state": rounds_state,
            "clip": np.float32(attributes.get("clip") or inf),
        }
        chosen = names[at * count : (at + 1) * count]
        fields |= {
            role: f"APPLY_{name.upper()}" for role, name in zip(_ROLES, chosen, strict=False)
        }
        own: list[Tensor | None] = []
        for name, matrix in (("w", w), ("r", r)):
            if isinstance(matrix, PackedRows):
                fields[name] = matrix.fields
                own += (_own_rows(each, at, width) for each in tables_of(ctx, matrix))
            else:
                own += (matrix and ctx.dense(matrix).sliced(0, at, 1), None, None)
        own += (each and ctx.dense(each).sliced(0, at, 1) for each in (b, peepholes))
        h, c, *_ = (*(state.sliced(0, at, 1) for state in states), None)
        outputs = [
            y.sliced(1, at, 1),
            h,
            c,
            ctx.allocate(np.float32, (2 * width + hidden * rounds_state,)),
        ]
        macs = steps * batch * width * (hidden if w is None else features + hidden)
        given = [
            x.sliced(2, at * width, width) if w is None else x,
            *own,
            lengths and ctx.dense(lengths),
        ]
        call(ctx, "recurrent_f32", "Recurrence", fields, given, outputs, macs=macs)
    sequence = y.transposed((2, 0, 1, 3)) if is_batch_first else y
    return sequence, *(state.transposed(swap) for state in states)
