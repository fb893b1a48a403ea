"""Spelled-out softmax and normalisations become one node, and their look-alikes do not."""

import numpy as np
import pytest

from tests.support.models import assert_matches_onnxruntime, model, node, random

NAMED = {"LayerNormalization", "RMSNormalization", "GroupNormalization", "Softmax", "LogSoftmax"}
SHAPE = (6, 6, 6)
CONSTANTS = {
    "eps": np.float32(1e-3),
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "three": np.float32(3),
    "five": np.float32(5),
    "sixth": np.float32(1 / 6),
    "minus_half": np.float32(-0.5),
    "minus_infinity": np.float32(-np.inf),
    "last": [-1],
    "middle": [1],
    "both": [1, 2],
    "column": [6, 1, 6],
    "full": list(SHAPE),
    "gamma": random(6, seed=1),
    "beta": random(6, seed=2),
    "gamma_1": random(1, 6, 1, seed=1),
    "beta_1": random(6, 1, seed=2),
}


def ops_of(program, shape=SHAPE, outputs="y", **constants):
    """Checks the answer of steps like "y = Op a b", and gives the ops of the plan's tasks.

    A "!" after the name of a reduction drops its axes.
    """
    nodes = []
    for line in program.split(";"):
        output, _, op, *inputs = line.split()
        attributes = {"keepdims": 0} if op.endswith("!") else {}
        nodes.append(node(op.rstrip("!"), inputs, output, **attributes))
    feeds = {"x": random(*shape) + 1}
    read = {name for each in nodes for name in each.input}
    used = {name: x for name, x in (CONSTANTS | constants).items() if name in read}
    session = assert_matches_onnxruntime(model(nodes, feeds, used, outputs), feeds)
    return [task.op for task in session.explain().tasks]


CENTRE = "m = ReduceMean x last; d = Sub x m"
ROOT = "e = Add v eps; s = Sqrt e"
TORCH = f"{CENTRE}; q = Pow d two; v = ReduceMean q last; {ROOT}; u = Div d s"
AFFINE = "g = Mul u gamma; y = Add g beta"
FLAX_MOMENTS = """t = ReduceSum! x middle; m0 = Mul t sixth; xx = Mul x x;
    tt = ReduceSum! xx middle; m2 = Mul tt sixth;
    mm = Mul m0 m0; v0 = Sub m2 mm; v1 = Max zero v0; v = Reshape v1 column"""
FLAX_REST = f"""{ROOT}; r = Reciprocal s; f = Mul r gamma_1; m = Reshape m0 column; d = Sub x m;
    g = Mul d f; y = Add g beta_1"""
SHIFT = "p = ReduceMax x last; d = Sub x p; e = Exp d"


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(f"{TORCH}; {AFFINE}", id="pytorch and paddle"),
        pytest.param(f"{TORCH}; y = Add beta u", id="bias alone"),
        pytest.param(TORCH.replace("last", "both").replace("u =", "y ="), id="two axes"),
        pytest.param(
            f"{TORCH.replace('last', 'middle')}; g = Mul gamma_1 u; y = Add g beta_1",
            id="channels first",
        ),
        pytest.param(
            f"""{CENTRE}; m2 = ReduceMean x last; d2 = Sub x m2; q = Mul d2 d2;
            v = ReduceMean q last; {ROOT}; y = Div d s""",
            id="numpy",
        ),
        pytest.param(
            f"""{CENTRE}; q = Mul d d; v = ReduceMean q last; {ROOT}; r = Reciprocal s;
            f = Mul r gamma; a = Mul x f; b = Mul m f; c = Sub beta b; y = Add a c""",
            id="tensorflow",
        ),
        pytest.param(f"{FLAX_MOMENTS}; {FLAX_REST}", id="flax"),
    ],
)
def test_layer_norm_is_one_task(program):
    assert ops_of(program) == ["LayerNormalization"]


@pytest.mark.parametrize(
    "factor",
    [f"{ROOT}; r = Div one s", f"{ROOT}; r = Reciprocal s", "e = Add eps v; r = Pow e minus_half"],
)
def test_rms_norm_is_one_task(factor):
    program = f"q = Pow x two; v = ReduceMean q last; {factor}; u = Mul x r; y = Mul gamma u"
    assert ops_of(program) == ["RMSNormalization"]


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (f"{SHIFT}; t = ReduceSum e last; y = Div e t", "Softmax"),
        (f"{SHIFT}; t = ReduceSum e last; r = Reciprocal t; y = Mul r e", "Softmax"),
        (f"{SHIFT}; t = ReduceSum e last; l = Log t; y = Sub d l", "LogSoftmax"),
        (
            """p0 = ReduceMax! x middle; p1 = Max minus_infinity p0; p2 = Reshape p1 column;
            p = Expand p2 full; d = Sub x p; e = Exp d; t0 = ReduceSum! e middle;
            t = Unsqueeze t0 middle; y = Div e t""",
            "Softmax",
        ),
    ],
)
def test_softmax_is_one_task(program, op):
    assert ops_of(program) == [op]


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(TORCH.replace("ReduceMean q", "ReduceMean! q"), id="variance misaligned"),
        pytest.param(
            TORCH.replace("d two", "d three")
            .replace("q =", "c =")
            .replace("v =", "q = Abs c; v ="),
            id="cube",
        ),
        pytest.param(TORCH.replace("Div d s", "Div x s"), id="numerator not centred"),
        pytest.param(TORCH.replace("Div d s", "Div s d"), id="upside down"),
        pytest.param(TORCH.replace("Div d s", "Mul d s"), id="times the deviation"),
        pytest.param(TORCH.replace(ROOT, "e = Sqrt v; s = Add e eps"), id="epsilon outside"),
        pytest.param(
            TORCH.replace("v = ReduceMean q last", "t = ReduceSum q last; v = Div t five"),
            id="unbiased variance",
        ),
        pytest.param(
            f"{FLAX_MOMENTS.replace('Max zero', 'Max one')}; {FLAX_REST}; u = Neg y",
            id="variance of at least one",
        ),
        pytest.param(f"{SHIFT}; t = ReduceSum e middle; u = Div e t", id="sum along another axis"),
        pytest.param(f"{SHIFT}; t = ReduceSum! e last; u = Div e t", id="sum misaligned"),
        pytest.param(f"{SHIFT}; t = ReduceSum e last; u = Div d t", id="scores over the sum"),
        pytest.param(
            f"{SHIFT.replace('Max', 'Max!')}; t = ReduceSum e last; u = Div e t",
            id="peak misaligned",
        ),
        pytest.param("e = Exp x; t = ReduceSum e last; u = Div e t", id="no peak taken off"),
    ],
)
def test_look_alikes_are_left_alone(program):
    assert not NAMED & set(ops_of(program, outputs="u"))


@pytest.mark.parametrize("mean", ["ReduceMean! x last", "ReduceMean x middle"])
def test_centring_by_something_else_leaves_an_rms_norm(mean):
    ops = ops_of(TORCH.replace("ReduceMean x last", mean), outputs="u")
    assert NAMED & set(ops) == {"RMSNormalization"}


@pytest.mark.parametrize(
    "tail",
    [
        "y = Mul u gamma_1",
        "g = Add u beta; y = Mul g gamma",
        "g = Mul u gamma; y = Mul g beta",
        "y = Mul u u",
        "y = Add u x",
    ],
)
def test_what_is_no_scale_or_bias_stays_outside(tail):
    ops = ops_of(f"{TORCH}; {tail}")
    assert ops[0] == "LayerNormalization" and len(ops) == 2


def test_intermediates_that_are_outputs_keep_their_values():
    assert "LayerNormalization" in ops_of(f"{TORCH}; {AFFINE}", outputs="y u s m")


GROUPS = {"groups": [0, 2, -1], "ones": np.ones(2, np.float32), "zeros": random(2)}
INSTANCES = "r = Reshape x groups; n = InstanceNormalization r ones zeros; u = Reshape n full"


def test_pytorchs_group_norm_is_one_task():
    ops = ops_of(f"{INSTANCES}; g = Mul u gamma_1; y = Add g beta_1", **GROUPS)
    assert ops == ["GroupNormalization"]


def test_a_scale_along_the_pixels_stays_outside_a_group_norm():
    assert len(ops_of(f"{INSTANCES}; y = Mul u gamma", **GROUPS)) == 2


def test_groups_that_cut_through_a_channel_are_no_group_norm():
    constants = GROUPS | {"full": [2, 3, 4]}
    assert "GroupNormalization" not in ops_of(INSTANCES, (2, 3, 4), "u", **constants)
