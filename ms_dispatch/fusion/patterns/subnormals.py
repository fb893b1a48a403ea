"""Drops the weights that training has decayed to nothing.

Weight decay leaves unused channels full of subnormal numbers, and an x86 core takes a hundred times
as long to multiply one. Beside weights of ordinary size they move no sum by as much as 1e-30 times
an input, so they become zeros. Subnormal inputs are kept, and so are weights that are all tiny.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.fusion.rewriting import Editor, Stage, rewrite
from ms_dispatch.graph import Constant, Node, Value

#: Below this, a weight's product with an ordinary input may be subnormal too.
_NEGLIGIBLE = np.float32(2.0**-100)
_ORDINARY = 2.0**-20
#: The elements scanned at a time, so that the temporaries stay in the cache.
_CHUNK = 1 << 15


@rewrite("ms_dispatch::FusedConv", "ms_dispatch::FusedConvTranspose", stage=Stage.MERGE)
def drop_negligible_weights(g: Editor, node: Node) -> Any:
    x, *weights = node.inputs[:4]
    pruned = [value and _pruned(g, value) for value in weights]
    if all(new is old for new, old in zip(pruned, weights, strict=True)):
        return None
    return g.add(node.op, x, *pruned, *node.inputs[4:], **node.attributes)


def _pruned(g: Editor, value: Value) -> Value:
    weights = g.spec(value).constant
    if weights is None:
        return value
    pruned = weights.derive("without negligible weights", lambda: _without_negligible(weights))
    return value if pruned is None else g.constant(pruned)


def _without_negligible(weights: Constant) -> Constant | None:
    """None where there is nothing to drop."""
    array = weights.array
    flat = array.reshape(-1)
    if not any(_has_negligible(flat[at : at + _CHUNK]) for at in range(0, flat.size, _CHUNK)):
        return None
    magnitudes = np.abs(array)
    if not magnitudes.max() >= _ORDINARY:
        return None
    return Constant(np.where(magnitudes < _NEGLIGIBLE, np.float32(0), array))


def _has_negligible(chunk: np.ndarray[Any, Any]) -> bool:
    magnitudes = np.abs(chunk)
    return bool(magnitudes.min() < _NEGLIGIBLE and magnitudes[magnitudes < _NEGLIGIBLE].any())
