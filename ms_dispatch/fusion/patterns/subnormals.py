"""Drops the weights that training has decayed to nothing.

Weight decay leaves unused channels full of subnormal numbers, and an x86 core takes a hundred times
as long to multiply one. Beside weights of ordinary size they move no sum by more than 2e-30 times
an input, so they become zeros. Subnormal inputs are kept, and so are weights that are all tiny.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.fusion.rewriting import Editor, Stage, rewrite
from ms_dispatch.graph import Constant, Node, Value, constant_of

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_AFFINE = ("Add", "Mul")
#: A bias, and the two halves of a batch normalisation.
_MOST_STEPS = 3
#: Below this, a weight's product with an ordinary input may be subnormal too.
_NEGLIGIBLE = np.float32(2.0**-99)
_ORDINARY = 2.0**-20
#: The elements scanned at a time, so that the temporaries stay in the cache.
_CHUNK = 1 << 15


@rewrite(*_CONVOLUTIONS, *_AFFINE, stage=Stage.NAMED)
def drop_negligible_weights(g: Editor, node: Node) -> Any:
    """Prunes a convolution's constants, and those that scale or shift its result."""
    if not _is_or_follows_convolution(g, node, _MOST_STEPS):
        return None
    pruned = [value and _pruned(g, value) for value in node.inputs]
    if all(new is old for new, old in zip(pruned, node.inputs, strict=True)):
        return None
    return g.add(node.op, *pruned, **node.attributes)


def _is_or_follows_convolution(g: Editor, node: Node, steps: int) -> bool:
    if node.op in _CONVOLUTIONS:
        return True
    writers = filter(None, (g.producer(value, *_CONVOLUTIONS, *_AFFINE) for value in node.inputs))
    return steps > 0 and any(_is_or_follows_convolution(g, each, steps - 1) for each in writers)


def _pruned(g: Editor, value: Value) -> Value:
    weights = constant_of(g.spec(value))
    if weights is None or weights.dtype != np.float32:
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
