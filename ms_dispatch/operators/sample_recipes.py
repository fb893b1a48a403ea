"""The calls that `samples` makes up for the ops whose inputs must fit each other.

Sizes are odd, so that vector loops have remainders. The values are seeded, finite and moderate:
they find a wrong formula, index or stride, and leave special values to each kernel's own tests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ms_dispatch.graph import Array
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.lowering.epilogue import Activation, Epilogue
from ms_dispatch.storage import pack
from ms_dispatch.storage.code_panels import Codes, Coding

Case = tuple[tuple[Any, ...], dict[str, Any]]
Recipe = Callable[["Draw"], Iterable[Case]]

RECIPES: dict[str, Recipe] = {}


class Draw:
    """Makes seeded arrays: calling it with a shape gives one of the dtype under test."""

    def __init__(self, dtype: np.dtype[Any], rng: np.random.Generator | None = None) -> None:
        self.dtype, self._rng = dtype, rng or np.random.default_rng(0)

    def __call__(self, *shape: int) -> Array:
        if self.dtype.kind in "iu":
            # Never zero, so that it can divide.
            signs = self._rng.choice([1, -1] if self.dtype.kind == "i" else [1], shape)
            return np.asarray(self._rng.integers(1, 7, shape) * signs, self.dtype)
        values = self._rng.standard_normal(shape)
        return np.asarray(values > 0 if self.dtype.kind == "b" else values, self.dtype)

    def of(self, dtype: Any) -> Draw:
        return Draw(np.dtype(dtype), self._rng)

    def small(self, *shape: int) -> Array:
        return np.asarray(self(*shape) / 4, self.dtype)

    def positive(self, *shape: int) -> Array:
        return np.asarray(np.abs(self(*shape)) + 0.5, self.dtype)

    def indices(self, count: int, *shape: int) -> Array:
        return np.asarray(self._rng.integers(0, count, shape))


def call(*arguments: Any, **attributes: Any) -> Case:
    return arguments, attributes


def recipe(*keys: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(keys, function))
        return function

    return register


RECIPES.update(
    {
        "BitCast": lambda x: [call(x(3, 7), to=to) for to in (3, 5, 6, 13)],
        "BitShift": lambda x: [call(x(67), x(67), direction=way) for way in ("LEFT", "RIGHT")],
        "Cast": lambda x: [call(x.positive(3, 37), to=to) for to in (1, 2, 6, 7, 9, 10, 11)],
        "CastLike": lambda x: [call(x(3, 37), x.of("float64")(1))],
        "Clip": lambda x: [call(x(3, 37), 1, 3), call(x(67), None, 1), call(x(67))],
        "ConstantOfShape": lambda x: [call([3, 7], value=x(1))],
        "CumProd": lambda x: [call(x(3, 4), 1), call(x(3, 19), 0, exclusive=1, reverse=1)],
        "CumSum": lambda x: [call(x(3, 19), 1), call(x(3, 19), 0, exclusive=1, reverse=1)],
        "DepthToSpace": lambda x: [
            call(x(2, 12, 3, 5), blocksize=2, mode=m) for m in ("DCR", "CRD")
        ],
        "DFT": lambda x: [call(x(2, 16, 1)), call(x(2, 15, 2), inverse=1)],
        "Einsum": lambda x: [call(x(2, 3, 19), x(19, 5), equation="bij,jk->bki")],
        "Expand": lambda x: [call(x(3, 1), [2, 3, 19])],
        "Gather": lambda x: [call(x(5, 19), x.indices(5, 2, 3), axis=axis) for axis in (0, 1)],
        "GatherElements": lambda x: [call(x(5, 7), x.indices(5, 3, 7))],
        "GatherND": lambda x: [call(x(5, 6, 7), x.indices(5, 3, 2))],
        "GridSample": lambda x: [call(x(2, 3, 5, 7), x(2, 4, 3, 2))],
        "LRN": lambda x: [call(x(2, 5, 3, 7), size=3)],
        "Mod": lambda x: [call(x(3, 37), x(3, 37), fmod=fmod) for fmod in (0, 1)],
        "OneHot": lambda x: [call(x.indices(7, 3, 5), 7, x(2), axis=axis) for axis in (-1, 0)],
        "Pad": lambda x: [
            call(x(4, 9), [1, 2, 3, 0], mode=m) for m in ("constant", "reflect", "edge")
        ],
        "Pow": lambda x: [call(x.positive(3, 37), np.abs(x(3, 37)))],
        "Range": lambda x: [call(*(np.array(value, x.dtype) for value in (1, 40, 3)))],
        "Reshape": lambda x: [call(x(2, 3, 7), [0, -1])],
        "ReverseSequence": lambda x: [call(x(5, 3, 7), [5, 1, 3])],
        "RoiAlign": lambda x: [
            call(x(2, 3, 9, 9), x.positive(3, 4).cumsum(1), [0, 1, 1], output_width=3)
        ],
        "RotaryEmbedding": lambda x: [call(x(2, 3, 5, 8), x(9, 4), x(9, 4), x.indices(9, 2, 5))],
        "ScatterElements": lambda x: [call(x(5, 3), [[4, 0, 2], [1, 3, 0]], x(2, 3))],
        "ScatterND": lambda x: [call(x(5, 19), [[4], [1]], x(2, 19))],
        "Slice": lambda x: [call(x(7, 37), [5, 2], [0, 35], [0, 1], [-2, 1])],
        "SpaceToDepth": lambda x: [call(x(2, 3, 4, 6), blocksize=2)],
        "Split": lambda x: [call(x(3, 19), [7, 12], axis=1), call(x(7, 3), num_outputs=3)],
        "Squeeze": lambda x: [call(x(3, 1, 7, 1), [1]), call(x(1, 7))],
        "STFT": lambda x: [call(x(2, 70, 1), 7, x(16))],
        "TensorScatter": lambda x: [call(x(2, 7, 5), x(2, 3, 5), [1, 4])],
        "Tile": lambda x: [call(x(3, 7), [2, 3])],
        "TopK": lambda x: [call(x(3, 37), [5]), call(x(9, 7), [2], axis=0, largest=0)],
        "Unsqueeze": lambda x: [call(x(3, 7), [0, -1])],
        "Where": lambda x: [call(x.of(bool)(*s), x(3, 37), x(3, 37)) for s in ((3, 37), (3, 1))],
        "ms_dispatch::Complex": lambda x: [call(x(3, 7, 2))],
        "ms_dispatch::Correlate": lambda x: [call(x(131), x(7), mode=m) for m in ("valid", "full")],
        "ms_dispatch::Interp": lambda x: [call(x(3, 37), np.sort(x(9)), x(9))],
        "ms_dispatch::SearchSorted": lambda x: [
            call(np.sort(x(19)), x(3, 7), right=right) for right in (0, 1)
        ],
        "ms_dispatch::CountTrue": lambda x: [call(x(3, 37))],
        "ms_dispatch::After": lambda x: [call(x(3, 7), x(2))],
        "ms_dispatch::Append": lambda x: [call(x(3, 7), x(7)), call(x(0, 0), x(5))],
        "ms_dispatch::Load": lambda x: [call(x(3, 37), [9], -1, 30, steps=(0, -3))],
        "ms_dispatch::Require": lambda x: [call(np.array(True))],
        "ms_dispatch::Slide": lambda x: [call(x(3, 37), [9], axis=1)],
        "ms_dispatch::Store": lambda x: [call(x(3, 37), x(9), [2, 9], 1, 30, steps=(1, -3))],
        "ms_dispatch::Lookup": lambda x: [call(x(3, 37), x(256))],
    }
)


@recipe("MatMul", "MatMulInteger")
def _products(x: Draw) -> Iterator[Case]:
    for a, b in (
        ((1, 37), (37, 67)),
        ((13, 19), (19, 35)),
        ((2, 7, 19), (2, 19, 5)),
        ((19,), (19, 3)),
    ):
        yield call(x(*a), x(*b))
    yield call(x(5, 67), pack(x(67, 3), "panels"))
    yield call(x(43, 67), pack(x.small(67, 35), "panels"))


@recipe("ms_dispatch::Solve", "ms_dispatch::Cholesky")
def _positive_definite(x: Draw) -> Iterator[Case]:
    for size in (2, 3, 7):
        root = x(2, size, size)
        matrices = root @ root.mT + np.eye(size, dtype=x.dtype)
        yield call(matrices)
        yield call(matrices, x(2, size, 5))


@recipe("Gemm")
def _gemm(x: Draw) -> Iterator[Case]:
    yield call(x(13, 19), x(19, 35), x(35))
    yield call(x(19, 3), x(67, 19), x(3, 1), alpha=0.5, beta=2.0, transA=1, transB=1)
    yield call(x(5, 67), pack(x(67, 3), "panels"))


@recipe("Conv", "ConvInteger", "ms_dispatch::FusedConv", "ms_dispatch::IntegerConv")
def _convolutions(x: Draw) -> Iterator[Case]:
    yield call(x(2, 5, 9, 11), x(19, 5, 3, 3), pads=(1, 1, 1, 1))
    yield call(x(1, 19, 7, 9), x(19, 1, 3, 3), group=19, strides=(2, 2), pads=(0, 1, 1, 0))
    yield call(x(1, 19, 5, 7), x(35, 19, 1, 1))
    yield call(x(2, 6, 23), x(4, 3, 3), group=2, dilations=(2,))
    yield from _cases_of_algorithms(x)


@recipe("ms_dispatch::IntegerConvAdd")
def _convolution_with_residual(x: Draw) -> Iterator[Case]:
    rescaling = None, None, np.array([1 / 64], np.float32), None, x()
    for channels, group in ((19, 1), (1, 19)):
        w = pack(x(19, channels, 3, 3), "filter_panels")
        yield call(x(2, 19, 9, 11), w, *rescaling, x(2, 19, 7, 9), group=group, scales=(0.7, 1.3))


def _cases_of_algorithms(x: Draw) -> Iterator[Case]:
    """For the kernels that take few layers, or packed weights only. They suit ConvTranspose too."""
    yield call(x(1, 19, 15, 17), pack(x.small(19, 19, 3, 3), "filter_panels"))
    yield call(x(1, 3, 5, 37), pack(x(3, 1, 1, 33), "filter_panels"), group=3)
    yield call(x(1, 20, 5, 7), x(20, 4, 3, 3), group=5)
    yield call(x(2, 19, 5, 7), x(19, 19, 1, 1))
    filters = x.small(67, 67, 1, 1)
    yield call(x(2, 67, 5, 7), pack(filters, "filter_panels"))
    yield call(x(1, 67, 5, 7), pack(filters * (np.arange(67) < 9)[:, None, None], "filter_panels"))


@recipe("ms_dispatch::ExpandedDepthwise")
def _expanded_depthwise(x: Draw) -> Iterator[Case]:
    yield call(x(2, 5, 9, 11), x(19, 1, 3, 3), x(19), x(19), x(19, 5, 1, 1), pads=(1, 1, 1, 1))


@recipe("ConvTranspose", "ms_dispatch::FusedConvTranspose")
def _transposed_convolutions(x: Draw) -> Iterator[Case]:
    yield call(x(2, 5, 4, 7), x(5, 19, 2, 2), strides=(2, 2))
    yield call(x(1, 3, 5, 5), x(3, 7, 3, 3), strides=(2, 1), pads=(1, 0, 1, 1))
    yield from _cases_of_algorithms(x)


@recipe("AveragePool", "LpPool", "MaxPool", "ms_dispatch::IntegerMaxPool")
def _pools(x: Draw) -> Iterator[Case]:
    yield call(x(2, 19, 7, 9), kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    yield call(x(1, 3, 23), kernel_shape=(4,), strides=(3,), ceil_mode=1)


@recipe("Resize")
def _resize(x: Draw) -> Iterator[Case]:
    yield call(x(1, 3, 5, 7), None, np.array([1, 1, 2, 2], np.float32))
    if x.dtype in (np.float32, np.int8, np.uint8):
        yield call(x(1, 3, 5, 7), None, None, [1, 3, 9, 4], mode="linear")
        yield call(x(1, 9, 7, 3), None, None, [1, 4, 11, 3], mode="cubic", antialias=1)


@recipe("MaxUnpool")
def _unpool(x: Draw) -> Iterator[Case]:
    indices = 4 * np.arange(105, dtype=np.int64).reshape(1, 3, 5, 7)
    yield call(x(1, 3, 5, 7), indices, kernel_shape=(2, 2), strides=(2, 2))


@recipe("Col2Im")
def _col2im(x: Draw) -> Iterator[Case]:
    yield call(x(2, 18, 35), [5, 7], [3, 3], pads=(1, 1, 1, 1))
    yield call(x(1, 8, 5), [20], [8], strides=(3,))


@recipe("LayerNormalization", "RMSNormalization")
def _row_norms(x: Draw) -> Iterator[Case]:
    yield call(x(3, 5, 37), x(37))
    yield call(x(3, 5, 7), x(5, 7), x(5, 7), axis=1)


@recipe("BatchNormalization", "GroupNormalization", "InstanceNormalization")
def _channel_norms(x: Draw) -> Iterator[Case]:
    data, scale, bias = x(2, 6, 5, 7), x(6), x(6)
    yield call(data, scale, bias)
    yield call(data, scale, bias, num_groups=2)
    yield call(data, scale, bias, x(6), x.positive(6))


@recipe("GRU", "LSTM", "RNN")
def _recurrences(x: Draw) -> Iterator[Case]:
    hidden = 19
    for gates in (1, 3, 4):
        for count, direction in ((1, "forward"), (2, "bidirectional")):
            rows = gates * hidden
            weights = x.small(count, rows, 7), x.small(count, rows, hidden), x(count, 2 * rows)
            yield call(x(4, 3, 7), *weights, hidden_size=hidden, direction=direction)


@recipe("ms_dispatch::IntegerLSTM")
def _integer_recurrence(x: Draw) -> Iterator[Case]:
    hidden, levels = 19, x.of(np.int8)
    weights = levels(2, hidden, 4 * hidden), x.positive(2, 4 * hidden) / 64, levels(2, 1)
    yield call(x(1, 3, 8 * hidden), *weights, None, x(2, 3, hidden), direction="bidirectional")


@recipe("Attention", "ms_dispatch::FusedAttention")
def _attention(x: Draw) -> Iterator[Case]:
    q, k, v = x(2, 3, 5, 19), x(2, 3, 7, 19), x(2, 3, 7, 11)
    yield call(q, k, v, scale=0.25)
    yield call(q, k, v, is_causal=1)
    yield call(q, k.swapaxes(2, 3).copy(), v, x.of(bool)(5, 7), x(5, 7), scale=0.25, fill=-9.0)


@recipe("ms_dispatch::WindowedAttention")
def _windowed_attention(x: Draw) -> Iterator[Case]:
    yield call(
        x(4, 3, 5, 19), x(4, 3, 19, 7), x(4, 3, 7, 11), x(2, 1, 5, 7), x(3, 5, 7), scale=0.25
    )


@recipe("ms_dispatch::SoftmaxProduct")
def _softmax_product(x: Draw) -> Iterator[Case]:
    yield call(x(2, 3, 5, 19), x(2, 3, 19, 11))


_SPANS = np.array([[0, 7, 0], [2, 3, 7], [0, 1, 10]])


@recipe("ms_dispatch::TokenSpans")
def _token_spans(x: Draw) -> Iterator[Case]:
    marks = np.array([[1, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 0]], x.dtype)
    yield call(marks)
    yield call(marks, is_anchored=True)


@recipe("ms_dispatch::PackTokens")
def _pack_tokens(x: Draw) -> Iterator[Case]:
    yield call(x(3, 7, 19), _SPANS, np.array([11]))


@recipe("ms_dispatch::UnpackTokens")
def _unpack_tokens(x: Draw) -> Iterator[Case]:
    yield call(x(1, 11, 19), _SPANS, np.array([7]))


@recipe("ms_dispatch::RaggedAttention")
def _ragged_attention(x: Draw) -> Iterator[Case]:
    operands = x(1, 4, 11, 19), x(1, 2, 11, 19), x(1, 2, 11, 5), _SPANS, np.array([7])
    yield call(*operands, x.of(bool)(3, 1, 1, 7), x(4, 7, 7), scale=0.25, fill=-9.0)


@recipe("ms_dispatch::CachedAttention")
def _cached_attention(x: Draw) -> Iterator[Case]:
    for count in (1, 5):
        cache = x(2, 2, 7, 19), x(2, 2, 7, 11), x(2, 2, count, 19), x(2, 2, count, 11)
        yield call(x(2, 6, count, 19), *cache, np.array([8, 3]), scale=0.25)


@recipe("ms_dispatch::CacheJoin")
def _cache_join(x: Draw) -> Iterator[Case]:
    yield call(x(2, 3, 7, 19), x(2, 3, 2, 19), np.array([9, 4]), np.array([9]))


@recipe("QuantizeLinear")
def _quantize(x: Draw) -> Iterator[Case]:
    yield call(x(3, 37), np.array(0.05, x.dtype), np.array(3, np.int8))
    yield call(x(3, 5, 7), x.positive(5), x.of("uint8")(5))


@recipe("DequantizeLinear")
def _dequantize(x: Draw) -> Iterator[Case]:
    yield call(x(3, 37), np.array(0.05, np.float32), x())
    yield call(x(3, 5, 7), x.of("float32").positive(5), x(5))


@recipe("ms_dispatch::FusedGemm")
def _fused_gemm(x: Draw) -> Iterator[Case]:
    for activation in Activation:
        epilogue = Epilogue(activation, alpha=0.25, beta=0.75)
        yield call(x(7, 19), x(19, 35), x(35), x(35), x(7, 35), epilogue=epilogue)
    yield call(x(5, 67), pack(x(67, 3), "panels"))


@recipe("ms_dispatch::PackedMatMul")
def _packed_product(x: Draw) -> Iterator[Case]:
    """Rounding to 8 bits does not change signs."""
    weights = _weights(x.of("uint8")(35, 32), None, x(35), None, x.small(35, 2))
    for rows in (1, 13):
        coding = Coding(Codes.BYTES, 4, 64, 35, 32)
        yield call(np.sign(x(rows, 64)), *weights, coding=coding, may_round=True)


@recipe("ms_dispatch::PackedGather")
def _packed_gather(x: Draw) -> Iterator[Case]:
    table, scales = _weights(x.of("uint8")(35, 32), x.of("float32")(35, 2))
    yield call(table, x.indices(35, 3), scales, coding=Coding(Codes.BYTES, 4, 64, 35, 32))


@recipe("com.microsoft::MoE")
def _experts(x: Draw) -> Iterator[Case]:
    up, down = _weights(x.small(3, 19, 8), x.small(3, 8, 19))
    yield call(x(7, 8), x(7, 3), up, None, down, k=2)


@recipe("com.microsoft::QMoE")
def _quantized_experts(x: Draw) -> Iterator[Case]:
    layer = _weights(x.of("uint8")(3, 16, 8), x.small(3, 16), None)
    yield call(x(7, 16), x(7, 3), *layer, *layer, k=2)
    # Equal columns give equal results, which rounding to 8 bits does not change either.
    even = _weights(x.of("uint8")(3, 1, 8).repeat(16, 1), x.small(3, 1).repeat(16, 1), None)
    yield call(np.sign(x(7, 16)), x(7, 3), *even, *layer, k=2, accuracy_level=4)


def _weights(*arrays: Array | None) -> list[Any]:
    return [None if each is None else pack(each, "contiguous") for each in arrays]


@recipe("ms_dispatch::LocateTrue")
def _locate(x: Draw) -> Iterator[Case]:
    mask = x(3, 37)
    yield call(mask, np.asarray(np.count_nonzero(mask)))


@recipe("ms_dispatch::IntegerAdd", "ms_dispatch::IntegerMul")
def _integer_arithmetic(x: Draw) -> Iterator[Case]:
    yield call(
        x(3, 37), x(3, 37), zeros=(1, 2), scales=(0.5, 1.25), to=number_of(x.dtype), y_zero=9
    )


@recipe("ms_dispatch::IntegerAveragePool")
def _integer_pool(x: Draw) -> Iterator[Case]:
    yield call(x(1, 19, 6, 9), x_zero=1, scale=2.0, kernel_shape=(3, 3), to=number_of(x.dtype))


@recipe("ms_dispatch::IntegerSoftmax")
def _integer_softmax(x: Draw) -> Iterator[Case]:
    yield call(x(3, 19), x_scale=0.5, steps_in_one=100.0, to=number_of(x.dtype))


@recipe("ms_dispatch::SelectBoxes", "NonMaxSuppression")
def _boxes(x: Draw) -> Iterator[Case]:
    """The boxes lie apart, so that all are kept and no row of the result is left unwritten."""
    corners = np.arange(7, dtype=x.dtype)[None, :, None] * 2 + np.array([0, 0, 1, 1], x.dtype)
    yield call(corners, x(1, 2, 7), np.array([5]), np.array([0.5], x.dtype))


@recipe("ms_dispatch::CouplePairs")
def _couple_pairs(x: Draw) -> Iterator[Case]:
    for classes in (2, 5):
        yield call(1 / (1 + np.exp(x(37, classes * (classes - 1) // 2))), classes=classes)


@recipe("ms_dispatch::Forest")
def _forest(x: Draw) -> Iterator[Case]:
    """One tree: a test of feature 2, and two leaves."""
    nodes = np.array(
        [[2, 0, 1, 2, 1, 0, 0], [0, 0, 1, 1, 1, 0, 1], [0, 0, 2, 2, 2, 1, 1]], np.int32
    )
    tables = nodes, np.zeros(3), np.array([0], np.int32), np.array([0, 1], np.int32), np.ones(2)
    yield call(x(37, 3), *tables, targets=2, aggregate="SUM")
    yield call(x(37, 3), *_weights(*tables), targets=2, aggregate="SUM")
