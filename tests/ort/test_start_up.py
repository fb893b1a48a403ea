"""A cold start imports only what its model needs."""

import numpy as np
import pytest

from tests.support.models import model, node, random
from tests.support.processes import run_script

UNUSED = """
    cli codegen eager foreign tracing fusion.compiled fusion.padding importer.external
    importer.inference importer.standard operators.conv.conv operators.reduction.reduce
    ort.binding ort.comparison ort.dimensions ort.dlpack ort.memory ort.profiling ort.saving
    ort.values plan.branches plan.convert plan.loops plan.report plan.streams runtime.builtin
    runtime.kernel runtime.stream storage.code_panels
    fusion.patterns.attention fusion.patterns.convolution fusion.patterns.quantized
"""
SLOW_TO_IMPORT = """
    concurrent ctypes.util decimal difflib filelock google hashlib importlib.metadata logging
    ml_dtypes numpy.ma numpy.random onnx pathlib rich shutil subprocess tempfile
"""


@pytest.fixture
def path(tmp_path):
    nodes = [node("Cast", "x", "f", to=1), node("MatMul", "f w", "m"), node("Relu", "m", "y")]
    path = tmp_path / "layer.onnx"
    path.write_bytes(model(nodes, {"x": np.ones((2, 8))}, {"w": random(8, 8)}))
    return path


def test_a_dense_layer_loads_no_part_that_it_does_not_use(path):
    script = f"""
        import numpy
        before = set(sys.modules)
        import ms_dispatch
        ms_dispatch.InferenceSession({str(path)!r}).run(None, dict(x=numpy.ones((2, 8))))
        print(*sys.modules.keys() - before)
    """
    loaded = set(run_script(script).split())
    assert "ms_dispatch.fusion.patterns.epilogue" in loaded
    assert not loaded & {f"ms_dispatch.{name}" for name in UNUSED.split()}
    assert not loaded & set(SLOW_TO_IMPORT.split())
    assert "ms_dispatch.runtime.cache.flattening" in loaded, "the plan was to be written"


def test_integer_layers_load_no_rewrites_of_float_ones(tmp_path):
    nodes = [
        node("DequantizeLinear", "x scale", "real"),
        node("DequantizeLinear", "w scale", "filters"),
        node("Conv", "real filters", "sums"),
        node("QuantizeLinear", "sums scale", "y"),
    ]
    weights = {"w": np.ones((4, 4, 1, 1), np.int8), "scale": np.array(0.5, np.float32)}
    path = tmp_path / "layer.onnx"
    path.write_bytes(model(nodes, {"x": np.ones((1, 4, 2, 2), np.uint8)}, weights))
    script = f"import ms_dispatch; ms_dispatch.InferenceSession({str(path)!r}); print(*sys.modules)"
    prefix, loaded = "ms_dispatch.fusion.patterns.", run_script(script).split()
    assert prefix + "quantized" in loaded
    assert not {prefix + "convolution", prefix + "fourier", prefix + "subnormals"} & set(loaded)


def test_runtime_kernels_that_load_after_a_session_are_ours_to_it(path):
    script = f"""
        import ms_dispatch as msd
        snapshot = msd.InferenceSession({str(path)!r})._sess.source.snapshot
        msd.runtime.register("memcpy")(type("Mine", (msd.runtime.RuntimeKernel,), {{}}))
        for kernels in (snapshot.runtime_kernels, msd.runtime.kernels):
            print(type(kernels.create("memcpy")).__name__)
    """
    assert run_script(script).split() == ["Memcpy", "Mine"]
