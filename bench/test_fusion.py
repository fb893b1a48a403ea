"""Fused pointwise kernels from each builder, beside no fusion, NumPy and numexpr."""

from functools import partial

import numexpr
import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.fusing import model_of, open_unfused
from tests.support.models import open_session, random

#: Each expression as ONNX ops, as NumPy and as numexpr spell it.
EXPRESSIONS = {
    "polynomial": (
        "(x * z + x) * (x - z) + z * z",
        lambda x, z: (x * z + x) * (x - z) + z * z,
        "(x * z + x) * (x - z) + z * z",
    ),
    "gated": (
        "Where(Greater(x, z), Tanh(x), Exp(z)) * x - Abs(x - z)",
        lambda x, z: np.where(x > z, np.tanh(x), np.exp(z)) * x - np.abs(x - z),
        "where(x > z, tanh(x), exp(z)) * x - abs(x - z)",
    ),
}
SHAPES = {
    "128 floats": ((128,), (128,)),
    "1,000 rows of 24 and one row": ((1000, 24), (24,)),
    "a million floats": ((1_000_000,), (1_000_000,)),
}


@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_builders(race, name, size, tmp_path, monkeypatch):
    monkeypatch.setenv("MS_DISPATCH_CACHE", str(tmp_path))
    numexpr.set_num_threads(1)
    as_ops, as_numpy, as_numexpr = EXPRESSIONS[name]
    feeds = {"x": random(*SHAPES[size][0]), "z": random(*SHAPES[size][1], seed=1)}
    static = model_of(as_ops, feeds)
    dynamic = model_of(as_ops, {key: (x.dtype, [None] * x.ndim) for key, x in feeds.items()})
    with msd.fusion.use_compiler():
        compiled = open_session(static)
    sessions = {
        "ours": open_session(dynamic),
        "static builder": open_session(static),
        "cc builder": compiled,
        "unfused": open_unfused(static),
    }
    for session in sessions.values():
        np.testing.assert_allclose(session.run(None, feeds)[0], as_numpy(**feeds), 1e-5, 1e-5)
    race(
        "Fusion",
        f"{name}, {size}",
        **{key: partial(session.run, None, feeds) for key, session in sessions.items()},
        NumPy=partial(as_numpy, **feeds),
        numexpr=partial(numexpr.NumExpr(as_numexpr, [("x", float), ("z", float)]), *feeds.values()),
    )
