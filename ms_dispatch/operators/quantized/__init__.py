"""Quantisation, and the layers that compute on integers."""

#: The ops that each module defines.
OPS = {
    "integer_conv": "ConvInteger QLinearConv ms_dispatch::IntegerConv",
    "integer_conv_add": "ms_dispatch::IntegerConvAdd",
    "integer_layers": """
        ms_dispatch::IntegerAdd ms_dispatch::IntegerMul ms_dispatch::IntegerSoftmax
        ms_dispatch::Lookup
    """,
    "integer_lstm": "ms_dispatch::IntegerLSTM",
    "integer_matmul": "MatMulInteger QLinearMatMul ms_dispatch::IntegerMatMul",
    "integer_pool": "ms_dispatch::IntegerAveragePool ms_dispatch::IntegerMaxPool",
    "packed_blocks": "DequantizePacked",
    "packed_matmul": """
        ms_dispatch::ExpandWeights ms_dispatch::PackedGather ms_dispatch::PackedMatMul
    """,
    "quantize": "DequantizeLinear DynamicQuantizeLinear QuantizeLinear",
    "stepped": "ms_dispatch::FusedSteps",
}
