"""Resize: the native kernels against the reference, and that against onnxruntime."""

import numpy as np
import pytest

from ms_dispatch import operators
from ms_dispatch.errors import ShapeError
from tests.support.cases import check_op
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    random,
    run_onnxruntime,
)

COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SAMPLINGS = [{"mode": "linear"}, *({"nearest_mode": rounding} for rounding in ROUNDINGS)]


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("size", [(12, 16), (4, 5), (1, 300)])
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_sizes(coordinates, sampling, size):
    x, sizes = random(2, 3, 6, 8), np.array([2, 3, *size])
    attributes = {"coordinate_transformation_mode": coordinates, **sampling}
    y = check_op("Resize", x, None, None, sizes, constants=(3,), **attributes)
    net = model([node("Resize", "x _ _ sizes", "y", **attributes)], {"x": x}, {"sizes": sizes})
    assert_same([y], run_onnxruntime(net, {"x": x}))


@pytest.mark.parametrize("scales", [(1, 1, 1.7, 0.6), (1, 2, 1.5, 1), (2, 1, 1, 3), (2, 0.7, 3, 2)])
@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
@pytest.mark.parametrize("coordinates", [*COORDINATES, "tf_half_pixel_for_nn"])
def test_scales_on_any_axes(coordinates, sampling, scales):
    attributes = {"coordinate_transformation_mode": coordinates, **sampling}
    check_op("Resize", random(2, 5, 7, 19), None, floats(*scales), constants=(2,), **attributes)


@pytest.mark.parametrize("scales", [(1, 1, 1.7, 0.3), (1, 0.5, 0.15, 15)])
@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "filtering",
    [
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "antialias": 1},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    ],
)
def test_filters(filtering, coordinates, scales):
    attributes = {"coordinate_transformation_mode": coordinates, **filtering}
    x = random(2, 5, 7, 19)
    check_op("Resize", x, None, floats(*scales), constants=(2,), atol=1e-5, **attributes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("sizes", [(2, 31, 45, 3), (2, 9, 13, 3), (1, 40, 7, 5), (2, 19, 300, 3)])
@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_bytes_are_those_of_the_reference(mode, antialias, sizes, dtype):
    x = np.random.default_rng(0).integers(0, 256, (2, 19, 23, 3), np.uint8).view(dtype)
    sizes = np.array(sizes)
    check_op("Resize", x, None, None, sizes, constants=(3,), mode=mode, antialias=antialias)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
@pytest.mark.parametrize(("antialias", "want"), [(0, [0, 1, 5, 7]), (1, [0, 2, 5, 7])])
def test_integers_are_rounded_as_in_onnxruntime(antialias, want, dtype):
    x, sizes = np.array([[[[0, 7]]]], dtype), np.array([1, 1, 1, 4])
    resize = node("Resize", "x _ _ sizes", "y", mode="linear", antialias=antialias)
    net = model([resize], {"x": x}, {"sizes": sizes})
    assert_matches_onnxruntime(net, {"x": x})
    assert run_onnxruntime(net, {"x": x})[0].ravel().tolist() == want


@pytest.mark.parametrize("level", [np.uint8(255), np.uint8(77), np.int8(-128), np.int8(-3)])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_flat_image_of_bytes_stays_flat(mode, level):
    x, sizes = np.full((1, 2, 37, 11), level), np.array([1, 2, 10, 47])
    y = check_op("Resize", x, None, None, sizes, constants=(3,), mode=mode, antialias=1)
    assert (y == level).all()


@pytest.mark.parametrize("outputs", [0, 1, 3])
def test_a_filter_of_thousands_of_taps(outputs):
    x, sizes = random(40, 5000), np.array([40, outputs])
    check_op("Resize", x, None, None, sizes, constants=(3,), mode="cubic", antialias=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.bool_, np.complex128])
def test_nearest_takes_any_type(dtype):
    x = np.abs(random(1, 2, 5, 6) * 9).astype(int).astype(dtype)
    y = check_op("Resize", x, None, floats(1, 1, 2, 3), constants=(2,))
    np.testing.assert_array_equal(y, x.repeat(2, 2).repeat(3, 3))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_channels_stay_last_at_every_size(mode):
    nodes = [node("Conv", "x w", "c"), node("Resize", "c _ scales", "y", mode=mode)]
    constants = {"w": random(21, 3, 1, 1), "scales": floats(1, 1, 2, 1.5)}
    net = model(nodes, {"x": (np.float32, [1, 3, "h", "w"])}, constants)
    assert_matches_onnxruntime(net, *({"x": random(1, 3, *s)} for s in [(9, 7), (1, 1), (20, 190)]))


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "antialias": 1},
        {"mode": "linear", "antialias": 1},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_smaller"},
        {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"},
    ],
)
def test_other_modes(attributes):
    x, constants = random(1, 2, 9, 12), {"roi": floats(0.2, -0.1, 1.3, 0.7), "n": np.array([6, 17])}
    resize = node("Resize", "x roi _ n", "y", axes=[2, 3], **attributes)
    assert_matches_onnxruntime(model([resize], {"x": x}, constants), {"x": x})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "scales"),
    [
        ("Resize", 10, (1, 1, 0.6, 2.5)),
        ("Upsample", 9, (1, 1, 1.5, 3)),
        ("Upsample", 7, (1, 1, 2, 2)),
    ],
)
def test_older_versions(op, opset, scales, mode):
    x = random(1, 2, 7, 5)
    if opset == 7:
        old = node(op, "x", "y", mode=mode, scales=floats(*scales).tolist())
    else:
        old = node(op, "x scales", "y", mode=mode)
    net = model([old], {"x": x}, {"scales": floats(*scales)}, opset=opset)
    assert_matches_onnxruntime(net, {"x": x})


def test_an_infinity_stays_one():
    x, sizes = floats(1, np.inf, 3).reshape(1, 1, 3), np.array([1, 1, 5])
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    y = check_op("Resize", x, None, None, sizes, constants=(3,), **attributes)
    assert y.ravel().tolist() == [1, np.inf, np.inf, np.inf, 3]


@pytest.mark.parametrize(
    ("scales", "sizes", "message"),
    [
        (None, None, "either"),
        (floats(1, 2), np.array([2, 4]), "not both"),
        (floats(2), None, "as many"),
        (floats(1, -2), None, "positive"),
        (None, np.array([2, -1]), "cannot be resized"),
    ],
)
def test_what_does_not_fit_is_refused(scales, sizes, message):
    with pytest.raises(ShapeError, match=message):
        operators.load("Resize")(random(2, 2), None, scales, sizes)
