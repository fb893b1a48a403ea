"""Users' coders."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.codegen import OperatorCoder, register
from ms_dispatch.errors import ExportError, RegistrationError
from tests.support.exported import run_exported, run_selftest
from tests.support.models import assert_same, model, node, random
from tests.support.quantized import layer_model

pytestmark = pytest.mark.usefixtures("msd_registries")

FEED = {"x": random(3, 4)}


class Shift(OperatorCoder):
    """Adds a ramp times an attribute, by way of scratch."""

    def prepare(self, context):
        self.scratch = context.workspace(self.inputs[0].size * 4)
        context.declare("typedef struct { float gain; } Shift;")

    def emit(self, context):
        (x,), (y,) = self.inputs, self.outputs
        ramp = context.constant(np.arange(x.size, dtype=np.float32))
        shift = context.parameters("Shift", {"gain": self.node.attributes["gain"]})
        context.emit(
            f"float *scratch = (float *){context.pointer(self.scratch)};",
            f"for (int i = 0; i < {x.size}; i++) scratch[i] = {shift}.gain * {ramp}[i];",
            f"for (int i = 0; i < {x.size}; i++) {{",
            f"  {context.pointer(y)}[i] = {context.pointer(x)}[i] + scratch[i];",
            "}",
        )


@pytest.mark.parametrize("target", ["portable", "cortex-m", "host"])
def test_a_portable_coder_serves_a_custom_op_on_every_target(tmp_path, target):
    @msd.op(name="Shift", domain="export.test", shape=lambda x, gain: x)
    def shift(x, *, gain):
        return x + np.float32(gain) * np.arange(x.size, dtype=np.float32).reshape(x.shape)

    assert register("portable", np.float32, "export.test::Shift")(Shift) is Shift
    nodes = [node("Transpose", "x", "t"), node("export.test::Shift", "t", "y", gain=0.1)]
    report = msd.export_c(model(nodes, FEED), tmp_path, target=target)
    assert (report.layers[-1].coder, report.layers[-1].ram_bytes) == ("Shift", 3 * 48)
    want, how = [shift(FEED["x"].T, gain=0.1)], {"flags": ["-O0"]} if target == "host" else {}
    assert_same(run_exported(tmp_path, [FEED], want, **how)[0], want)
    assert "passed" in run_selftest(tmp_path, **how).stdout


def test_a_coded_node_is_not_fused_and_knows_its_neighbours(tmp_path):
    seen = []

    @register("portable", "float32", "Relu")
    class Sevens(OperatorCoder):
        def emit(self, context):
            seen.extend(each.node.op for each in (*self.producers, self, *self.consumers))
            y, seven = context.pointer(self.outputs[0]), context.literal(7)
            context.emit(f"for (int i = 0; i < 12; i++) {y}[i] = {seven};")

    nodes = [node("Exp", "x", "e"), node("Relu", "e", "r"), node("Neg", "r", "y")]
    msd.export_c(model(nodes, FEED), tmp_path)
    assert seen == ["Exp", "Relu", "Neg"]
    assert (run_exported(tmp_path, [FEED], [FEED["x"]])[0][0] == -7).all()


def test_a_vendors_coder_gets_the_integer_convolutions_that_it_accepts(tmp_path):
    seen = []

    @register("cortex-m", "int8", "Conv")
    @register("cortex-m", "float32", "Conv")
    class Vendor(OperatorCoder):
        layout = "nhwc"

        @classmethod
        def accepts(cls, node):
            return node.inputs[0].shape[1] == node.inputs[1].shape[1]

        def emit(self, context):
            x, w, *_ = self.inputs
            seen.append((x.dtype, x.strides[1], w.value.shape, self.outputs[0].dtype))
            context.include("vendor.h")

    for name in ("conv", "depthwise"):
        for target in ("cortex-m", "portable"):
            msd.export_c(layer_model(name, np.int8)[0], tmp_path / name / target, target=target)
    assert seen == [(np.int8, 1, (19, 8, 3, 3), np.int8)]
    assert '#include "vendor.h"' in (tmp_path / "conv" / "cortex-m" / "net.c").read_text()


def test_a_coded_product_keeps_its_count_of_work(tmp_path):
    nodes = [node("Conv", "x w", "c"), node("Flatten", "c", "f"), node("Gemm", "f m", "y")]
    source = model(nodes, {"x": random(1, 2, 4, 4)}, {"w": random(3, 2, 3, 3), "m": random(12, 5)})

    @register("board", "any", "Conv")
    @register("board", "any", "Gemm")
    class Vendor(OperatorCoder):
        def __init__(self):
            self.function = "vendor"

        def emit(self, context):
            context.emit(f"{self.function}();")

    report = msd.export_c(source, tmp_path, target="board")
    assert [(each.coder, each.macs) for each in report.layers] == [("Vendor", 216), ("Vendor", 60)]


def test_a_coder_gets_default_attributes_and_explicit_padding(tmp_path):
    seen = {}

    @register("board", "any", "Conv")
    @register("board", "any", "LeakyRelu")
    class Watcher(OperatorCoder):
        @classmethod
        def accepts(cls, node):
            seen[node.op] = dict(node.attributes, shape=node.outputs[0].shape)
            return False

    nodes = [node("Conv", "x w", "c", auto_pad="SAME_LOWER"), node("LeakyRelu", "c", "y")]
    source = model(nodes, {"x": random(1, 2, 5)}, {"w": random(3, 2, 4)})
    msd.export_c(source, tmp_path, target="board")
    window = {"kernel_shape": (4,), "strides": (1,), "dilations": (1,), "pads": (2, 1)}
    assert seen["Conv"] == {"auto_pad": "NOTSET", "group": 1, "shape": (1, 3, 5), **window}
    assert seen["LeakyRelu"] == {"alpha": 0.01, "shape": (1, 3, 5)}


def test_parameters_and_literals_are_exact(tmp_path):
    @register("portable", "float64", "Abs")
    class Constants(OperatorCoder):
        def emit(self, context):
            context.declare("typedef struct { double gain; int pads[2]; } Settings;")
            given = context.parameters("Settings", {"gain": 0.1, "pads": (3, -4)})
            y, least = context.pointer(self.outputs[0]), context.literal(-1e-45)
            context.emit(f"{y}[0] = {given}.gain * {given}.pads[1];", f"{y}[1] = -{least};")

    feed = {"x": np.zeros(2)}
    msd.export_c(model([node("Abs", "x", "y")], feed), tmp_path)
    assert run_exported(tmp_path, [feed], [feed["x"]])[0][0].tolist() == [0.1 * -4, 2.0**-149]


def test_a_target_of_a_users_own_falls_back_to_portable(tmp_path):
    register("my-dsp", "int8", "Conv")(Shift)
    report = msd.export_c(model([node("Relu", "x", "y")], FEED), tmp_path, target="my-dsp")
    assert [layer.coder for layer in report.layers] == ["PortableCoder"]


def test_a_coder_that_fails_leaves_the_folder_alone(tmp_path):
    @register("portable", "any", "Relu")
    class Late(OperatorCoder):
        def emit(self, context):
            context.workspace(4)

    with pytest.raises(ExportError, match=r"'late'.*in prepare"):
        msd.export_c(model([node("Relu", "x", "y", "late")], FEED), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_kernels_for_export_stay_out_of_eager_calls(tmp_path):
    msd.export_c(model([node("Softmax", "x", "y")], FEED), tmp_path)
    msd.check(msd.ops.softmax, (FEED["x"],))
    assert {kernel.place.target for kernel in msd.ops.softmax.kernels} == {"cpu", "reference"}


@pytest.mark.parametrize(
    ("key", "coder"),
    [
        (("", "any", "Relu"), Shift),
        (("host", "int9", "Relu"), Shift),
        (("host", "any", "Abs"), int),
    ],
)
def test_bad_registrations_are_refused(key, coder):
    with pytest.raises(RegistrationError):
        register(*key)(coder)
