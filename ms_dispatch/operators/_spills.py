"""Makes int8 panels narrow, so that x86 without VNNI can multiply them as bytes, exactly.

Its byte product adds two products in 16 bits, which saturates unless the two weights sum to at
most 128 in magnitude. Trained weights have few larger pairs. A quad that holds one is halved: one
half stays in its panel, and the other is a spill, which the kernel adds afterwards.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ms_dispatch.graph import Constant
from ms_dispatch.operators.definition import Array, Lowering
from ms_dispatch.program import Tensor
from ms_dispatch.storage.memory import aligned_zeros

_QUAD_BYTES = 64
_LARGEST_PAIR = 128
#: With more spills than this share of the quads, multiplying words is as fast.
_MOST_SPILLS = 0.3
#: `Spill` in csrc/kernels/conv_int8.c.
_SPILL = np.dtype([("weights", np.int8, _QUAD_BYTES), ("run", np.int32), ("quad", np.int32)])


def narrowed(task: Lowering, panels: Tensor, runs: int) -> list[Tensor] | None:
    """Narrow panels, and then, if there are spills, those and where each panel's start.

    `panels` is a whole constant, [group, panel, quad, 16, 4], whose quads form `runs` equal runs.
    None means that it has too many large pairs.
    """
    original = panels.buffer.constant
    assert original is not None
    forms = original.derive("narrow", partial(_narrow_forms, original, runs))
    return None if forms is None else [task.constant(form) for form in forms]


def _narrow_forms(panels: Constant, runs: int) -> list[Constant] | None:
    quads = panels.array.reshape(-1, _QUAD_BYTES)
    large = _quads_with_large_pairs(quads)
    if not len(large):
        return [panels]
    if len(large) > _MOST_SPILLS * len(quads):
        return None
    groups, count, depth = panels.shape[:3]
    spills = np.empty(len(large), _SPILL)
    spills["weights"] = quads[large] // 2
    spills["run"], spills["quad"] = np.divmod(large % depth, depth // runs)
    starts = np.searchsorted(large, np.arange(groups * count + 1) * depth).astype(np.int32)
    narrow = aligned_zeros(quads.shape, quads.dtype)
    narrow[...] = quads
    narrow[large] -= spills["weights"]
    panels.release(partial(_with_spills, narrow, large, spills["weights"]))
    return [Constant(x) for x in (narrow.reshape(panels.shape), spills.view(np.int32), starts)]


def _quads_with_large_pairs(quads: Array) -> Array:
    pairs = quads.view(np.int16)
    sums = (pairs << 8 >> 8) + (pairs >> 8)
    return np.flatnonzero((np.abs(sums) > _LARGEST_PAIR).any(1))


def _with_spills(narrow: Array, places: Array, spills: Array) -> Array:
    whole = narrow.copy()
    whole[places] += spills
    return whole
