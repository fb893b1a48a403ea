"""A session imports only what its model needs."""

import subprocess
import sys

from tests.support.models import model, node, random

SCRIPT = """
import sys, numpy, ms_dispatch
ms_dispatch.InferenceSession(sys.argv[1]).run(None, {"x": numpy.ones((2, 8), "f4")})
print(*sys.modules)
"""
UNUSED = """
    codegen tracing fusion.compiled fusion.patterns.quantized fusion.patterns.convolution
    operators.conv.conv ort.binding ort.comparison plan.branches plan.convert
    plan.loops plan.report plan.streams importer.inference ort.dlpack ort.memory ort.profiling
    ort.saving ort.values ort.dimensions
"""


def test_a_dense_layer_loads_no_part_that_it_does_not_use(tmp_path):
    nodes = [node("MatMul", "x w", "m"), node("Relu", "m", "y")]
    path = tmp_path / "layer.onnx"
    path.write_bytes(model(nodes, {"x": random(2, 8)}, {"w": random(8, 8)}))
    loaded = set(subprocess.check_output([sys.executable, "-c", SCRIPT, path], text=True).split())
    assert "ms_dispatch.fusion.patterns.epilogue" in loaded
    assert not loaded & {"onnx", *(f"ms_dispatch.{name}" for name in UNUSED.split())}
