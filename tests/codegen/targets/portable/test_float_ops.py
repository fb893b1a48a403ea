"""The portable kernels and loops give onnxruntime's answers."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import run_exported, run_selftest, side_by_side
from tests.support.models import assert_same, graph, model, node, random, run_onnxruntime


def one(op, *inputs, fed=1, outputs="y", **attributes):
    """A model of one node, whose first `fed` inputs are given at run time."""
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    names = [f"x{at}" if x is not None else "" for at, x in enumerate(inputs)]
    feed = {name: x for name, x in arrays.items() if int(name[1:]) < fed}
    constants = {name: x for name, x in arrays.items() if name not in feed}
    return model([node(op, names, outputs, **attributes)], feed, constants, outputs), feed


def recurrent(op, gates, directions=1, *more, **attributes):
    weights = [random(directions, gates * 5, size) / 2 for size in (3, 5)]
    inputs = random(4, 2, 3), *weights, random(directions, 10 * gates), *more
    outputs = "y h c" if op == "LSTM" else "y h"
    return one(op, *inputs, outputs=outputs, hidden_size=5, **attributes)


IMAGE, ROWS, STATE = random(2, 6, 7, 5), random(3, 4, 5), random(2, 2, 5)
WHOLE = (ROWS * 9).astype(np.int64)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
GROWTH = np.float32([1, 1, 2, 1.5])

CASES = {
    "conv": one("Conv", IMAGE, random(5, 6, 3, 2), random(5), **WINDOW),
    "conv_grouped": one("Conv", IMAGE, random(4, 3, 2, 2), group=2, dilations=[2, 3], fed=2),
    "conv_in_padding": one("Conv", IMAGE, random(2, 6, 1, 1), pads=[2, 2, 2, 2]),
    "depthwise": one("Conv", IMAGE, random(6, 1, 3, 3), random(6), group=6, pads=[1] * 4),
    "conv_signal": one("Conv", ROWS, random(2, 4, 3), auto_pad="SAME_UPPER"),
    "conv_transpose": one("ConvTranspose", IMAGE, random(6, 2, 3, 2), random(4), group=2, **WINDOW),
    "max_pool": one("MaxPool", IMAGE, ceil_mode=1, **WINDOW),
    "average_pool": one("AveragePool", IMAGE, count_include_pad=1, ceil_mode=1, **WINDOW),
    "global_pool": one("GlobalAveragePool", IMAGE),
    "matmul": one("MatMul", ROWS, random(5, 7)),
    "matmul_batched": one("MatMul", random(2, 1, 3, 4), ROWS, fed=2),
    "matmul_vectors": one("MatMul", random(4), ROWS, fed=2),
    "gemm": one(
        "Gemm", random(5, 3), random(4, 5), random(4), transA=1, transB=1, alpha=0.5, beta=2.0
    ),
    "softmax": one("Softmax", ROWS * 50, axis=1),
    "log_softmax": one("LogSoftmax", ROWS),
    "softmax_of_one": one("Softmax", random(3, 1)),
    "layer_norm": one("LayerNormalization", ROWS, random(4, 5), random(5), axis=1, outputs="y m d"),
    "instance_norm": one("InstanceNormalization", IMAGE, random(6), random(6, seed=1)),
    "group_norm": one("GroupNormalization", IMAGE, random(6), random(6, seed=1), num_groups=2),
    "batch_norm": one("BatchNormalization", IMAGE, *[random(6)] * 3, abs(random(6))),
    "mean": one("ReduceMean", IMAGE, [0, 2], keepdims=0),
    "sum_of_integers": one("ReduceSum", WHOLE, [1]),
    "maximum": one("ReduceMax", ROWS),
    "product": one("ReduceProd", ROWS, [-1]),
    "length": one("ReduceL2", ROWS, [0]),
    "log_sum_exp": one("ReduceLogSumExp", ROWS * 100, [1]),
    "arg_max": one("ArgMax", WHOLE.astype(np.float32), axis=1),
    "arg_min": one("ArgMin", WHOLE.astype(np.int32) // 8, axis=2, select_last_index=1, keepdims=0),
    "top_k": one("TopK", WHOLE.astype(np.float32), [3], axis=1, outputs="y i"),
    "bottom_k": one("TopK", WHOLE, [2], largest=0, outputs="y i"),
    "cumulative": one("CumSum", ROWS, 1, exclusive=1, reverse=1),
    "gather": one("Gather", ROWS, [[0, -1], [2, 2]], axis=1, fed=2),
    "gather_elements": one("GatherElements", ROWS, WHOLE[:2] % 5 - 2, axis=2, fed=2),
    "gather_nd": one("GatherND", IMAGE, [[[1, -2]], [[5, 0]]], batch_dims=1, fed=2),
    "scatter_elements": one("ScatterElements", ROWS, WHOLE[:2] % 5 - 2, -ROWS[:2], axis=2, fed=3),
    "scatter_maximum": one("ScatterElements", ROWS, WHOLE % 3, -ROWS, reduction="max", fed=2),
    "scatter_nd": one("ScatterND", IMAGE, [[[1, -2]], [[0, 5]]], random(2, 1, 7, 5), fed=2),
    "scatter_sum": one("ScatterND", WHOLE, [[1], [1]], WHOLE[:2], reduction="add"),
    "one_hot": one("OneHot", WHOLE[0] // 2, 6, np.float32([-1, 3]), axis=1),
    "trilu": one("Trilu", ROWS, 1, upper=0),
    "stft": one("STFT", random(2, 40, 1), 7, random(16) / 4, 16),
    "stft_of_odd_factors": one("STFT", random(1, 50, 2) / 4, 9, None, 20, onesided=0),
    "nearest": one("Resize", IMAGE, None, GROWTH),
    "linear": one("Resize", IMAGE, None, GROWTH, mode="linear"),
    "cubic": one("Resize", IMAGE, None, None, [2, 6, 4, 9], mode="cubic"),
    "pad": one("Pad", ROWS, [0, 2, 1, 0, 1, 3], mode="reflect"),
    "concat": one("Concat", ROWS, random(3, 2, 5), axis=1),
    "slice": one("Slice", ROWS, [3], [0], [2], [-2]),
    "transpose": one("Transpose", ROWS, perm=[2, 0, 1]),
    "identity": one("Identity", ROWS),
    "empty": one("Relu", random(0, 3)),
    "gelu": one("Gelu", ROWS),
    "where": one("Where", ROWS > 0, ROWS, random(5), fed=2),
    "division": one("Div", WHOLE, np.int64(-3)),
    "halves": one("Add", ROWS.astype(np.float16), np.float16(0.3)),
    "rnn": recurrent("RNN", 1, activations=["Relu"], direction="reverse"),
    "gru": recurrent("GRU", 3, 1, np.int32([4, 2])),
    "gru_linear": recurrent("GRU", 3, linear_before_reset=1, clip=0.8),
    "lstm": recurrent(
        "LSTM", 4, 2, None, STATE, STATE / 2, random(2, 15), direction="bidirectional"
    ),
}


@pytest.mark.parametrize("core", [None, "m4", pytest.param("m55", marks=pytest.mark.slow)])
def test_ops(tmp_path, core):
    source, feed = side_by_side(CASES)
    msd.export_c(source, tmp_path, target="cortex-m" if core else "portable")
    want = [(name, y) for name, case in CASES.items() for y in run_onnxruntime(*case)]
    (got,) = run_exported(tmp_path, [feed], [y for _, y in want], core=core)
    for result, (name, expected) in zip(got, want, strict=True):
        np.testing.assert_allclose(result, expected, 1e-4, 1e-5, err_msg=name)
    if core:
        assert "passed" in run_selftest(tmp_path, core="m4").stdout


def test_attention(tmp_path):
    feed = {"q": random(2, 3, 16), "k": random(2, 5, 8), "mask": random(2, 1, 3, 5) > -0.5}
    feed["mask"][..., 0] = True
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    nodes = [
        node("Attention", "q k k mask", "y", softcap=2.0, **heads),
        node("Attention", "q k k", "z", is_causal=1, scale=0.3, **heads),
    ]
    source = model(nodes, feed, None, "y z", opset=23)
    msd.export_c(source, tmp_path)
    want = run_onnxruntime(source, feed)
    assert_same(run_exported(tmp_path, [feed], want)[0], want)


def test_an_index_out_of_range_fails_the_run(tmp_path):
    source, feed = one("Gather", random(3, 2), np.array([0, 2]), fed=2)
    msd.export_c(source, tmp_path)
    feeds = [feed | {"x1": np.array(indices)} for indices in ([0, 3], [-4, 0], [-3, 2])]
    results = run_exported(tmp_path, feeds, run_onnxruntime(source, feed))
    assert [each is None for each in results] == [True, True, False]


def test_a_sequence_length_out_of_range_fails_the_run(tmp_path):
    source, feed = recurrent("GRU", 3, 1, np.int32([4, 2]), fed=5)
    msd.export_c(source, tmp_path)
    feeds = [feed | {"x4": np.int32(lengths)} for lengths in ([5, 0], [1, -1], [4, 0])]
    results = run_exported(tmp_path, feeds, run_onnxruntime(source, feed))
    assert [each is None for each in results] == [True, True, False]


@pytest.mark.parametrize("target", ["portable", "host"])
def test_branches_and_loops(tmp_path, target):
    body = graph(
        [
            node("Identity", "going", "goes"),
            node("Add", "total x", "next"),
            node("Neg", "next", "item"),
        ],
        {"trip": (np.int64, []), "going": (bool, []), "total": random(3)},
        outputs="goes next item",
    )
    branches = {
        "then_branch": graph([node("Abs", "sum", "a")], outputs="a"),
        "else_branch": graph([node("Mul", "sum x", "b")], outputs="b"),
    }
    nodes = [node("Loop", "trips _ x", "sum items", body=body), node("If", "flag", "y", **branches)]
    feeds = [{"x": random(3), "flag": np.array(flag)} for flag in (True, False)]
    source = model(nodes, feeds[0], {"trips": np.int64(4)}, "y sum items")
    msd.export_c(source, tmp_path, target=target)
    want = [run_onnxruntime(source, feed) for feed in feeds]
    how = {"flags": ["-O0"]} if target == "host" else {}
    assert_same(run_exported(tmp_path, feeds, want[0], **how), want)
    assert "passed" in run_selftest(tmp_path, **how).stdout
