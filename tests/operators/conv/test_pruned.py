"""A 1x1 layer skips its idle channels and filters, where no output can tell."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.lowering.epilogue import Activation, Epilogue
from tests.support.cases import check_op, removed
from tests.support.convolutions import FUSED_CONV, assert_errs_by_rounding, layer_session
from tests.support.models import random


def pruned(filters=131, channels=77, live_filters=37, live_channels=30, faint=0.0):
    rng, w = np.random.default_rng(0), random(filters, channels, 1, 1) / 8
    w[rng.permutation(filters)[live_filters:]] *= np.float32(faint)
    w[:, rng.permutation(channels)[live_channels:]] *= np.float32(faint)
    return w


def algorithms(x, w):
    tasks = layer_session(x, w).explain().tasks
    return {task.kernel.partition("[")[0] for task in tasks if task.op != "Copy"}


@pytest.mark.parametrize("live", [(0, 0), (1, 77), (23, 5), (37, 30), (131, 19)])
@pytest.mark.parametrize("sizes", [(1, 1), (7, 9)])
def test_odd_sizes_with_an_epilogue(live, sizes):
    x, w = random(2, 77, *sizes), pruned(131, 77, *live)
    finishers = random(131), random(131, seed=1), random(2, 131, *sizes)
    epilogue = Epilogue(Activation.GELU)
    options = {"constants": (1,), "runs": "conv_pruned", "atol": 1e-5}
    check_op(FUSED_CONV, x, w, *finishers, epilogue=epilogue, **options)


@pytest.mark.parametrize("size", [1e6, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("faint", [0, 1e-32])
def test_an_idle_channel_still_counts(faint, has_bias, size):
    x, w = random(1, 77, 3, 5), pruned(faint=faint)
    x[0, np.abs(w).sum((0, 2, 3)).argmin(), 1, 2] = size
    assert_errs_by_rounding(x, w, None, random(131) if has_bias else None)


@pytest.mark.usefixtures("msd_registries")
def test_it_is_chosen_only_where_whole_channels_or_filters_are_idle():
    x = random(1, 77, 3, 5)
    assert algorithms(x, pruned()) == {"conv_pruned"}
    scattered = random(131, 77, 1, 1) * (random(131, 77, 1, 1, seed=1) > 0.8)
    for w in (scattered, pruned(live_filters=120, live_channels=70), pruned(faint=1e-9)):
        assert algorithms(x, w) == {"conv_pointwise"}
    with removed(msd.ops.conv, lambda name: name.startswith("conv_pruned")):
        assert algorithms(x, pruned()) == {"conv_pointwise"}
