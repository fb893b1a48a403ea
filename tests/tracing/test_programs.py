"""Ordinary programs compile as they stand, and do what they did, call after call."""

import copy
import linecache

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.fusion.background import wait_for_all
from tests.support.captures import assert_alike
from tests.tracing.programs import MIXED, PROGRAMS

SLOW_TO_PLAN = ("beam_search_in_lists", "breadth_first", "k_means")


@pytest.mark.usefixtures("without_machine_code")
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in SLOW_TO_PLAN])
def test_program_as_tasks(name):
    check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_as_machine_code(name):
    check(name)


def check(name):
    make, feed = PROGRAMS[name]
    plain, twin, rng = make(), make(), np.random.default_rng(0)
    fast = msd.capture(twin, strict=not MIXED[name])
    for _ in range(6):
        arguments = feed(rng)
        copies = copy.deepcopy(arguments)
        assert_alike(fast(*copies), plain(*arguments))
        assert_alike(copies, arguments, "the arguments")
        assert_alike(twin, plain, "the state")
        wait_for_all()
    texts = [linecache.getline(each.file, each.line) for each in fast.explain().python_lines]
    assert len(texts) == len(MIXED[name]), fast.explain()
    assert all(word in text for word, text in zip(MIXED[name], texts, strict=True))
    assert fast.explain().tasks
