"""An export says which registered kernels it leaves out."""

import warnings

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.codegen import OperatorCoder, coders, register
from tests.support.models import graph, model, node, random
from tests.support.processes import run_script

FEED = {"x": random(2, 4)}
RELU = node("Relu", "x", "y", name="rectifier")
INNER = graph([node("Relu", "x", "inner", name="rectifier")], outputs="inner")
BODY = graph(
    [node("Relu", "a", "b", name="rectifier"), node("Identity", "go", "on")],
    {"i": (np.int64, ()), "go": (bool, ()), "a": FEED["x"]},
    outputs="on b",
)
OTHER = graph([node("Neg", "x", "other")], outputs="other")
MODELS = {
    "alone": model([RELU], FEED),
    "fused": model(
        [node("MatMul", "x w", "m"), node("Relu", "m", "y", name="rectifier")],
        FEED,
        {"w": random(4, 3)},
    ),
    "folded": model(
        [node("Relu", "w", "r", name="rectifier"), node("Add", "x r", "y")], FEED, {"w": random(4)}
    ),
    "branch": model(
        [node("If", "c", "y", then_branch=INNER, else_branch=OTHER)], {**FEED, "c": (bool, ())}
    ),
    "loop": model([node("Loop", "n _ x", "y", body=BODY)], FEED, {"n": np.int64(3)}),
}


def warnings_of(net, folder, **options):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        msd.export_c(net, folder, **options)
    return heard


@pytest.mark.parametrize("target", ["portable", "cortex-m", "host"])
@pytest.mark.parametrize("name", MODELS)
def test_the_kernel_and_its_node_are_named(tmp_path, name, target):
    with msd.ops.relu.register(precision="float32", name="mine")(np.abs):
        (heard,) = warnings_of(MODELS[name], tmp_path, target=target)
    assert all(part in str(heard.message) for part in ("'mine'", "Relu ('rectifier')", __file__))
    assert heard.filename == __file__


@pytest.mark.parametrize(
    ("op", "declared"),
    [
        ("relu", {"precision": "float64"}),
        ("relu", {"target": "elsewhere"}),
        ("relu", {"when": lambda x: x.ndim == 3}),
        ("tanh", {}),
    ],
)
def test_a_kernel_that_no_session_would_run_goes_unmentioned(tmp_path, op, declared):
    with getattr(msd.ops, op).register(**declared)(np.abs):
        assert not warnings_of(MODELS["fused"], tmp_path)


def test_a_coder_stands_for_the_kernel(tmp_path):
    @register("portable", "float32", "Relu")
    class Absolute(OperatorCoder):
        def emit(self, context):
            x, y = context.pointer(self.inputs[0]), context.pointer(self.outputs[0])
            context.emit(f"for (int i = 0; i < 8; i++) {y}[i] = {x}[i] < 0 ? -{x}[i] : {x}[i];")

    (handle,) = [each for each in coders.handles() if each.value is Absolute]
    with handle, msd.ops.relu.register()(np.abs):
        assert not warnings_of(MODELS["alone"], tmp_path)


def test_the_command_line_tells_too(tmp_path):
    (tmp_path / "net.onnx").write_bytes(MODELS["alone"])
    assert "leaves out the kernel 'mine'" in run_script(f"""
        import ms_dispatch as msd, ms_dispatch.cli
        msd.ops.relu.register(name="mine")(abs)
        sys.stderr = sys.stdout
        msd.cli.main(["export", {str(tmp_path / "net.onnx")!r}, "-o", {str(tmp_path / "out")!r}])
    """)
