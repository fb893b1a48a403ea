"""Ops outside the standard: onnxruntime's `com.microsoft`, and those that ONNX has withdrawn."""

#: The ops that each module defines.
OPS = {
    "decoder": "com.microsoft::GroupQueryAttention com.microsoft::RotaryEmbedding",
    "experts": "com.microsoft::MoE com.microsoft::QMoE",
    "forerunners": """
        com.microsoft::ConvTransposeWithDynamicPads com.microsoft::GridSample com.microsoft::Range
        com.microsoft::Trilu
    """,
    "hashing": "com.microsoft::MurmurHash3",
    "image": "com.microsoft::CropAndResize",
    "layers": """
        com.microsoft::DynamicQuantizeLSTM com.microsoft::FusedConv com.microsoft::FusedGemm
    """,
    "linalg": "com.microsoft::CDist com.microsoft::Inverse",
    "low_bit": """
        com.microsoft::GatherBlockQuantized com.microsoft::MatMulBnb4 com.microsoft::MatMulNBits
    """,
    "qlinear": """
        com.microsoft::DequantizeLinear com.microsoft::NhwcMaxPool com.microsoft::QGemm
        com.microsoft::QLinearAdd com.microsoft::QLinearAveragePool com.microsoft::QLinearConcat
        com.microsoft::QLinearConv com.microsoft::QLinearGlobalAveragePool
        com.microsoft::QLinearLeakyRelu com.microsoft::QLinearMul com.microsoft::QLinearSigmoid
        com.microsoft::QLinearSoftmax com.microsoft::QLinearWhere com.microsoft::QuantizeLinear
    """,
    "transformer": """
        SimplifiedLayerNormalization com.microsoft::Attention com.microsoft::BiasGelu
        com.microsoft::DynamicQuantizeMatMul com.microsoft::EmbedLayerNormalization
        com.microsoft::FastGelu com.microsoft::FusedMatMul com.microsoft::Gelu
        com.microsoft::MatMulIntegerToFloat com.microsoft::MultiHeadAttention
        com.microsoft::QAttention com.microsoft::QEmbedLayerNormalization com.microsoft::QuickGelu
        com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization
    """,
    "withdrawn": "Affine Crop DynamicSlice ImageScaler ParametricSoftplus ScaledTanh",
}
