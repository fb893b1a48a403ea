"""A decoder's keys and values grow in place, in a stream or in memory that is bound."""

import copy

import numpy as np
import pytest

import ms_dispatch as msd
import ms_dispatch.ort as ort
from ms_dispatch.program import NativeCall, encoding
from ms_dispatch.runtime.caches import find_caches
from tests.support.decoders import FORMS, STATE, caches, decoder, step_feeds
from tests.support.models import (
    assert_same,
    graph,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)

GROUPED = FORMS[0]
every_form = pytest.mark.parametrize("form", FORMS)


class Runs:
    """The loop that a stream stands for."""

    def __init__(self, run, state):
        self.run, self.state = run, state

    def __call__(self, feeds):
        y, picked, keys, values, *others = self.run(feeds | self.state)
        self.state = {"past_keys": keys, "past_values": values}
        return [y, picked, *others]


def loops(net, state, **arguments):
    session = open_session(net, **arguments)
    return session.stream(STATE, state), Runs(lambda feeds: session.run(None, feeds), state)


def assert_in_step(step, runs, feeds):
    assert_same(step(feeds), runs(feeds), 0, 0)
    assert_same(step.state, runs.state, 0, 0)


def kernels(function):
    tasks = (task for program in function.programs for task in program.tasks)
    return {task.action.name for task in tasks if isinstance(task.action, NativeCall)}


@every_form
def test_a_stream_agrees_with_onnxruntime_as_its_cache_outgrows_its_room(form):
    net, length = decoder(form), 0
    step = open_session(net).stream(STATE, caches())
    runs = Runs(lambda feeds: run_onnxruntime(net, feeds), caches())
    for count in (7, 1, 1, 3, 248, 1, 1, 1, 300, 1):
        length += count
        feeds = step_feeds(form, count, length)
        assert_same(step(feeds), runs(feeds), 1e-3, 1e-4)
        assert_same(step.state, runs.state)
    assert kernels(step._function) & {"cache_append", "cache_join"} == {"cache_append"}


@every_form
def test_one_plan_serves_the_prompt_and_the_steps_and_none_copies(form):
    session = open_session(decoder(form))
    step, function = session.stream(STATE, caches()), session._sess.runners.main.function
    step(step_feeds(form, 5, 5))
    planned, arrays = len(function.programs), dict(step._state)
    for length in (6, 7, 8):
        step(step_feeds(form, 1, length))
    assert len(function.programs) == planned and len(step._function.programs) == 1
    assert all(step._state[name] is arrays[name] for name in STATE.values())
    assert "copy" not in kernels(step._function)


@every_form
def test_a_failed_step_changes_nothing(form):
    step, runs = loops(decoder(form), caches(4))
    assert_in_step(step, runs, step_feeds(form, 1, 5))
    for count in (1, 400):
        with pytest.raises(msd.Error, match="out of range"):
            step(step_feeds(form, count, 5 + count, seed=1) | {"pick": np.array(9)})
        assert_same(step.state, runs.state, 0, 0)
    assert_in_step(step, runs, step_feeds(form, 1, 6))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_padded_sequences_and_steps_back_overwrite_only_when_they_succeed(dtype):
    step, runs = loops(decoder(GROUPED, dtype), caches(batch=2, dtype=dtype))
    for count, *lengths in [(5, 5, 2), (1, 6, 3), (1, 7, 4), (2, 7, 5), (6, 11, 9)]:
        feeds = step_feeds(GROUPED, count, *lengths, dtype=dtype)
        with pytest.raises(msd.Error, match="out of range"):
            step(feeds | {"pick": np.array(9), "k": feeds["k"] + 1})
        assert_same(step.state, runs.state, 0, 0)
        assert_in_step(step, runs, feeds)
    assert "cache_join" not in kernels(step._function)


def test_sequences_that_go_on_or_back_give_what_runs_give():
    step, runs = loops(decoder(GROUPED), caches(batch=2))
    draw, lengths = np.random.default_rng(0).integers, np.zeros(2, int)
    for seed in range(100):
        count, size = draw(1, 7), runs.state["past_keys"].shape[2]
        with pytest.raises(msd.Error):
            step(step_feeds(GROUPED, count, count, size + count + draw(1, 99)))
        lengths = np.maximum(lengths - draw(0, 2, 2) * draw(0, 12, 2), 0) + count
        assert_in_step(step, runs, step_feeds(GROUPED, count, *lengths, seed=seed))


def test_a_total_that_leaves_no_room_is_refused():
    for loop in loops(decoder(GROUPED), caches()):
        with pytest.raises(msd.Error, match="'layer'"):
            loop(step_feeds(GROUPED, 3, 0))


@every_form
def test_copies_branch_and_a_reset_starts_again(form):
    initial = caches(3)
    step, runs = loops(decoder(form), initial)
    assert_in_step(step, runs, step_feeds(form, 2, 5))
    twin, twins_runs, kept = copy.copy(step), copy.copy(runs), step.state
    for length in (6, 7):
        assert_in_step(step, runs, step_feeds(form, 1, length))
        assert_in_step(twin, twins_runs, step_feeds(form, 1, length, seed=1))
    assert_same(kept["past_keys"], runs.state["past_keys"][:, :, :5], 0, 0)
    step.reset()
    runs.state = caches(3)
    assert_same([step.state, initial], [runs.state] * 2, 0, 0)
    assert_in_step(step, runs, step_feeds(form, 1, 4, seed=2))


@every_form
@pytest.mark.parametrize("read", ["past_keys", "keys"])
def test_a_cache_that_another_node_reads_is_copied(form, read):
    step, runs = loops(decoder(form, more=[node("Neg", read, "z")], outputs="z"), caches(2))
    for length in (3, 4):
        assert_in_step(step, runs, step_feeds(form, 1, length))
    assert kernels(step._function) >= {"cache_append", "cache_join"}


def test_a_merged_decoder_grows_its_cache_in_the_branch_that_has_one():
    attend = node("Attention", "x all all", "mixed")
    later = graph([node("Concat", "past x", "all", axis=2), attend], outputs="mixed all")
    first = graph([node("Neg", "x", "all"), attend], outputs="mixed all")
    choice = node("If", "use_cache_branch", "y present", then_branch=later, else_branch=first)
    inputs = {name: (np.float32, [1, 2, f"{name}_length", 8]) for name in ("x", "past")}
    net = model([choice], inputs | {"use_cache_branch": (bool, [1])}, {}, "y present", opset=23)
    past = random(1, 2, 0, 8)
    step = open_session(net).stream({"present": "past"}, {"past": past})
    for seed, flag in enumerate([False, True, True, False, True]):
        feeds = {"x": random(1, 2, 2, 8, seed=seed), "use_cache_branch": np.array([flag])}
        y, past = run_onnxruntime(net, feeds | {"past": past})
        assert_same([step(feeds), step.state], [[y], {"past": past}])
    assert kernels(step._function) & {"cache_append", "cache_join"} == {"cache_append"}


@every_form
def test_feeds_that_need_converting_and_parallel_streams(form):
    options = ort.SessionOptions()
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    step = ort.InferenceSession(decoder(form), options).stream(STATE, caches())
    _, runs = loops(decoder(form), caches())
    for length in (1, 2, 3):
        assert_in_step(step, runs, step_feeds(form, 1, length) | {"pick": 0})


@every_form
def test_a_program_that_was_written_has_its_caches_still(form):
    session = open_session(decoder(form))
    session.run(None, step_feeds(form, 3, 3) | caches())
    program = session._sess.runners.main.function.programs[0]
    decoded, _ = encoding.decode(*encoding.encode(program, ()))
    assert len(find_caches(decoded, {2: 3, 3: 4})) == 2


@pytest.mark.parametrize("name", ["cache_append", "cache_commit"])
def test_appends_and_commits_come_from_the_registry(name):
    made = []

    @msd.runtime.register(name)
    class Noted(type(msd.runtime.create(name))):
        def tasks(self):
            made.append(self.node)
            return super().tasks()

    try:
        step, runs = loops(decoder(GROUPED), caches())
    finally:
        msd.runtime.kernels.handles(name)[0].remove()
    assert_in_step(step, runs, step_feeds(GROUPED, 2, 2))
    assert len(made) == (2 if name == "cache_append" else 1)


class Bound:
    """One buffer for each past and present."""

    def __init__(self, engine, net, arrays):
        self.session = engine.InferenceSession(net)
        self.binding, self.arrays = self.session.io_binding(), arrays
        self.binding.bind_output("y")
        for present, past in STATE.items():
            x = arrays[past]
            self.binding.bind_input(past, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
            self.binding.bind_output(present, "cpu", 0, x.dtype, x.shape, x.ctypes.data)

    def __call__(self, feeds):
        for name, x in feeds.items():
            self.binding.bind_cpu_input(name, x)
        self.binding.bind_output("y")
        self.binding.bind_output("picked")
        self.session.run_with_iobinding(self.binding)
        return self.binding.copy_outputs_to_cpu()[0]


def test_a_binding_that_shares_past_and_present_writes_only_the_new_positions():
    import onnxruntime

    ours, theirs = (Bound(each, decoder(GROUPED), caches(9, 2)) for each in (ort, onnxruntime))
    for count, *lengths in [(5, 5, 5), (1, 6, 3), (1, 7, 4)]:
        feeds = step_feeds(GROUPED, count, *lengths)
        assert_same(ours(feeds), theirs(feeds))
        assert_same(ours.arrays, theirs.arrays)
    assert_same(ours.arrays["past_keys"][:, :, 7:], caches(9, 2)["past_keys"][:, :, 7:], 0, 0)


def test_a_bound_step_that_fails_names_the_node_and_changes_nothing():
    bound = Bound(ort, decoder(GROUPED), caches(4))
    for count, length in [(1, 5), (3, 5), (1, 40), (6, 6)]:
        with pytest.raises(RuntimeError, match=r"'layer'.*(past the end|out of range)"):
            bound(step_feeds(GROUPED, count, length))
    with pytest.raises(RuntimeError, match="out of range"):
        bound(step_feeds(GROUPED, 1, 3) | {"pick": np.array(9)})
    assert_same(bound.arrays, caches(4), 0, 0)


def test_a_past_that_is_bound_anew_is_no_longer_written():
    bound, other = Bound(ort, decoder(GROUPED), caches(4)), caches(4)
    bound(step_feeds(GROUPED, 1, 1))
    feeds = step_feeds(GROUPED, 1, 2)
    bound(feeds | other)
    assert_same(other, caches(4), 0, 0)
    assert_same(bound.arrays["past_keys"], run_onnxruntime(decoder(GROUPED), feeds | other)[2])
