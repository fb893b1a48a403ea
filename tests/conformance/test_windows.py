"""Pooling, convolution and blocked layouts."""

from tests.support.models import node
from tests.support.oracles import (
    avgpool,
    conv,
    maxpool,
    pad,
    softmax,
)
from tests.support.scenarios import check, i64, randoms, runs


def check_ceil_maxpool(opset):
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4}
    nodes = [node("MaxPool", "x", "y", ceil_mode=1, **window), node("Shape", "y", "size")]

    def oracle(x):
        return maxpool(x, 2, 2, [1] * 4), i64([1, 1, 3, 3])

    check(nodes, runs((1, 1, 5, 5)), oracle, outputs="y size", opset=opset)


def test_maxpool_ceil_opset22():
    """With ceil_mode, a window that would start in the end padding is dropped."""
    check_ceil_maxpool(22)


def test_maxpool_ceil_opset17():
    """The same window is dropped in older opsets, and a folded Shape agrees with the data."""
    check_ceil_maxpool(17)


def test_avgpool_ceil_overhang():
    """count_include_pad counts declared padding, not the overhang that ceil_mode adds."""
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    nodes = [node("AveragePool", "x", "y", ceil_mode=1, count_include_pad=1, **window)]
    feeds = runs((1, 16, 6, 6))

    def oracle(x):
        return avgpool(pad(x, [1] * 4), 3, 2, (0, 0, 1, 1))

    check(nodes, feeds, oracle)


def test_pool_same_upper_and_lower():
    """Odd padding goes at the end for SAME_UPPER and at the start for SAME_LOWER."""
    nodes = [
        node("AveragePool", "x", "y", kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
        node("MaxPool", "x", "z", kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER"),
    ]

    def oracle(x):
        return avgpool(x, 2, 1, (0, 0, 1, 1)), maxpool(x, 2, 2, (1, 1, 0, 0))

    check(nodes, runs((1, 2, 5, 5)), oracle, outputs="y z")


def test_dilated_conv_same():
    """SAME padding keeps the size of the image under a dilated convolution."""
    (w,) = randoms((2, 1, 3, 3))
    nodes = [node("Conv", "x w", "y", dilations=[2, 2], auto_pad="SAME_UPPER")]
    check(nodes, runs((1, 1, 6, 6)), lambda x: conv(x, w, [2] * 4, dilation=2), {"w": w})


def test_groups_straddle_blocks():
    """Groups of 6 input and 10 output channels do not line up with any SIMD block."""
    (w,) = randoms((40, 6, 3, 3))
    nodes = [node("Conv", "x w", "y", group=4, pads=[0, 1, 2, 0])]
    feeds = runs((2, 24, 4, 5))
    check(nodes, feeds, lambda x: conv(x, w, (0, 1, 2, 0), group=4), {"w": w})


def test_conv_every_tail_width():
    """Every remainder of the width by the vector length is computed correctly."""
    (w,) = randoms((17, 16, 3, 3))
    nodes = [node("Conv", "x w", "y", pads=[1] * 4)]
    feeds = runs(*[(1, 16, 2, width) for width in range(1, 35)])
    check(nodes, feeds, lambda x: conv(x, w, [1] * 4), {"w": w}, atol=1e-4)


def test_blocked_broadcast_over_channels():
    """A one-channel mask multiplies every channel, not only the first lane of a block."""
    u, v = randoms((16, 16, 1, 1), (1, 16, 1, 1))
    nodes = [node("Conv", "x u", "a"), node("Conv", "x v", "b"), node("Mul", "a b", "y")]
    feeds = runs((1, 16, 2, 3))
    check(nodes, feeds, lambda x: conv(x, u) * conv(x, v), {"u": u, "v": v}, atol=1e-4)


def test_padding_lanes_stay_out_of_reductions():
    """Channels that only fill a vector take no part in a softmax, a mean or a maximum."""
    (w,) = randoms((5, 3, 1, 1))
    nodes = [
        node("Conv", "x w", "c"),
        node("Softmax", "c", "a", axis=1),
        node("ReduceMean", "c", "b", axes=[1]),
        node("ArgMin", "a", "d", axis=1),
    ]

    def oracle(x):
        c = conv(x, w)
        return softmax(c, 1), c.mean(1, keepdims=True), c.argmin(1, keepdims=True)

    check(nodes, runs((2, 3, 4, 5)), oracle, {"w": w}, "a b d")


def test_flatten_after_a_conv():
    """Elements are flattened in their logical order, whatever the layout that holds them."""
    u, v = randoms((6, 2, 1, 1), (24, 3))
    nodes = [node("Conv", "x u", "c"), node("Flatten", "c", "f"), node("MatMul", "f v", "y")]
    check(nodes, runs((2, 2, 2, 2)), lambda x: conv(x, u).reshape(2, -1) @ v, {"u": u, "v": v})


def test_a_window_wider_than_the_image():
    """Most taps of every window fall in the padding."""
    (w,) = randoms((3, 1, 7, 7))
    nodes = [node("Conv", "x w", "y", group=3, pads=[3] * 4)]
    check(nodes, runs((1, 3, 2, 1)), lambda x: conv(x, w, [3] * 4, group=3), {"w": w})
