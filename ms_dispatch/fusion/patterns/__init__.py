"""The rewrites. Every module here whose name has no leading underscore is found automatically."""

_PRODUCTS = ("MatMul", "Gemm", "ms_dispatch::FusedGemm")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear")
_NORMS = (
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
)

#: A module listed here is imported, and its rewrites tried, only for a graph that has held one of
#: these ops. That keeps a session's start-up short. Any other module serves every graph.
NEEDED_OPS = {
    "activations": ("Clip", "Div", "Max", "Min", "Mul", "Reciprocal"),
    "attention": ("Softmax",),
    "convolution": _CONVOLUTIONS,
    "fourier": ("Conv",),
    "normalization": ("ReduceMean", "ReduceSum", *_NORMS),
    "phase": ("Atan",),
    "products": (*_PRODUCTS, "Gather"),
    "quantized": (*_QUANTIZED, "ms_dispatch::IntegerConv", "ms_dispatch::IntegerMatMul"),
    "quantized_layers": (*_QUANTIZED, "MaxPool"),
    "slices": ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Slice", "Split"),
    "softmax": ("ReduceMax",),
    "subnormals": ("Conv",),
}
