"""A board of one's own: the Cortex-M target, with one layer from the vendor's library.

    python export.py FOLDER

Every other layer keeps its Cortex-M kernel, and still takes turns with its neighbours.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import ms_dispatch as msd

msd.codegen.register_target(
    "my-board", extends="cortex-m", alignment=16, sources=Path(__file__).parent / "sources"
)


@msd.codegen.register("my-board", "float32", "LeakyRelu")
class BoardLeakyRelu(msd.codegen.OperatorCoder):
    layout = "any"  # It is pointwise, so the order of the elements does not matter.

    def emit(self, context):
        (x,), (y,) = self.inputs, self.outputs
        alpha = context.literal(self.node.attributes["alpha"])
        context.include_source("board_activations.h")
        context.emit(
            f"board_leaky_relu({context.pointer(x)}, {context.pointer(y)}, {x.size}, {alpha});"
        )


def small_network():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[1, 1, 32, 32] x) => (float[1, 8, 1, 1] y) {
            edges = Conv(x, first)
            active = LeakyRelu<alpha = 0.1>(edges)
            features = Conv(active, second)
            y = GlobalAveragePool(features)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"first": (8, 1, 3, 3), "second": (8, 8, 3, 3)}.items():
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


if __name__ == "__main__":
    report = msd.export_c(small_network(), sys.argv[1], target="my-board")
    for layer in report.layers:
        print(f"{layer.op}: {layer.coder}")
    print(f"{report.ram_bytes:,} bytes of RAM")
