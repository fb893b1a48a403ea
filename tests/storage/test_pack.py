"""`pack` and `Packed`: where elements go, and that they come back."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import random


def up(size, block):
    return -(-size // block)


def nhwc(shape, b):
    n, c, h, w = shape
    return (n, h, w, c), lambda n, c, h, w: (n, h, w, c)


def nc1hwc0(shape, b):
    n, c, h, w = shape
    return (n, up(c, b), h, w, b), lambda n, c, h, w: (n, c // b, h, w, c % b)


def fractal_z(shape, b):
    n, c, height, width = shape

    def place(n, c, h, w):
        return (c // b * height + h) * width + w, n // 16, n % 16, c % b

    return (up(c, b) * height * width, up(n, 16), 16, b), place


def fractal_nz(shape, b):
    *batch, m, k = shape

    def place(*index):
        *batch, m, k = index
        return *batch, k // b, m // 16, m % 16, k % b

    return (*batch, up(k, b), up(m, 16), 16, b), place


def ndc1hwc0(shape, b):
    n, c, d, h, w = shape
    return (n, d, up(c, b), h, w, b), lambda n, c, d, h, w: (n, d, c // b, h, w, c % b)


def panels(shape, b):
    k, n = shape
    return (up(n, 16), k, 16), lambda k, n: (n // 16, k, n % 16)


def filter_panels(shape, b):
    n, channels, height, width = shape

    def place(n, c, h, w):
        return n // 16, (h * width + w) * channels + c, n % 16

    return (up(n, 16), height * width * channels, 16), place


IMAGES = [(2, 3, 4, 5), (17, 33, 2, 3), (16, 16, 1, 1), (1, 1, 1, 1), (0, 5, 2, 2)]
CASES = [
    *((rule, shape) for rule in (nhwc, nc1hwc0, fractal_z, filter_panels) for shape in IMAGES),
    *((fractal_nz, shape) for shape in [(5, 7), (32, 16), (2, 3, 17, 35)]),
    (ndc1hwc0, (2, 19, 3, 2, 4)),
    (panels, (7, 35)),
]


@pytest.mark.parametrize("block", [1, 5, 16])
@pytest.mark.parametrize(("rule", "shape"), CASES)
def test_each_element_is_where_the_layout_says_and_the_rest_is_zero(rule, shape, block):
    x = random(*shape)
    packed = msd.pack(x, rule.__name__, block=block)
    data_shape, place = rule(shape, block)
    want = np.zeros(data_shape, x.dtype)
    want[place(*np.indices(shape))] = x
    assert (packed.layout, packed.shape, packed.dtype) == (rule.__name__, shape, x.dtype)
    np.testing.assert_array_equal(packed.data, want, strict=True)
    np.testing.assert_array_equal(np.asarray(packed), x, strict=True)


@pytest.mark.parametrize(
    "dtype",
    [*"?bBhiqefdgFD", ">f4", "S3", "U2", "M8[s]", "O", "T", "i4,u1", ml_dtypes.bfloat16],
)
@pytest.mark.parametrize("layout", ["nhwc", "nc1hwc0", "fractal_z", "fractal_nz"])
def test_any_dtype_comes_back(layout, dtype):
    x = (np.arange(3 * 19 * 2 * 5) % 97).reshape(3, 19, 2, 5).astype(dtype)
    back = np.asarray(msd.pack(x, layout))
    assert back.dtype == x.dtype and (back == x).all()


def test_any_strides_are_read():
    x = random(4, 6, 21, 9)
    misaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for view in (x.transpose(0, 2, 3, 1), x[::-1, 1::2, :, ::-3], misaligned, x[:, :, :, :1]):
        np.testing.assert_array_equal(np.asarray(msd.pack(view, "fractal_z", 4)), view)
    spread = np.broadcast_to(x[:1, :1], x.shape)
    np.testing.assert_array_equal(np.asarray(msd.pack(spread, "nc1hwc0")), spread)


def test_packed_data_is_a_copy_that_cannot_change():
    x = random(1, 16, 1, 1)
    packed = msd.pack(x, "nhwc")
    assert not np.shares_memory(packed.data, x) and not packed.data.flags.writeable


def test_a_mask_gives_the_rank():
    packed = msd.pack(np.arange(5), "nc1hwc0", block=4, expand_dims="1011")
    assert packed.shape == (1, 5, 1, 1)
    assert packed.data.ravel().tolist() == [0, 1, 2, 3, 4, 0, 0, 0]


def test_pickling():
    x = random(2, 5, 3, 3)
    restored = pickle.loads(pickle.dumps(msd.pack(x, "nc1hwc0", block=4)))
    np.testing.assert_array_equal(np.asarray(restored), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": "nc1hw"}, "no layout 'nc1hw'.*nc1hwc0"),
        ({"layout": "nhwc"}, "nhwc.*rank 4"),
        ({"layout": "fractal_nz"}, "rank 2 or more"),
        ({"layout": "nhwc", "expand_dims": "1001"}, "one 0 for each axis"),
        ({"layout": "nhwc", "expand_dims": "NCHW"}, "0s and 1s"),
        ({"layout": "nc1hwc0", "block": 0}, "an integer from 1"),
    ],
)
def test_what_cannot_be_packed_is_refused(arguments, message):
    with pytest.raises(msd.Error, match=message):
        msd.pack(random(5), **arguments)


def test_a_users_layout():
    x = random(2, 3)
    with msd.storage.register_layout("columns", lambda x, block: x.T, lambda data, *_: data.T):
        packed = msd.pack(x, "columns")
    np.testing.assert_array_equal(packed.data, x.T)
    np.testing.assert_array_equal(np.asarray(packed), x)
    with pytest.raises(msd.Error, match="no layout"):
        msd.pack(x, "columns")


@pytest.mark.parametrize("layout", ["filter_panels", "fractal_z"])
def test_eager_ops_pack_a_packed_argument_no_further_than_once(layout, monkeypatch):
    x, w = random(1, 8, 6, 6), random(20, 8, 3, 3)
    packed = msd.pack(w, layout)
    np.testing.assert_allclose(msd.ops.conv(x, packed), msd.ops.conv(x, w), rtol=1e-5, atol=1e-5)
    monkeypatch.setattr("ms_dispatch.storage.blocked._copy", None)
    assert msd.ops.conv(random(2, 8, 9, 7), packed).shape == (2, 20, 7, 5)
