"""The rewrites. A module is imported when a graph first needs it, which keeps start-up short."""

_PRODUCTS = ("MatMul", "Gemm", "ms_dispatch::FusedGemm")
_QUANTIZED_PRODUCTS = ("ms_dispatch::IntegerMatMul", "ms_dispatch::PackedMatMul")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear")
_NORMS = (
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
)

#: Every module of rewrites. It serves the graphs that have held one of its ops, or with none, all.
MODULES: dict[str, tuple[str, ...]] = {
    "activations": ("Clip", "Div", "Max", "Min", "Mul", "Reciprocal"),
    "attention": ("Attention", "Softmax"),
    "convolution": _CONVOLUTIONS,
    "dead_filters": ("Conv",),
    "epilogue": (),
    "fourier": ("Conv",),
    "normalization": ("ReduceMean", "ReduceSum", *_NORMS),
    "packed_weights": ("Cast", "DequantizeLinear", "ms_dispatch::PackedGather"),
    "padding": (*_PRODUCTS, *_QUANTIZED_PRODUCTS),
    "phase": ("Atan",),
    "products": (*_PRODUCTS, "Gather"),
    "quantized": (*_QUANTIZED, "ms_dispatch::IntegerConv", "ms_dispatch::IntegerMatMul"),
    "quantized_layers": (*_QUANTIZED, "MaxPool"),
    "simplify": (),
    "slices": ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Slice", "Split"),
    "softmax": ("ReduceMax",),
    "subnormals": ("Conv",),
    "unread_rows": ("Gather", "Slice"),
}
#: Those with rewrites for the stages up to "quantized". The others wait for the ops that it leaves.
EARLY = ("packed_weights", "quantized", "quantized_layers", "simplify")
