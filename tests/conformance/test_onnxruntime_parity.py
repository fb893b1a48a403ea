"""Random uses of ops at each of their versions, against onnxruntime.

A maker below gives a node's inputs and attributes. It spells them as the newest version does,
and an input that an older version has as an attribute is moved there.
"""

import numpy as np
import pytest
from onnx import defs

import ms_dispatch as msd
from tests.support.models import assert_same, model, node, open_session, run_onnxruntime

#: The oldest opset that is supported, and the newest in which onnxruntime has all these ops.
OLDEST, NEWEST = 7, 21
ROUNDS = 4
MAKERS = {}


def makes(*ops):
    return lambda maker: MAKERS.update(dict.fromkeys(ops, maker))


class Draw:
    """Seeded choices for one node of one opset."""

    def __init__(self, opset, seed):
        self.opset, self.rng = opset, np.random.default_rng([opset, seed])

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def integers(self, low, high, *shape):
        return self.rng.integers(low, high + 1, shape)

    def one_of(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def tensor(self, rank=None):
        return self.floats(*self.integers(1, 5, rank or self.integer(2, 4)))

    def axis(self, x):
        """Axes count from the back from opset 11 on."""
        return self.integer(-x.ndim if self.opset >= 11 else 0, x.ndim - 1)

    def flags(self, *names):
        return {name: self.integer(0, 1) for name in names}


KINDS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@makes(*(f"Reduce{kind}" for kind in KINDS))
def _(d):
    x = abs(d.tensor())
    axes = d.rng.permutation(x.ndim)[: d.integer(1, x.ndim)]
    return d.one_of({"x": x}, {"x": x, "axes": axes}), d.flags("keepdims")


@makes("ArgMax", "ArgMin")
def _(d):
    x = d.tensor().round()
    last = d.flags("select_last_index") if d.opset >= 12 else {}
    return {"x": x}, {"axis": d.axis(x), **d.flags("keepdims"), **last}


@makes("Softmax", "LogSoftmax", "Hardmax", "Flatten")
def _(d):
    x = d.tensor()
    return {"x": x}, d.one_of({}, {"axis": d.axis(x)})


@makes("BatchNormalization")
def _(d):
    x = d.tensor()
    spatial = d.flags("spatial") if d.opset < 9 else {}
    shape = x.shape[1:2] if spatial.get("spatial", 1) else x.shape[1:]
    parameters = {name: abs(d.floats(*shape)) for name in ("scale", "bias", "mean", "var")}
    return {"x": x, **parameters}, {"epsilon": 0.01, **spatial}


@makes("InstanceNormalization")
def _(d):
    x = d.floats(2, 3, *d.integers(3, 5, d.integer(1, 3)))
    return {"x": x, "scale": d.floats(3), "bias": d.floats(3)}, {}


@makes("LayerNormalization")
def _(d):
    x = d.tensor()
    axis = d.axis(x)
    return {"x": x, "scale": d.floats(*x.shape[axis:])}, {"axis": axis, "epsilon": 0.01}


@makes("LpNormalization")
def _(d):
    x = d.tensor().round()
    return {"x": x}, {"axis": d.axis(x), "p": d.integer(1, 2)}


@makes("MeanVarianceNormalization")
def _(d):
    return {"x": d.floats(3, 4, 5, 6)}, d.one_of({}, {"axes": [2, 3]})


@makes("LRN")
def _(d):
    return {"x": d.tensor(4)}, {"size": d.one_of(1, 3, 5), "alpha": 0.3, "bias": 2.0}


@makes("TopK")
def _(d):
    x = d.tensor().round()
    axis, largest = d.axis(x), d.flags("largest") if d.opset >= 11 else {}
    return {"x": x, "k": d.integers(1, x.shape[axis], 1)}, {"axis": axis, **largest}


@makes("CumSum")
def _(d):
    x = d.tensor()
    return {"x": x, "axis": np.array(d.axis(x))}, d.flags("exclusive", "reverse")


@makes("Gather", "GatherElements")
def _(d):
    x = d.tensor()
    axis = d.axis(x)
    return {"x": x, "indices": d.integers(0, x.shape[axis] - 1, *x.shape)}, {"axis": axis}


@makes("Scatter", "ScatterElements")
def _(d):
    x = d.tensor()
    axis = d.axis(x)
    inputs = {"x": x, "indices": d.floats(*x.shape).argsort(axis), "updates": d.floats(*x.shape)}
    reduction = {"reduction": d.one_of("add", "mul")} if d.opset >= 16 else {}
    return inputs, {"axis": axis, **reduction}


@makes("GatherND")
def _(d):
    batch = d.flags("batch_dims") if d.opset >= 12 else {}
    return {"x": d.floats(3, 3, 3, 2), "indices": d.integers(-3, 2, 3, 4, d.integer(1, 2))}, batch


@makes("ScatterND")
def _(d):
    inputs = {"x": d.floats(5, 3), "indices": d.rng.permutation(5)[:3, None], "u": d.floats(3, 3)}
    return inputs, {"reduction": d.one_of("max", "min")} if d.opset >= 18 else {}


@makes("OneHot")
def _(d):
    inputs = {"x": d.integers(0, 5, 2, 3), "depth": np.array(4), "values": d.floats(2)}
    return inputs, {"axis": d.integer(-1, 2)}


@makes("Trilu")
def _(d):
    return {"x": d.tensor(), "k": np.array(d.integer(-3, 3))}, d.flags("upper")


@makes("NonZero")
def _(d):
    return {"x": d.tensor().round()}, {}


@makes("Unique")
def _(d):
    x = (d.tensor(2) > 0).astype(np.float32)
    return {"x": x}, d.flags("sorted") | d.one_of({}, {"axis": d.axis(x)})


@makes("Compress")
def _(d):
    x = d.tensor()
    return {"x": x, "condition": d.floats(4) > 0}, d.one_of({}, {"axis": d.axis(x)})


@makes("ReverseSequence")
def _(d):
    return {"x": d.floats(4, 3, 2), "lengths": d.integers(1, 4, 3)}, {}


@makes("EyeLike")
def _(d):
    return {"x": d.tensor(2)}, {"k": d.integer(-2, 2)}


@makes("Det")
def _(d):
    return {"x": d.floats(2, 3, 3)}, {}


@makes("GridSample")
def _(d):
    prefix = "bi" if d.opset < 20 else ""
    attributes = {
        "mode": d.one_of("nearest", f"{prefix}linear", f"{prefix}cubic"),
        "padding_mode": d.one_of("zeros", "border", "reflection"),
    }
    inputs = {"x": d.floats(2, 3, 4, 5), "grid": d.floats(2, 6, 7, 2)}
    return inputs, attributes | d.flags("align_corners")


@makes("AffineGrid")
def _(d):
    return {"x": d.floats(2, 2, 3), "size": np.array([2, 1, 3, 4])}, d.flags("align_corners")


def regions(d):
    return np.sort(d.rng.uniform(-2, 20, (5, 2, 2)), 1).reshape(5, 4).astype(np.float32)


@makes("RoiAlign")
def _(d):
    inputs = {"x": d.floats(2, 3, 8, 9), "rois": regions(d), "images": d.integers(0, 1, 5)}
    sampling = {"sampling_ratio": d.integer(0, 2), "mode": d.one_of("avg", "max")}
    return inputs, {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, **sampling}


@makes("MaxRoiPool")
def _(d):
    rois = np.concatenate([d.integers(0, 1, 5, 1), regions(d)], 1, dtype=np.float32)
    return {"x": d.floats(2, 3, 8, 9), "rois": rois}, {"pooled_shape": [2, 3], "spatial_scale": 0.5}


@makes("DeformConv")
def _(d):
    inputs = {"x": d.floats(2, 4, 5, 6), "w": d.floats(6, 2, 2, 3), "o": d.floats(2, 24, 3, 3)}
    inputs |= {"bias": d.floats(6), "mask": d.floats(2, 12, 3, 3)}
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    return inputs, {"group": 2, "offset_group": 2, **geometry}


@makes("Col2Im")
def _(d):
    inputs = {"x": d.floats(2, 12, 9), "image": np.array([5, 6]), "block": np.array([2, 3])}
    return inputs, {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}


@makes("CenterCropPad")
def _(d):
    return {"x": d.tensor(3), "shape": d.integers(1, 7, 2)}, {"axes": [-1, 0]}


@makes("DFT")
def _(d):
    return {"x": d.floats(2, d.integer(2, 9), d.integer(1, 2))}, d.flags("inverse")


@makes("STFT")
def _(d):
    inputs = {"x": d.floats(2, 40, 1), "step": np.array(d.integer(1, 9)), "window": d.floats(16)}
    return inputs, d.flags("onesided")


@makes("HannWindow", "HammingWindow", "BlackmanWindow")
def _(d):
    return {"x": np.array(d.integer(2, 20))}, d.flags("periodic")


@makes("MelWeightMatrix")
def _(d):
    sizes = {"x": d.integer(4, 40), "length": d.one_of(64, 400), "rate": 16000}
    edges = {"low": np.float32(d.integer(0, 200)), "high": np.float32(d.integer(4000, 8000))}
    return {name: np.array(value) for name, value in (sizes | edges).items()}, {}


@makes("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _(d):
    inputs = {"x": d.floats(3, 4, 5), "labels": d.integers(0, 3, 3, 5), "w": abs(d.floats(4))}
    return inputs, {"reduction": d.one_of("none", "sum", "mean"), "ignore_index": 1}


@makes("Squeeze", "Unsqueeze")
def _(d):
    return {"x": d.floats(1, 3, 1), "axes": np.array(d.one_of([0], [2], [0, 2]))}, {}


@makes("Split")
def _(d):
    return {"x": d.floats(3, 6), "split": np.array(d.one_of([6, 0], [2, 4]))}, {"axis": 1}


@makes("Slice")
def _(d):
    bounds = {"starts": d.integers(-6, 6, 2), "ends": d.integers(-6, 9, 2)}
    steps = {"steps": np.array([d.one_of(-2, -1, 3), 1])} if d.opset >= 10 else {}
    return {"x": d.tensor(3), **bounds, "axes": np.array([2, 0]), **steps}, {}


@makes("Pad")
def _(d):
    mode = d.one_of("constant", "edge", "reflect", *["wrap"] * (d.opset >= 19))
    return {"x": d.floats(3, 4), "pads": d.integers(0, 2, 4)}, {"mode": mode}


@makes("Clip")
def _(d):
    return {
        "x": d.tensor(),
        "min": np.array(-abs(d.floats())),
        "max": np.array(abs(d.floats())),
    }, {}


@makes("DepthToSpace")
def _(d):
    mode = {"mode": d.one_of("DCR", "CRD")} if d.opset >= 11 else {}
    return {"x": d.floats(1, 8, 2, 3)}, {"blocksize": 2, **mode}


@makes("MaxPool", "AveragePool", "LpPool")
def _(d):
    window = {"kernel_shape": [3, 2], "strides": d.integers(1, 2, 2).tolist()}
    return {"x": d.floats(1, 3, 6, 7)}, window | {"pads": d.integers(0, 1, 4).tolist()}


@makes("Conv", "ConvTranspose")
def _(d):
    window = {name: d.integers(1, 2, 2).tolist() for name in ("strides", "dilations")}
    inputs = {"x": d.floats(2, 3, 6, 7), "w": d.floats(3, 3, 3, 2), "bias": d.floats(3)}
    return inputs, window | {"pads": d.integers(0, 1, 4).tolist()}


@makes("Gemm")
def _(d):
    inputs = {"x": d.floats(4, 4), "w": d.floats(4, 4), "c": d.floats(*d.one_of([4], [4, 1], []))}
    return inputs, {"alpha": 0.5, "beta": 2.0, **d.flags("transA", "transB")}


@makes("Upsample", "Resize")
def _(d):
    scales = np.float32([1, 1, d.one_of(1, 2, 3), d.one_of(1.5, 2)])
    roi = {"roi": np.float32([])} if d.opset >= 11 else {}
    inputs = {"x": d.floats(1, 2, 3, 4), **roi, "scales": scales}
    return inputs, {"mode": d.one_of("nearest", "linear")}


def versions(op):
    """The first supported opset of each version of `op`."""
    schemas = [s for s in defs.get_all_schemas_with_history() if (s.domain, s.name) == ("", op)]
    opsets = {max(schema.since_version, OLDEST) for schema in schemas}
    return sorted(n for n in opsets if n <= NEWEST and not defs.get_schema(op, n).deprecated)


def random_model(op, opset, seed):
    """A model of one node that is fed its first input, and the feeds."""
    schema = defs.get_schema(op, opset)
    inputs, attributes = MAKERS[op](Draw(opset, seed))
    for name in inputs.keys() & schema.attributes.keys():
        is_list = schema.attributes[name].type.name.endswith("S")
        attributes[name] = inputs.pop(name).tolist() if is_list else inputs.pop(name).item()
    outputs = [f"y{at}" for at in range({"Split": 2, "Unique": 4}.get(op, schema.min_output))]
    nodes, feeds = [node(op, list(inputs), outputs, **attributes)], {"x": inputs.pop("x")}
    return model(nodes, feeds, inputs, outputs, opset), feeds


@pytest.mark.parametrize(("op", "opset"), [(op, n) for op in MAKERS for n in versions(op)])
def test_each_version_means_what_it_does_to_onnxruntime(op, opset):
    for seed in range(ROUNDS):
        net, feeds = random_model(op, opset, seed)
        want = run_onnxruntime(net, feeds)
        for places in (("cpu", "reference"), ("reference",)):
            with msd.use(*places):
                assert_same(open_session(net).run(None, feeds), want, atol=2e-5)
