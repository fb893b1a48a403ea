"""Finds the short-time Fourier transform in convolutions whose filters are windowed waves.

Audio front ends are exported that way, with N * N products for a frame that takes N * log(N).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Array, Node, Value
from ms_dispatch.opdef.rules import constant, frozen

#: Shorter filters, and lengths with other prime factors, are as fast as a matrix product.
_SHORTEST, _FACTORS = 64, (2, 3, 5, 7)
#: A window and a wave that were each rounded to float32, and then their product.
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


@rewrite("Conv", stage=Stage.NAMED)
def convolution_with_waves(g: Editor, node: Node) -> Value | None:
    """The cosines and the sines are the two halves of its filters, or it and another's."""
    x = node.inputs[0]
    if x is None or not _has_a_wave_per_bin(g, node):
        return None
    twins = [other for other in g.consumers(x) if _is_twin(g, node, other)]
    for convs in ([node], *([node, twin] for twin in twins), *([twin, node] for twin in twins)):
        filters = np.concatenate([constant(g.spec(conv.inputs[1]))[:, 0] for conv in convs])
        sign = _sign_of_sines(filters)
        if sign and not _takes_a_phase(g):
            return _replace(g, node, convs, filters[0], sign)
    return None


def _has_a_wave_per_bin(g: Editor, conv: Node) -> bool:
    """Whether the sizes are those of one, or both, of the parts of a real signal's spectrum."""
    w = g.spec(conv.inputs[1])
    if w.ndim != 3 or w.shape[1] != 1 or w.dtype != np.float32 or w.shape[2] < _SHORTEST:
        return False
    attributes, length = conv.attributes, int(w.shape[2])
    return (
        w.shape[0] in (length // 2 + 1, length + 2)
        and _is_quick_to_transform(length)
        and attributes.get("group", 1) == 1
        and all(gap == 1 for gap in attributes.get("dilations") or ())
        and attributes.get("auto_pad", "NOTSET") == "NOTSET"
        and not any(conv.inputs[2:])
        and w.value is not None
    )


def _is_quick_to_transform(length: int) -> bool:
    rest = length
    for factor in _FACTORS:
        while rest % factor == 0:
            rest //= factor
    return rest == 1 and length % 2 == 0


def _is_twin(g: Editor, conv: Node, other: Node) -> bool:
    return (
        other is not conv
        and other.op == "Conv"
        and is_fusable(other)
        and other.inputs[0] is conv.inputs[0]
        and frozen(other.attributes) == frozen(conv.attributes)
        and _has_a_wave_per_bin(g, other)
        and g.spec(other.inputs[1]).shape == g.spec(conv.inputs[1]).shape
    )


def _sign_of_sines(filters: Array) -> int:
    """1 or -1 for the cosines and then the sines of each bin, times one window. Otherwise 0."""
    count, length = filters.shape
    window = filters[0]
    if count != length + 2 or not np.isfinite(window).all():
        return 0
    angles = np.arange(length) * (2 * np.pi / length)
    steps = np.arange(count // 2, dtype=np.int32)[:, None] * np.arange(length, dtype=np.int32)
    steps %= length

    def fits(rows: Array, wave: Array) -> bool:
        errors = np.abs(rows - wave.astype(np.float32).take(steps) * window)
        return bool((errors <= _ROUNDING * np.abs(window)).all())

    cosines, sines = np.split(filters, 2)
    if not fits(cosines, np.cos(angles)):
        return 0
    return next((sign for sign in (-1, 1) if fits(sines, sign * np.sin(angles))), 0)


def _takes_a_phase(g: Editor) -> bool:
    """The last sine is all rounding errors. Their sign decides between the phases pi and -pi."""
    if _takes_a_phase not in g.memo:
        g.memo[_takes_a_phase] = any(node.op == "Atan" for node in g.nodes)
    return bool(g.memo[_takes_a_phase])


def _replace(g: Editor, node: Node, convs: list[Node], window: Array, sign: int) -> Any:
    x = node.inputs[0]
    (step,) = node.attributes.get("strides") or (1,)
    before, after = node.attributes.get("pads") or (0, 0)
    if before or after:
        x = g.add("Pad", x, [0, 0, before, 0, 0, after])
    spectra = g.add("STFT", g.add("Squeeze", x, [1]), g.constant(step, np.int64), window.copy())
    if sign > 0:
        spectra = g.add("Mul", spectra, np.array([1, -1], np.float32))
    parts = g.add("Transpose", spectra, perm=(0, 3, 2, 1))
    if len(convs) == 1:
        return g.add("Reshape", parts, list(g.spec(node.outputs[0]).shape), allowzero=1)
    results = {
        conv: g.add("Squeeze", g.add("Slice", parts, [at], [at + 1], [1]), [1])
        for at, conv in enumerate(convs)
    }
    for conv in convs:
        if conv is not node:
            g.replace(next(conv.writes()), results[conv])
    return results[node]
