"""The keys of the weight store, and its file."""

import numpy as np

from ms_dispatch.graph import Constant
from ms_dispatch.storage.weights import WeightStore, in_layout


def key_of(constant):
    return WeightStore().buffer(constant).weight


def split(weights, tag=None):
    parts = {"codes": np.arange(5, dtype=np.uint8), "scales": np.ones(1), "zeros": np.zeros((0, 2))}
    return in_layout(weights, "blocks", lambda: parts, tag)


def test_the_parts_of_a_layout_are_made_once_and_keyed_by_their_source():
    weights, other = Constant(np.ones(5)), Constant(np.ones(5))
    parts, source = split(weights), key_of(weights).source
    assert split(weights) is parts and key_of(other).source != source
    assert [key_of(x) for x in parts.values()] == [(source, "blocks", name) for name in parts]
    assert key_of(split(parts["codes"])["scales"]) == (source, "blocks/codes/blocks", "scales")


def test_layouts_that_are_spelled_alike_get_different_keys():
    weights = Constant(np.ones(5))
    assert len({key_of(split(weights, tag)["codes"]) for tag in range(3)}) == 3
