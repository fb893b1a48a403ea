"""Wrappers that call `next`, in cells that are run again."""

import numpy as np
import pytest

import ms_dispatch as msd

F32, F64 = np.ones(2, np.float32), np.ones(2)
FUNCTION = "def wrapper(x): return [{n}, *wrapper.next(x)]"
NAMED_CELLS = [
    f"@op.register(precision='float32')\n{FUNCTION}",
    f"@op.register(priority={{n}}, when=lambda x: x.ndim == 1)\n{FUNCTION}",
    f"@op.register(precision='float64')\n@op.register(precision='float32')\n{FUNCTION}",
    "@op.register()\nclass Wrapper:\n def __call__(self, x): return [{n}, *Wrapper.next(x)]",
    "def rest(x): return wrapper.next(x)\n@op.register()\ndef wrapper(x): return [{n}, *rest(x)]",
]
OTHER_CELLS = [
    "kernel = op.register()(lambda x: [{n}, *kernel.next(x)])",
    f"@op.register()\n@(lambda f: lambda x: f(x))\n{FUNCTION}",
    f"@op.register(precision='float32' if {{n}} else 'any')\n{FUNCTION}",
]


@pytest.fixture
def op():
    return msd.op(lambda x: [])


@pytest.mark.parametrize("cell", NAMED_CELLS + OTHER_CELLS)
def test_only_the_latest_definition_runs(op, cell):
    notebook, counts = {"op": op}, set()
    for n in range(3):
        exec(cell.format(n=n), notebook)
        assert op(F32) == [n]
        counts.add(len(op.kernels))
    assert (len(counts) == 1) == (cell in NAMED_CELLS)


def test_wrappers_of_one_name_at_two_places_both_stay(op):
    notebook = {"op": op}
    for n, precision in enumerate(["float32", "float64"]):
        exec(f"@op.register(precision='{precision}')\n{FUNCTION.format(n=n)}", notebook)
    assert (op(F32), op(F64)) == ([0], [1])


def test_wrappers_with_a_variable_each_are_chained(op):
    def wrap(n):
        @op.register()
        def wrapper(x):
            return [n, *wrapper.next(x)]

    wrap(0)
    wrap(1)
    for n in (2, 3):
        exec(f"@op.register()\n{FUNCTION.format(n=n)}", {"op": op})
    assert op(F32) == [3, 2, 1, 0]


def test_a_plain_kernel_that_is_defined_again_is_only_shadowed(op):
    notebook = {"op": op}
    for n in range(2):
        exec(f"@op.register()\ndef plain(x): return {n}", notebook)
    notebook["plain"].remove()
    assert op(F32) == 0
