import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.fusing import assert_routes_agree, kernels
from tests.support.models import model, node, random


def waves(length, sign=-1):
    """The windowed cosines and sines of a real signal's spectrum, as filters."""
    angles = np.outer(np.arange(length // 2 + 1), np.arange(length)) * (2 * np.pi / length)
    parts = np.float32([np.cos(angles), sign * np.sin(angles)])
    return (parts * np.hanning(length).astype(np.float32))[:, :, None]


def kernels_of(nodes, constants, outputs="y"):
    source = model(nodes, {"x": (np.float32, ["batch", 1, "samples"])}, constants, outputs)
    feeds = [{"x": random(2, 1, 2000)}, {"x": random(1, 1, 777)}, {"x": random(0, 1, 900)}]
    return kernels(assert_routes_agree(source, *feeds, atol=2e-5), feeds[0])


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("length", "pads"), [(256, [0, 0]), (400, [200, 100]), (70, [0, 3])])
def test_one_convolution_with_both_parts(length, pads, sign):
    nodes = [node("Conv", "x w", "y", strides=[100], pads=pads)]
    found = kernels_of(nodes, {"w": np.concatenate(waves(length, sign))})
    assert "stft" in found and not any("conv" in name for name in found)


@pytest.mark.parametrize("order", [1, -1])
def test_a_convolution_for_each_part(order):
    cosines, sines = waves(128)
    nodes = [node("Conv", "x c", "y", strides=[50]), node("Conv", "x s", "z", strides=[50])]
    found = kernels_of(nodes[::order], {"c": cosines, "s": sines}, "y z")
    assert found.count("stft") == 1 and not any("conv" in name for name in found)


def test_parts_of_different_frames_stay_convolutions():
    cosines, sines = waves(128)
    nodes = [node("Conv", "x c", "y", strides=[50]), node("Conv", "x s", "z", strides=[51])]
    assert "stft" not in kernels_of(nodes, {"c": cosines, "s": sines}, "y z")


@pytest.mark.parametrize("row", [0, 5, 64, 65, 129])
def test_filters_that_were_trained_further_stay_a_convolution(row):
    w = np.concatenate(waves(128))
    w[row, 0, 60] += 2e-6
    assert "stft" not in kernels_of([node("Conv", "x w", "y", strides=[50])], {"w": w})


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Conv", "x w", "y", strides=[50], dilations=[2])],
        [node("Conv", "x w", "y", strides=[50], auto_pad="SAME_UPPER")],
        [node("Conv", "x w b", "y", strides=[50])],
        [node("Conv", "x w", "parts", strides=[50]), node("Atan", "parts", "y")],
    ],
)
def test_look_alikes_stay_a_convolution(nodes):
    assert "stft" not in kernels_of(nodes, {"w": np.concatenate(waves(128)), "b": random(130)})


def test_a_target_without_the_transform_keeps_the_convolution(tmp_path):
    nodes = [node("Conv", "x w", "y", strides=[50])]
    source = model(nodes, {"x": random(1, 1, 200)}, {"w": np.concatenate(waves(64))})
    msd.export_c(source, tmp_path, name="net")
    assert "conv" in (tmp_path / "net.c").read_text().lower()
