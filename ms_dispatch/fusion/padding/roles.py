"""Follows integers that stand for positions and rows, from which exporters build their masks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ms_dispatch.fusion.editor import is_fusable
from ms_dispatch.fusion.padding.facts import Facts, Role
from ms_dispatch.fusion.subgraph import RESHAPES, spec_of
from ms_dispatch.graph import Dim, Node, Value, constant_of, items_of, same, same_shape
from ms_dispatch.opdef.rules import ints


def role_after(node: Node, inputs: Sequence[Facts | None], width: Dim) -> Role | None:
    """That of the node's result, in a batch whose rows have `width` positions."""
    roles = [facts.role if facts else None for facts in inputs]
    if not is_fusable(node) or not any(roles):
        return None
    if node.op == "Cast":
        is_wide = spec_of(node.outputs[0]).dtype in (np.int32, np.int64)
        return roles[0] if is_wide and roles[0] is not Role.ID else None
    if node.op in (*RESHAPES, "Expand", "Transpose"):
        return roles[0]
    if node.op == "Mul" and Role.ROW in roles:
        return Role.ROW_START if _is_size(node.inputs[1 - roles.index(Role.ROW)], width) else None
    if node.op == "Add" and set(roles) == {Role.ROW_START, Role.POSITION}:
        return Role.FLAT_INDEX
    if node.op == "Concat" and roles == [Role.ROW, Role.POSITION]:
        spec = spec_of(node.outputs[0])
        is_pair = node.attributes["axis"] in (-1, spec.ndim - 1) and same(spec.shape[-1], 2)
        return Role.COORDINATES if is_pair else None
    return None


def _is_size(value: Value | None, size: Dim) -> bool:
    spec = spec_of(value)
    is_known = constant_of(spec) is not None or items_of(spec) is not None
    return is_known and same_shape(ints(spec), (size,))


def looked_up(node: Node, inputs: Sequence[Facts | None]) -> Facts | None:
    """Where the node is `mask[rows, positions]`, which gives each token its own element."""
    if node.op not in ("Gather", "GatherND") or not is_fusable(node):
        return None
    data, index = inputs
    if data is None or index is None or data.is_changed or len(data.tokens) != 1:
        return None
    shape, batch, (token,) = spec_of(node.inputs[0]).shape, data.batch, data.tokens
    rows = batch.size if batch else 1
    if len(index.tokens) != 1 or (batch and not batch.lies_outside(token)):
        return None
    if node.op == "Gather":
        is_flat = index.role is (Role.FLAT_INDEX if batch else Role.POSITION)
        fits = is_flat and not node.attributes.get("axis") and same(shape[0], rows * token.size)
    else:
        is_whole = index.role is Role.COORDINATES and not node.attributes.get("batch_dims")
        fits = is_whole and same_shape(shape[:2], (rows, token.size))
    if not (fits and same(spec_of(node.inputs[0]).size, rows * token.size)):
        return None
    return Facts(data.cells, index.batch, index.tokens)
