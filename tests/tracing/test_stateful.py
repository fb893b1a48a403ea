"""Random programs, each run plain and captured for several calls, with changes in between."""

import itertools
import runpy

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.fusion.background import wait_for_all
from tests.support.captures import assert_alike, outcome
from tests.tracing.stateful_programs import source

pytestmark = pytest.mark.filterwarnings("ignore:the captured function")
CHANGES = [
    lambda model: None,
    lambda model: model.w.fill(0.3),
    lambda model: setattr(model, "on", not model.on),
    lambda model: setattr(model, "level", np.float64(0.6)),
    lambda model: setattr(model, "h", model.w),
    lambda model: model.table.update(bias=np.ones(8)[::2]),
    lambda model: model.step.__globals__.update(GAIN=model.t / 7),
]


def observed(model, step, rng):
    """All that a call gives and leaves, and which of the arrays share memory."""
    x, xs = rng.standard_normal(4), rng.standard_normal(rng.integers(12))
    result = outcome(step, x, xs, int(rng.integers(-2, 9)), rng.random())
    given = [each for each in result if isinstance(each, np.ndarray)]
    arrays = [x, xs, model.h, model.w, model.m, model.table["bias"], *given]
    sharing = [(a is b, np.shares_memory(a, b)) for a, b in itertools.combinations(arrays, 2)]
    return {"result": result, "arguments": (x, xs), "model": model, "sharing": sharing}


def check(seed, folder):
    path = folder / f"program_{seed}.py"
    path.write_text(source(seed))
    plain, twin = (runpy.run_path(str(path))["Model"]() for _ in range(2))
    fast = msd.capture(twin.step)
    for call in range(6):
        got = observed(twin, fast, np.random.default_rng([seed, call]))
        want = observed(plain, plain.step, np.random.default_rng([seed, call]))
        assert_alike(got, want, f"call {call} of {path}")
        for model in (plain, twin):
            CHANGES[(seed + call * 3) % len(CHANGES)](model)
        wait_for_all()
    return fast


@pytest.mark.usefixtures("without_machine_code")
def test_a_few_programs(tmp_path):
    reports = [check(seed, tmp_path).explain() for seed in range(10)]
    assert sum(not report.python_lines for report in reports) >= 4, "many compile whole"


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["none", "cc"])
@pytest.mark.parametrize("seed", range(10, 200))
def test_many_programs(seed, compiler, tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("CC", compiler)
    check(seed, tmp_path)
    assert not [each for each in recwarn if "without machine code" in str(each.message)]
