"""The registries of coders, targets and graph builders decide what C is printed."""

import contextlib

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.codegen import OperatorCoder, coders, register, register_target
from ms_dispatch.errors import ExportError, RegistrationError
from tests.support.exported import SANITIZED, WARNINGS, run_exported, run_selftest
from tests.support.models import assert_same, graph, model, node, random, run_onnxruntime
from tests.support.quantized import layer_model

pytestmark = pytest.mark.usefixtures("msd_registries")

FEED = {"x": random(1, 4, 5, 5)}
CONV = model([node("Conv", "x w", "y", "conv")], FEED, {"w": random(3, 4, 3, 3)})
MATMUL = model([node("MatMul", "x w", "y", "product")], FEED, {"w": random(5, 7)})
SOFTMAX = model([node("Softmax", "x", "y", "softmax")], FEED)
RELU = model([node("Relu", "x", "y", "relu")], FEED)
TRANSPOSE = model([node("Transpose", "x", "y", "transpose")], FEED)
CHAIN = model([node("Sin", "x", "s", "sin"), node("Mul", "s w", "y")], FEED, {"w": random(5)})
BRANCH = model(
    [
        node(
            "If",
            "flag",
            "y",
            "choice",
            then_branch=graph([node("Abs", "x", "a")], outputs="a"),
            else_branch=graph([node("Neg", "x", "b")], outputs="b"),
        )
    ],
    FEED | {"flag": np.array(True)},
)
BYTE_CONV, BYTE_MATMUL, BYTE_ADD = (
    layer_model(name, np.int8)[0] for name in ("conv", "dense", "residual")
)


@pytest.fixture
def export(tmp_path):
    """Gives the text of a model's source, less its first line."""

    def source_of(source, target="portable"):
        msd.export_c(source, tmp_path, target=target)
        return (tmp_path / "net.c").read_text().partition("\n")[2]

    return source_of


@contextlib.contextmanager
def without(registry, *key):
    """As removing the key's entries, but they come back."""
    handles = registry.handles()
    assert key in registry
    with registry.clear(), contextlib.ExitStack() as kept:
        for handle in reversed(handles):
            if handle.key != key:
                kept.enter_context(registry.add(handle.key, handle.value))
        yield


class Vendor(OperatorCoder):
    def emit(self, context):
        context.emit("vendor();")


@pytest.mark.parametrize(
    ("source", "precision", "op", "named"),
    [
        (CONV, "float32", "Conv", "'conv'"),
        (MATMUL, "float32", "MatMul", "'product'"),
        (RELU, "any", "Relu", "'relu'"),
        (TRANSPOSE, "any", "Transpose", "'transpose'"),
        (TRANSPOSE, "any", "Copy", "Copy"),
        (CHAIN, "any", "Sin", "'sin'"),
        (CHAIN, "any", "ms_dispatch::Fused", "'sin'"),
        (BRANCH, "any", "If", "'choice'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_without_its_portable_coder_an_op_is_refused_and_no_other(
    export, source, precision, op, named
):
    export(source)
    other = export(SOFTMAX)
    with without(coders, "portable", precision, op):
        with pytest.raises(ExportError, match=named):
            export(source)
        assert export(SOFTMAX) == other


def test_no_coder_of_ours_catches_every_op():
    assert [key for key in coders if key[2] == "any"] == []


@pytest.mark.parametrize(
    ("source", "key"),
    [
        (BYTE_CONV, ("cortex-m", "int8", "Conv")),
        (BYTE_MATMUL, ("cortex-m", "int8", "MatMul")),
        (BYTE_ADD, ("host", "any", "Add")),
        (CONV, ("host", "any", "Conv")),
        (MATMUL, ("host", "any", "MatMul")),
        (SOFTMAX, ("host", "any", "Softmax")),
        (RELU, ("host", "any", "Relu")),
        (CHAIN, ("host", "any", "ms_dispatch::Fused")),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_a_targets_coder_falls_back_when_removed_and_serves_another_when_reused(
    export, tmp_path, source, key
):
    def coder_names(target):
        layers = msd.export_c(source, tmp_path, target=target).layers
        return [layer.coder for layer in layers if layer.op != "Copy"]

    target, precision, op = key
    own, portable = coder_names(target), coder_names("portable")
    before = export(source, target)
    assert own != portable
    with without(coders, *key):
        assert coder_names(target) == portable
        assert export(source, target) != before
    register("board", precision, op)(coders.need(*key))
    assert coder_names("board") == own
    assert export(source, "board") != export(source)


def test_a_reused_host_coder_brings_its_kernel_along(tmp_path):
    register("board", "any", "Softmax")(coders.need("host", "any", "Softmax"))
    msd.export_c(SOFTMAX, tmp_path, target="board")
    want = run_onnxruntime(SOFTMAX, FEED)
    assert_same(run_exported(tmp_path, [FEED], want, flags=[*WARNINGS, *SANITIZED]), [want])


def test_an_integer_layer_without_its_coder_stays_as_the_model_wrote_it(export, tmp_path):
    assert "arithmetic_int8(" in export(BYTE_ADD)
    with without(coders, "portable", "int8", "Add"):
        assert "arithmetic_int8(" not in export(BYTE_ADD)
    assert "passed" in run_selftest(tmp_path).stdout


@pytest.mark.parametrize("key", [("float32", "Conv"), ("any", "Conv"), ("any", "any")])
def test_a_users_coder_comes_before_ours_whatever_its_key(export, key):
    register("portable", *key)(Vendor)
    assert "vendor();" in export(CONV)
    assert "vendor();" in export(CONV, "cortex-m")
    assert "vendor();" not in export(CONV, "host")


@pytest.mark.parametrize(
    ("source", "precision", "op"),
    [(CONV, "float32", "Conv"), (TRANSPOSE, "any", "Copy")],
    ids=["conv", "copy"],
)
def test_a_subclass_of_our_coder_keeps_its_lowering(export, source, precision, op):
    plain = export(source)

    @register("portable", "any", op)
    class Timed(coders.need("portable", precision, op)):
        def emit(self, context):
            context.emit("tick();")
            super().emit(context)

    timed = export(source)
    assert timed.count("tick();") == 1 and timed.replace("    tick();\n", "") == plain


@pytest.mark.parametrize("parent", ["portable", "cortex-m", "host"])
def test_a_target_inherits_every_coder_and_setting(export, tmp_path, parent):
    def printed(source, target):
        return export(source, target), (tmp_path / "net_weights.h").read_text()

    with register_target("family", extends=parent), register_target("board", extends="family"):
        register("family", "float32", "Softmax")(Vendor)
        assert "vendor();" in export(SOFTMAX, "board")
        assert "vendor();" not in export(SOFTMAX, parent)
        for source in (BYTE_CONV, CHAIN):
            assert printed(source, "board") == printed(source, parent)
    with pytest.raises(ExportError, match="no target 'board'"):
        export(SOFTMAX, "board")


def test_a_targets_alignment_and_index_width(export, tmp_path):
    large = model([node("Relu", "x", "y")], {"x": random(8192)})
    with register_target("board", alignment=16, index_bits=16):
        export(CONV, "board")
        assert "aligned(16)" in (tmp_path / "net_weights.h").read_text()
        with pytest.raises(ExportError, match="an arena of 32,768 bytes"):
            export(large, "board")


def test_a_targets_sources_are_copied_and_come_before_ours(tmp_path):
    sources, out = tmp_path / "board", tmp_path / "out"
    (sources / "embedded").mkdir(parents=True)
    (sources / "seven.h").write_text("/* \u00b5 */\n#define SEVEN 7\n", "utf-8")
    (sources / "embedded" / "dot_f32.h").write_text(
        '#include "../seven.h"\n#include "math.h"\n'
        "#define dot_f32(a, b, n) (*(a) * *(b) * 0 + SEVEN)\n"
    )

    @register("board", "any", "Neg")
    class Scaled(OperatorCoder):
        header = "seven.h"

        def emit(self, context):
            context.include_source(self.header)
            x, y = context.pointer(self.inputs[0]), context.pointer(self.outputs[0])
            context.emit(f"for (int i = 0; i < 4; i++) {y}[i] = SEVEN * {x}[i];")

    feed = {"x": random(2, 3)}
    source = model([node("MatMul", "x w", "m"), node("Neg", "m", "y")], feed, {"w": random(3, 2)})
    want = [np.full((2, 2), 49, np.float32)]
    with register_target("board", sources=sources):
        msd.export_c(source, out, target="board")
        assert_same(run_exported(out, [feed], want), [want])
        assert "\u00b5" in (out / "net_seven.h").read_text("utf-8")
        Scaled.header = "eight.h"
        with pytest.raises(ExportError, match=r"'eight\.h'"):
            msd.export_c(source, out, target="board")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": ""}, "a name"),
        ({"extends": "m4"}, "no target 'm4'; the targets are cortex-m, host, portable"),
        ({"extends": "board"}, "no target 'board'"),
        ({"extends": ["host"]}, "no target"),
        ({"alignment": 24}, "a power of two"),
        ({"index_bits": 0}, "16, 32 or 64"),
        ({"sources": __file__}, "a folder"),
    ],
)
def test_bad_targets_are_refused(arguments, message):
    with pytest.raises(RegistrationError, match=message):
        register_target(**{"name": "board"} | arguments)


@pytest.mark.parametrize("target", ["portable", "cortex-m", "host"])
def test_without_a_graph_builder_each_node_of_a_cluster_is_a_layer(tmp_path, target):
    assert len(msd.export_c(CHAIN, tmp_path, target=target).layers) == 1
    with msd.fusion.builders.clear(), pytest.warns(RuntimeWarning, match="unfused"):
        assert len(msd.export_c(CHAIN, tmp_path, target=target).layers) == 2


def test_a_targets_builder_gives_a_cluster_its_coder_or_passes(tmp_path):
    @msd.fusion.register("board", dynamic=False)
    class Sines(msd.fusion.GraphKernelBuilder):
        def build(self, subgraph):
            if subgraph.ops != ("Sin", "Mul"):
                return None
            gains = subgraph.nodes[1].inputs[1].spec.value

            class ScaledSine(OperatorCoder):
                def emit(self, context):
                    x, y = context.pointer(self.inputs[0]), context.pointer(self.outputs[0])
                    value = f"sinf({x}[i]) * {context.constant(gains)}[i % {gains.size}]"
                    context.emit(f"for (int i = 0; i < {self.outputs[0].size}; i++)")
                    context.emit(f"  {y}[i] = {value};")

            return ScaledSine

    def coder_names(source, target):
        return [layer.coder for layer in msd.export_c(source, tmp_path, target=target).layers]

    other = model([node("Cos", "x", "c"), node("Neg", "c", "y")], FEED)
    with register_target("board"):
        assert coder_names(other, "board") == coder_names(CHAIN, "portable") == ["PortableCoder"]
        assert coder_names(CHAIN, "board") == ["ScaledSine"]
    want = run_onnxruntime(CHAIN, FEED)
    assert_same(run_exported(tmp_path, [FEED], want), [want])
    assert "passed" in run_selftest(tmp_path).stdout


def test_a_builders_python_function_is_never_exported(export):
    class InPython(msd.fusion.GraphKernelBuilder):
        def build(self, subgraph):
            return subgraph.reference

    plain = export(CHAIN, "host")
    msd.fusion.register("cpu", dynamic=False)(InPython)
    assert export(CHAIN, "host") == plain
    msd.fusion.register("host", dynamic=False)(InPython)
    with pytest.raises(ExportError, match=r"'sin'.*needs Python"):
        export(CHAIN, "host")


def test_a_coder_for_a_misspelt_op_is_warned_of():
    class Idle(OperatorCoder):
        def emit(self, context):
            pass

    with pytest.warns(UserWarning, match="did you mean 'ReduceSum'"):
        register("portable", "float32", "reduce_sum")(Idle)
