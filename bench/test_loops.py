"""Unchanged NumPy programs under capture, beside NumPy and beside a rewrite for numba."""

import copy
from importlib.util import find_spec

import numpy as np
import pytest

import ms_dispatch as msd
from bench import loop_programs as programs
from ms_dispatch.fusion.background import wait_for_all

#: Each program's title, and what makes it with fresh state.
PROGRAMS = {
    "decoder": ("GPT-2 decoder with a KV cache, 48 tokens", lambda: programs.Decoder().forward),
    "gru": ("GRU over 3 sequences", lambda: programs.gru),
    "kalman": ("Kalman filter, 200 updates", lambda: programs.Kalman().update),
    "viterbi": ("Viterbi decoding of 3 sequences", lambda: programs.viterbi),
    "nms": ("Non-maximum suppression of 8 frames", lambda: programs.nms),
    "log_mel": ("Log-mel front end on 8 clips", lambda: programs.log_mel),
    "biquad": ("Biquad filter on 12 blocks of 256", lambda: programs.Biquad().process),
    "heat": ("Heat on 4 plates of 64 x 64, 25 steps", lambda: programs.heat),
}


def one_pass(step, feeds):
    feeds = copy.deepcopy(feeds)
    return lambda: [step(*arguments) for arguments in feeds]


@pytest.mark.parametrize("name", PROGRAMS)
def test_loop(race, name):
    title, make = PROGRAMS[name]
    steps = {"ours": msd.capture(make(), strict=True), "NumPy": make()}
    if find_spec("numba"):
        from bench import loop_rewrites

        steps["numba"] = getattr(loop_rewrites, f"{name}_for_numba")()
    feeds = getattr(programs, f"{name}_feeds")(np.random.default_rng(0))
    passes = {contender: one_pass(step, feeds) for contender, step in steps.items()}
    for each in passes.values():
        each()
    wait_for_all()
    race("Captured loops", title, **passes)
