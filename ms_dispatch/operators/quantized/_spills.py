"""Makes int8 panels narrow, so that x86 without VNNI can multiply them as bytes, exactly.

Its byte product adds two products in 16 bits, which saturates unless the positive weights among
them sum to at most 128, and so do the magnitudes of the negative ones. Where that holds for the
pairs of two quads together, their results can be added in 16 bits too, which saves a sixth more.

Trained weights break these bounds in few places. There, part of a quad is taken out of its panel
as a spill, which the kernel adds afterwards.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array, Constant
from ms_dispatch.storage.memory import aligned_zeros
from ms_dispatch.storage.weights import in_layout

_QUAD_BYTES = 64
_LARGEST_SUM = 128
#: So the temporaries stay in the cache.
_GROUPS_AT_ONCE = 1024
#: With more spills, as a share of all quads, it is quicker for the kernel to narrow activations.
_MAX_SPILLS, _MAX_SPILLS_FOR_PAIRS = 0.04, 0.04
#: `Spill` in csrc/kernels/quantized/conv_int8.c.
_SPILL = np.dtype([("weights", np.int8, _QUAD_BYTES), ("run", np.int32), ("quad", np.int32)])


class Narrowed(NamedTuple):
    #: Of how many quads in a row the products can be added in 16 bits: 0, 1 or 2.
    quads: int
    #: The panels without their spills, the spills, and where those of each panel start. Empty
    #: where the panels serve as they are: they cache this, and naming them would make a cycle.
    tables: tuple[Constant, ...] = ()


def narrowed(panels: Constant, runs: int) -> Narrowed:
    """The best form of `panels`, [group, panel, quad, 16, 4], with quads in `runs` equal runs."""
    quads, *tables = in_layout(
        panels, "byte_panels with spills", partial(_narrow, panels, runs)
    ).values()
    return Narrowed(int(quads.array), tuple(tables))


def _narrow(panels: Constant, runs: int) -> dict[str, Array]:
    quads = panels.array.reshape(-1, _QUAD_BYTES)
    groups, count, depth = panels.shape[:3]
    places = _too_large(quads, 1)
    if len(places) > _MAX_SPILLS * len(quads):
        return {"quads": np.array(0)}
    narrow = aligned_zeros(quads.shape, quads.dtype)
    narrow[...] = quads
    weights = quads[places] // 2
    narrow[places] -= weights

    together = 1
    if depth // runs % 2 == 0:
        seconds = 2 * _too_large(narrow, 2) + 1
        if len(seconds) <= _MAX_SPILLS_FOR_PAIRS * len(quads):
            together = 2
            places, weights = np.append(places, seconds), np.vstack([weights, narrow[seconds]])
            narrow[seconds] = 0
    if not len(places):
        return {"quads": np.array(together)}

    order = np.argsort(places)
    places, spills = places[order], np.empty(len(places), _SPILL)
    spills["weights"] = weights[order]
    spills["run"], spills["quad"] = np.divmod(places % depth, depth // runs)
    starts = np.searchsorted(places, np.arange(groups * count + 1) * depth).astype(np.int32)
    panels.release(partial(_with_spills, narrow, places, spills["weights"]))
    tables = {"panels": narrow.reshape(panels.shape), "spills": spills.view(np.int32)}
    return {"quads": np.array(together), **tables, "starts": starts}


def _too_large(quads: Array, together: int) -> Array:
    """The numbers of the groups of `together` quads whose products cannot be added in words."""
    pairs = quads.view(np.int16).reshape(-1, together, _QUAD_BYTES // 2)
    is_too_large = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _GROUPS_AT_ONCE):
        words = pairs[start : start + _GROUPS_AT_ONCE].swapaxes(0, 1).copy()
        first, second = words << 8 >> 8, words >> 8
        totals = (first + second).sum(0, np.int16)
        magnitudes = (np.abs(first) + np.abs(second)).sum(0, np.int16)
        # Their sum is twice that of the weights of the prevailing sign.
        places = np.flatnonzero(magnitudes + np.abs(totals) > 2 * _LARGEST_SUM)
        is_too_large[start + places // pairs.shape[2]] = True
    return np.flatnonzero(is_too_large)


def _with_spills(narrow: Array, places: Array, spills: Array) -> Array:
    whole = narrow.copy()
    np.add.at(whole, places, spills)
    return whole
