"""NumPy's and `math`'s functions as nodes. Importing this fills the tables in `tracing.table`."""

from ms_dispatch.tracing.library import (  # noqa: F401
    derived,
    fourier,
    indexing,
    linear_algebra,
    making,
    methods,
    numerical,
    ordering,
    python_math,
    reductions,
    shaping,
    ufuncs,
)
