"""Ops that compute each element by itself."""

#: The ops that each module defines.
OPS = {
    "activations": """
        Celu Elu GeGLU Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu Shrink Sigmoid
        Softplus Softsign SwiGLU Swish ThresholdedRelu
    """,
    "bit_packing": "Pack Unpack",
    "cast": "BitCast Cast CastLike",
    "complex_parts": "ms_dispatch::Complex ms_dispatch::Parts",
    "dropout": "Dropout",
    "elementary": """
        ms_dispatch::Atan2 ms_dispatch::Cbrt ms_dispatch::CopySign ms_dispatch::Erfc
        ms_dispatch::Exp2 ms_dispatch::Hypot ms_dispatch::Log10 ms_dispatch::Log2
    """,
    "pointwise": """
        Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Ceil Clip Cos Cosh Div Equal Erf Exp Expm1 Floor Greater GreaterOrEqual IsInf
        IsNaN Less LessOrEqual Log Log1p Max Mean Min Mod Mul Neg Not Or Pow Reciprocal Round Sign
        Sin Sinh Sqrt Sub Sum Tan Tanh Where Xor
    """,
}
