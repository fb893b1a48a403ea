import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.layouts import check_strided
from tests.support.models import assert_same, model, node, open_session, random

CHANNELS_LAST = (0, 2, 3, 1)
CLOSE = {"rtol": 1e-5, "atol": 3e-6}


def scale_and_bias(*shape):
    return random(*shape, seed=1), random(*shape, seed=2)


@pytest.mark.parametrize("length", [1, 3, 16, 47, 384, 5000])
def test_rows_of_every_tail(length):
    x, (scale, bias) = random(7, length), scale_and_bias(length)
    for parameters in ((), (scale,), (None, bias), (scale, bias)):
        check_op("LayerNormalization", x, *parameters, threads=(1,), **CLOSE)
    check_op("RMSNormalization", x, scale, epsilon=0.1, **CLOSE)


def test_layer_norm_gives_its_statistics():
    x = random(2, 3, 4, 5)
    _, mean, inverse = check_op("LayerNormalization", x, random(5), axis=2, num_outputs=3, **CLOSE)
    np.testing.assert_allclose(mean, x.mean((2, 3), keepdims=True), atol=1e-6)
    np.testing.assert_allclose(inverse**-2, x.var((2, 3), keepdims=True) + 1e-5, rtol=1e-5)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)])
@pytest.mark.parametrize("axis", [1, 2])
def test_row_norms_take_any_strides(order, axis):
    x = random(2, 19, 150)
    scale, bias = scale_and_bias(*x.shape[axis:])
    check_strided("LayerNormalization", x, scale, bias, order=order, axis=axis, **CLOSE)
    check_strided("RMSNormalization", x, scale, order=order, axis=axis, **CLOSE)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), CHANNELS_LAST])
def test_a_large_offset_does_not_cancel_the_variance(order):
    x = random(1, 6, 20, 23) + np.float32(30000.7)
    x[:, 4:] = 777.7
    check_strided("GroupNormalization", x, *scale_and_bias(6), order=order, num_groups=3, atol=2e-5)
    check_strided("LayerNormalization", x, *scale_and_bias(23), order=order, atol=2e-5)


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (6, 2), (34, 17), (35, 5), (48, 48)])
def test_groups_that_straddle_vectors(channels, groups):
    x, parameters = random(2, channels, 13, 11), scale_and_bias(channels)
    check_op("GroupNormalization", x, *parameters, num_groups=groups, **CLOSE)
    check_strided(
        "GroupNormalization", x, *parameters, order=CHANNELS_LAST, num_groups=groups, **CLOSE
    )


def test_threads_share_large_inputs():
    x, parameters = random(3, 37, 30, 40), scale_and_bias(37)
    check_op("InstanceNormalization", x, *parameters, **CLOSE)
    check_strided("InstanceNormalization", x, *parameters, order=CHANNELS_LAST, **CLOSE)
    check_op("LayerNormalization", x, random(40), **CLOSE)


def test_nan_spoils_its_own_row_alone():
    x = random(3, 21)
    x[1, 20] = np.nan
    assert np.isnan(check_op("LayerNormalization", x)).all(1).tolist() == [False, True, False]


COMPOSITES = [
    ("LayerNormalization", [(3, 1, 5), (5,)], {}),
    ("LayerNormalization", [(4, 5), (4, 5)], {"axis": 2}),
    ("RMSNormalization", [(3, 1, 5)], {}),
    ("GroupNormalization", [(3,), (3,)], {"num_groups": 1}),
    ("InstanceNormalization", [(3,), (3,)], {}),
    ("BatchNormalization", [(3,)] * 4, {}),
    ("LpNormalization", [], {"p": 1, "axis": 1}),
    ("MeanVarianceNormalization", [], {"axes": [0, -1]}),
    ("LRN", [], {"size": 2, "alpha": 0.5}),
]


@pytest.mark.parametrize(("key", "shapes", "attributes"), COMPOSITES)
@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float16", 2e-3), ("float32", 1e-5), ("float64", 1e-12)]
)
def test_every_float_type_runs_natively(key, shapes, attributes, dtype, rtol):
    feeds = {"x": random(2, 3, 4, 5, dtype=dtype)}
    feeds |= {f"p{at}": 0.5 + abs(random(*s, dtype=dtype, seed=at)) for at, s in enumerate(shapes)}
    net, results = model([node(key, list(feeds), "y", **attributes)], feeds, opset=29), []
    for place in ("cpu", "reference"):
        with msd.use(place):
            results.append(open_session(net).run(None, feeds))
    assert_same(*results, rtol, rtol)


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_a_response_window_far_wider_than_the_channels_covers_them_all(place):
    feeds, size = {"x": random(2, 3, 4)}, 2**31
    with msd.use(place):
        session = open_session(model([node("LRN", "x", "y", size=size, alpha=float(size))], feeds))
    want = feeds["x"] / (1 + (feeds["x"] ** 2).sum(1, keepdims=True)) ** 0.75
    assert_same(session.run(None, feeds), [want])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: msd.ops.layer_normalization(x, random(4)), "broadcast"),
        (lambda x: msd.ops.layer_normalization(x[0], x), "parameter"),
        (lambda x: msd.ops.instance_normalization(x, random(2), random(3)), "each channel"),
        (
            lambda x: msd.ops.group_normalization(x, *scale_and_bias(3), num_groups=2),
            "equal groups",
        ),
        (lambda x: msd.ops.lp_normalization(x, p=3), "1 or 2"),
    ],
)
def test_parameters_that_do_not_fit_are_errors(call, message):
    with pytest.raises(msd.Error, match=message):
        call(random(2, 3, 5))
