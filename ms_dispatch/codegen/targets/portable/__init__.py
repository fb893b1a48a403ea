"""The portable target: C99 that any compiler builds.

Its coders call the functions of csrc/embedded or describe plain loops, keep their weights unpadded,
and ask for next to no scratch.
"""

from ms_dispatch import fusion, native, operators
from ms_dispatch.codegen.registry import register, register_target
from ms_dispatch.codegen.target import PORTABLE
from ms_dispatch.codegen.targets.portable import (  # noqa: F401
    attention,
    conversions,
    forests,
    fourier,
    indexing,
    integer,
    linear_systems,
    lines,
    packed,
    products,
    recurrent,
    resize,
    rows,
    stepped,
    windows,
)
from ms_dispatch.codegen.targets.portable.printing import PLANNERS_OPS, PortableCoder
from ms_dispatch.fusion.interpreted import InterpreterBuilder
from ms_dispatch.graph.traced import APPEND, LOAD, REQUIRE, SLIDE, STORE

#: Besides the pointwise ones, the ops that a session lowers to views and copies.
_MOVING_OPS = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Expand", "ConstantOfShape", "Size", "Concat", "Gather", "Tile", "Pad", "Range"),
    *("DepthToSpace", "SpaceToDepth"),
    *(LOAD, SLIDE, STORE, REQUIRE, APPEND, "ms_dispatch::After"),
)

register_target(PORTABLE, extends=None, sources=native.csrc_folder())
for _op in (*PLANNERS_OPS, *_MOVING_OPS, *(op.key for op in operators.definitions() if op.formula)):
    register(PORTABLE, "any", _op)(PortableCoder)
# The interpreter's task carries the cluster's Expression, which is printed as one loop.
fusion.register(PORTABLE, dynamic=False)(InterpreterBuilder)
