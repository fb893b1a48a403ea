"""The coders of the target "capture". A node with none is called out to."""

from ms_dispatch.codegen.jit.coders import (  # noqa: F401
    control,
    indexing,
    linear_systems,
    pointwise,
    products,
    reductions,
    shaping,
    sorting,
    windows,
)
