"""Convolutions and pools."""

#: The ops that each module defines.
OPS = {
    "causal_conv": "CausalConvWithState",
    "conv": "Conv ms_dispatch::FusedConv",
    "conv_transpose": "ConvTranspose ms_dispatch::FusedConvTranspose",
    "deform_conv": "DeformConv",
    "expanded_depthwise": "ms_dispatch::ExpandedDepthwise",
    "pool": "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool",
    "unpool": "MaxUnpool",
}
