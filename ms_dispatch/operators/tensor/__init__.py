"""Ops that make, move or select elements."""

#: The ops that each module defines.
OPS = {
    "indexing": """
        GatherElements GatherND ReverseSequence Scatter ScatterElements ScatterND TensorScatter
    """,
    "masks": """
        Compress EyeLike NonZero OneHot Trilu Unique ms_dispatch::CountTrue ms_dispatch::LocateTrue
    """,
    "movement": "Concat Gather Tile",
    "padding": "Pad",
    "random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "shapes": "ConstantOfShape Range Shape Size",
    "slicing": "Slice Split",
    "statements": "ms_dispatch::After ms_dispatch::Append ms_dispatch::Require",
    "views": "Expand Flatten Identity Reshape Squeeze Transpose Unsqueeze",
    "windows": "ms_dispatch::Frames ms_dispatch::Load ms_dispatch::Slide ms_dispatch::Store",
}
