"""The trace that `enable_profiling` leaves."""

import gc
import json
from pathlib import Path

import pytest

import ms_dispatch as msd
from ms_dispatch import ort
from tests.support.models import model, node, random
from tests.support.processes import needs_posix, run_script

FEED = {"x": random(4)}
CONTENT = model([node("Exp", "x", "y", name="grow")], FEED)


def profiled(prefix, runs=1):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(prefix)
    session = ort.InferenceSession(CONTENT, options)
    for _ in range(runs):
        session.run(None, FEED)
    return session


def runs_in(folder):
    traces = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return sorted(sum(event["cat"] == "Node" for event in trace) for trace in traces)


def test_events_are_named_as_onnxruntimes_tools_expect(tmp_path):
    run, task = json.loads(Path(profiled(tmp_path / "p").end_profiling()).read_text())
    assert (run["name"], task["name"]) == ("model_run", "grow_kernel_time")
    assert task["args"]["provider"] == "CPUExecutionProvider"
    assert 0 <= run["ts"] <= task["ts"] <= run["ts"] + run["dur"]
    assert type(task["dur"]) is int and task["dur"] > 0


def test_a_trace_is_written_once_when_the_session_ends(tmp_path):
    asked, unasked = profiled(tmp_path / "p", 1), profiled(tmp_path / "p", 2)
    assert asked.end_profiling() == asked.end_profiling()
    assert runs_in(tmp_path) == [1]
    del asked, unasked
    gc.collect()
    assert runs_in(tmp_path) == [1, 2]


def test_sessions_of_one_instant_keep_their_own_traces(tmp_path):
    sessions = [profiled(tmp_path / "p", runs) for runs in (1, 2, 3)]
    for session in sessions:
        session._sess.runners.recording._stem = str(tmp_path / "p_now")
        session.end_profiling()
    assert runs_in(tmp_path) == [1, 2, 3]


@needs_posix
def test_each_process_writes_its_own_runs_at_exit(tmp_path):
    run_script(f"""
        import os, numpy, ms_dispatch.ort as ort
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, {str(tmp_path / "p")!r}
        session, feed = ort.InferenceSession({CONTENT!r}, options), dict(x=numpy.ones(4, "f"))
        session.run(None, feed)
        for runs in (0, 3):
            if not os.fork():
                [session.run(None, feed) for _ in range(runs)]
                sys.exit()
            os.wait()
    """)
    assert runs_in(tmp_path) == [1, 3]


def test_a_relative_prefix_is_taken_from_where_the_session_began(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = profiled("p")
    monkeypatch.chdir(tmp_path.parent)
    assert Path(session.end_profiling()).parent == tmp_path


def test_a_trace_that_cannot_be_written_is_missed_aloud(tmp_path):
    session = profiled(tmp_path / "later" / "p")
    with pytest.raises(msd.Error, match="cannot write the profile"):
        session.end_profiling()
    with pytest.warns(UserWarning, match="cannot write the profile"):
        del session
        gc.collect()
