"""Winograd's error stays in the windows that hold its cause, and it runs where that is so."""

import numpy as np
import pytest

from tests.support.convolutions import assert_errs_by_rounding, layer_session, reasons_for
from tests.support.models import random

PADDED = {"pads": [1, 1, 1, 1]}
FORMS = {
    "6x6 points": ((1, 20, 26, 31), (72, 20, 3, 3), PADDED),
    "4x4 points": ((1, 200, 13, 13), (136, 200, 3, 3), PADDED),
    "2x2 filters": ((1, 48, 23, 27), (24, 48, 2, 2), {"pads": [0, 0, 1, 1]}),
    "dilated": ((1, 32, 37, 41), (32, 32, 3, 3), {"dilations": [2, 3], "pads": [2] * 4}),
    "wide padding": ((2, 32, 14, 18), (32, 32, 3, 3), {"pads": [4, 3, 0, 5]}),
    "3 taps": ((2, 70, 201), (64, 70, 3), {"pads": [2, 0]}),
    "5 taps": ((1, 70, 203, 1), (90, 70, 5, 1), {}),
    "11 taps": ((1, 61, 400), (64, 61, 11), {"dilations": [5], "pads": [25, 25]}),
    "volume": ((1, 32, 3, 12, 12), (32, 32, 3, 3, 3), {"pads": [1] * 6}),
}


def middle(x):
    return (..., *(slice(size // 4, size - size // 4) for size in x.shape[2:]))


def with_outliers(size):
    def change(x):
        x.flat[np.random.default_rng(0).integers(x.size, size=3)] = size

    return change


def with_middle_scaled(inside, outside=1.0):
    def change(x):
        region = x[middle(x)] * np.float32(inside)
        x *= np.float32(outside)
        x[middle(x)] = region

    return change


def as_sparse_mask(x):
    x[...] = np.random.default_rng(0).random(x.shape) < 0.05 / x.shape[1]


DATA = {
    **{f"outliers of {size}": with_outliers(size) for size in (1e4, -1e20, 3e38, np.inf, np.nan)},
    "a blank region": with_middle_scaled(0),
    "a faint region": with_middle_scaled(1e-4),
    "tiny beside blank": with_middle_scaled(0, 1e-30),
    "all near overflow": with_middle_scaled(1e37, 1e37),
    "a sparse mask": as_sparse_mask,
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("form", FORMS)
def test_an_output_errs_only_by_its_own_window(form, data):
    x_shape, w_shape, attributes = FORMS[form]
    x, w = random(*x_shape), random(*w_shape) / 64
    DATA[data](x)
    assert_errs_by_rounding(x, w, **attributes)


@pytest.mark.parametrize("form", FORMS)
def test_patches_that_are_summed_directly_get_their_epilogue(form):
    x_shape, w_shape, attributes = FORMS[form]
    x, w = random(*x_shape), random(*w_shape)
    with_middle_scaled(0)(x)
    session = layer_session(x, w, **attributes)
    assert any("Winograd" in task.reason for task in session.explain().tasks)
    residual = random(*session.run(None, {"x": x})[0].shape)
    assert_errs_by_rounding(x, w, random(len(w)), random(len(w), seed=1), residual, **attributes)


def test_large_filters_do_not_overflow_in_the_transforms():
    x, w = random(1, 32, 20, 20) * 1e16, random(32, 32, 3, 3) * 1e20
    assert "Winograd" in reasons_for(x, w, **PADDED)
    assert_errs_by_rounding(x, w, **PADDED)


@pytest.mark.parametrize("readers", [slice(0), slice(1), slice(1, None)])
def test_a_channel_that_some_filter_ignores_does_not_hide_a_blank_region(readers):
    x, w = random(1, 32, 20, 20), random(32, 32, 3, 3)
    with_middle_scaled(0)(x)
    x[:, 5], w[:, 5] = 3, 0
    w[readers, 5] = random(32, 3, 3)[readers]
    assert "Winograd" in reasons_for(x, w, **PADDED)
    assert_errs_by_rounding(x, w, **PADDED)


def test_a_channel_in_other_units_does_not_hide_an_outlier():
    x, w = random(1, 32, 20, 20), random(32, 32, 3, 3)
    x[:, 5] *= 1e8
    w[:, 5] /= 1e8
    x[0, 9, 6, 6] = 1e6
    assert "Winograd" in reasons_for(x, w, **PADDED)
    assert_errs_by_rounding(x, w, **PADDED)


def changed(w, where, factor):
    w[where] *= factor
    return w


FILTERS = {
    "positive": np.abs,
    "one filter is negative": lambda w: changed(w, 3, -np.sign(w[3])),
    "causal": lambda w: changed(w, np.s_[:, :, 2], 0),
    "one filter lacks a tap": lambda w: changed(w, np.s_[3, :, 0, 1], 0),
    "one tap dominates": lambda w: changed(w, np.s_[:, :, 1, 1], 1e3),
    "pruned": lambda w: changed(w, random(*w.shape, seed=1) > 1.5, 0),
    "scattered faint taps": lambda w: changed(w, random(*w.shape, seed=1) > 0, 1e-6),
    "channel by channel": lambda w: changed(w, ~np.eye(32, dtype=bool), 0),
    "not finite": lambda w: changed(w, np.s_[0, 0, 0, 0], np.inf),
}


@pytest.mark.parametrize("name", FILTERS)
def test_filters_that_read_less_than_their_window_are_summed_directly(name):
    w = FILTERS[name](random(32, 32, 3, 3))
    assert "Winograd" not in reasons_for(random(1, 32, 20, 20), w, **PADDED)


def test_dead_filters_and_channels_keep_winograd():
    w = random(32, 32, 3, 3)
    w[:4], w[:, :4] = 0, 0
    w[4:8] *= 1e-12
    w[:, 4:8] *= 1e-9
    assert "Winograd" in reasons_for(random(1, 32, 20, 20), w, **PADDED)


def test_only_the_patches_round_an_outlier_are_summed_directly():
    """Within a transformed patch, an input moves the last bits of outputs that do not read it."""
    x, w = np.maximum(random(1, 32, 24, 24), 0), random(32, 32, 3, 3)
    x[0, 0, 9, 9] = 1e20
    session, nudged = layer_session(x, w, **PADDED), x.copy()
    nudged[:, :, 1::4, 1::4] += 0.5
    before, after = (session.run(None, {"x": each})[0] for each in (x, nudged))
    is_direct = (before == after)[0, :, 3::4, 3::4].all(0)
    assert np.argwhere(is_direct).tolist() == [[2, 2]]
