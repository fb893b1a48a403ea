"""Pins that are made by hand, and those that a tuning file keeps."""

import codecs
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import _providers
from ms_dispatch.dispatch import entry_of, tuning
from ms_dispatch.errors import InputError, RegistrationError
from tests.support.models import model, node, open_session

pytestmark = pytest.mark.usefixtures("msd_registries")

X = np.ones(8, np.float32)
VERSION_1 = Path(__file__).with_name("tuning_v1.json")


def define(ran=None, version=1):
    """An op whose usual kernel is "slow"."""

    def kernel(name):
        return lambda x, gain: (ran if ran is not None else []).append(name) or x * gain

    op = msd.op(name="Scale", domain="test", shape=lambda x: x)(lambda x, *, gain=2.0: x * gain)
    op.register(name="quick", version=version)(kernel("quick"))
    op.register(name="slow")(kernel("slow"))
    return op


@pytest.fixture
def timed(monkeypatch):
    """Lists each timing, by a clock that favours "quick" on a CPU of a known name."""
    timings = []

    def time(calls):
        timings.append(calls)
        return {kernel: 1e-6 * (1 + (kernel.name != "quick")) for kernel in calls}

    monkeypatch.setattr(tuning, "_time", time)
    monkeypatch.setattr(_providers, "cpu_name", lambda: "Test CPU")
    return timings


@pytest.fixture
def path(tmp_path, timed):
    return Path(shutil.copy(VERSION_1, tmp_path / "tuning.json"))


def test_a_pin_decides_calls_and_sessions_until_it_is_removed():
    ran = []
    op = define(ran)
    op(X)
    with op.pin(op.kernels[1], when=lambda x, gain: x.size > 4 and gain == 2) as pin:
        assert op.pins == (pin,) and "test_pins.py" in op.explain(X)
        op(X), op(X[:2]), op(X, gain=3)
        net = model([node("test::Scale", "x", "y")], {"x": (np.float32, ["n"])})
        session = open_session(net)
    op(X), session.run(None, {"x": X}), session.run(None, {"x": X[:2]})
    assert ran == ["slow", "quick", "slow", "slow", "slow", "quick", "slow"] and not op.pins


def test_the_newest_pin_whose_kernel_fits_wins():
    op = define()
    doubles = op.register(precision="float64", priority=-1)(lambda x: -x)
    op.pin(op.reference), op.pin(doubles)
    assert op.resolve(X) is op.reference and op(X.astype(float))[0] == -1


def test_a_pin_takes_a_registered_kernel_of_its_op():
    op = define()
    with op.register()(abs) as gone:
        pass
    for kernel in (gone, msd.ops.relu.reference, abs, "quick"):
        with pytest.raises(RegistrationError, match="not a registered kernel"):
            op.pin(kernel)
    with pytest.raises(RegistrationError, match="when="):
        op.pin(op.reference, when=True)


@pytest.mark.parametrize("resave", [bytes, lambda b: codecs.BOM_UTF8 + b.replace(b"\n", b"\r\n")])
def test_a_file_of_version_1_pins_an_op_that_is_defined_later(path, resave):
    path.write_bytes(resave(path.read_bytes()))
    ran = []
    with msd.tuning(path):
        op = define(ran)
        op(X), op(X[:4]), op(X, gain=3), op(X.astype(float))
        assert str(path) in op.explain(X)
        assert entry_of(op).pins[0].description.startswith("('test::Scale', 'quick'")
    op(X)
    assert ran == ["quick", "slow", "slow", "slow", "slow"] and not op.pins


def test_tune_takes_the_files_answer_and_its_pin_outlasts_the_block(path, timed):
    op = define()
    with msd.tuning(path):
        pin = msd.tune(op, (X,))
        assert op.pins == (pin,) and pin.timings[pin.kernel] == 1e-6
    assert not timed and op.resolve(X).name == "quick"
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_a_files_pin_can_be_removed(path):
    op = define()
    with msd.tuning(path):
        op.pins[0].remove()
        assert op.resolve(X).name == "slow"


@pytest.mark.parametrize("change", ["version", "kernels", "cpu", "attributes", "shape", "dtype"])
def test_any_other_key_is_timed_and_added(path, timed, monkeypatch, change):
    before = json.loads(path.read_text())["entries"]
    op = define(version=2 if change == "version" else 1)
    if change == "kernels":
        op.register(name="third", priority=-1)(lambda x: x + x)
    if change == "cpu":
        monkeypatch.setattr(_providers, "cpu_name", lambda: "Third CPU")
    x = {"shape": X[:5], "dtype": X.astype(float)}.get(change, X)
    attributes = {"gain": 0.1} if change == "attributes" else {}
    with msd.tuning(path):
        assert op.resolve(x, **attributes).name == "slow"
        msd.tune(op, (x,), attributes).remove()
    assert len(timed) == 1 and json.loads(path.read_text())["entries"][:-1] == before
    with msd.tuning(path):
        assert op.resolve(x, **attributes).name == "quick"


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-9],
        lambda b: b"[]",
        lambda b: b"\xff\xfe\xfd",
        lambda b: b.replace(b'"version": 1', b'"version": 2'),
        lambda b: b.replace(b'"fastest": "quick"', b'"fastest": "gone"'),
        lambda b: b.replace(b"[8]", b'["8"]'),
        lambda b: b.replace(b'"scope"', b'"other"'),
    ],
)
def test_a_damaged_file_is_an_error_and_stays_as_it_is(path, damage):
    damaged = damage(path.read_bytes())
    with msd.tuning(path):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"tuning\.json"):
            msd.tune(define(), (X[:3],))
    with pytest.raises(InputError, match=r"tuning\.json"):
        msd.tuning(path)
    assert path.read_bytes() == damaged


WRITER = """
import sys, numpy as np, ms_dispatch as msd
from ms_dispatch.dispatch import tuning
tuning._time = lambda calls: dict.fromkeys(calls, 1.0)
with msd.tuning(sys.argv[1]):
    print(flush=True), input()
    for size in range(int(sys.argv[2]), 30, 2):
        msd.tune(msd.op(name="Same")(np.copy), (np.ones(size),))
"""


def test_two_processes_lose_none_of_each_others_entries(tmp_path):
    path, pipes = tmp_path / "tuning.json", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, path, "0"], **pipes) as even,
        subprocess.Popen([sys.executable, "-c", WRITER, path, "1"], **pipes) as odd,
    ):
        even.stdout.readline(), odd.stdout.readline()
        for writer in (even, odd):
            writer.stdin.write(b"\n"), writer.stdin.close()
    entries = json.loads(path.read_text())["entries"]
    assert sorted(entry["inputs"][0]["shape"][0] for entry in entries) == list(range(30))
