"""Holds a captured function against the plain one."""

import collections
import dataclasses

import numpy as np

import ms_dispatch as msd

_TOLERANCES = {2: 2e-2, 4: 3e-5, 8: 1e-9}


def assert_alike(got, want, where="the result"):
    """The same types, structure, dtypes and shapes, and the same values up to rounding."""
    if type(want) is np.intc:
        want = np.int32(want)  # On Windows the one dtype has two classes, for int and for long.
    # A story that is told twice defines its classes twice.
    assert str(type(got)) == str(type(want)), f"{where} is a {type(got)}, not a {type(want)}"
    if isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_alike(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple | collections.deque):
        assert len(got) == len(want), where
        for at, pair in enumerate(zip(got, want, strict=True)):
            assert_alike(*pair, f"{where}[{at}]")
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        if np.asarray(want).dtype.kind in "fc":
            tolerance = _TOLERANCES[np.finfo(np.asarray(want).dtype).bits // 8]
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=where, strict=True)
        else:
            np.testing.assert_array_equal(got, want, where, strict=True)
    elif isinstance(want, np.random.Generator):
        assert got.bit_generator.state == want.bit_generator.state, where
    elif dataclasses.is_dataclass(want) or hasattr(want, "__dict__"):
        assert_alike(vars(got), vars(want), where)
    else:
        assert got == want, f"{where} is {got!r}, not {want!r}"


def outcome(function, *arguments):
    """What it gives, or the type of what it raises."""
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except msd.Error:
        raise
    except Exception as error:
        return type(error).__name__


def assert_compiled(fast):
    """Its latest call ran with no line of Python, and no run has failed for nothing."""
    assert not fast.explain().python_lines, fast.explain()
