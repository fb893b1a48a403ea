"""The 8-bit layers without weights, on every ISA level."""

import numpy as np
import pytest

from tests.support.cases import check_op
from tests.support.quantized import BYTES, codes

TARGETS = [{"to": 3, "y_zero": -5}, {"to": 2, "y_zero": 100, "low": 100.0, "high": 200.0}]


@pytest.mark.parametrize("op", ["Add", "Mul"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((37,), (37,)),
        ((3, 91, 250), (91, 250)),
        ((3, 16), ()),
        ((2, 1, 19), (5, 1)),
        ((2, 1, 3, 1, 4), (3, 1, 2, 1)),
    ],
)
def test_arithmetic(op, target, a, b):
    inputs, scales = (codes(*a), codes(*b, dtype=np.uint8)), (0.7, -0.4 if op == "Add" else 0.02)
    check_op(f"ms_dispatch::Integer{op}", *inputs, zeros=(3, 140), scales=scales, **target)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("shape", [(0,), (31,), (5, 77), (3, 11001)])
def test_lookup(dtype, shape):
    check_op("ms_dispatch::Lookup", codes(*shape, dtype=dtype), codes(256))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("channels", [1, 16, 21, 75])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": (2, 2), "strides": (2, 2)},
        {"kernel_shape": (3, 2), "strides": (2, 3), "pads": (1, 0, 2, 1), "ceil_mode": 1},
        {"kernel_shape": (3,), "auto_pad": "SAME_UPPER"},
    ],
)
def test_pools(dtype, channels, window):
    x = codes(2, channels, *(8, 7)[: len(window["kernel_shape"])], dtype=dtype)
    check_op("ms_dispatch::IntegerMaxPool", x, **window)
    for counts_padding in (0, 1):
        attributes = {"x_zero": 9, "scale": 1.0, "count_include_pad": counts_padding, **window}
        check_op("ms_dispatch::IntegerAveragePool", x, **attributes, **TARGETS[0])


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("columns", [1, 3, 10, 21, 32, 35])
@pytest.mark.parametrize("rows", [1, 17, 321])
def test_softmax(dtype, rows, columns):
    x = codes(rows, columns, dtype=dtype)
    check_op("ms_dispatch::IntegerSoftmax", x, x_scale=0.03, steps_in_one=256.0, to=3, y_zero=-128)
