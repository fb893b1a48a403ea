"""The cache's files: damage, races, privacy and size."""

import gc
import os
import re
import stat
import subprocess
import sys
from collections import defaultdict

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch import cache_folder as folder_module
from ms_dispatch import ort
from tests.support.caching import (
    FOUND,
    X,
    assert_identical,
    files_in,
    layer,
    note,
    uncached,
    warm,
)
from tests.support.models import model, node, random
from tests.support.processes import needs_posix, run_script


def test_spoiled_entries_are_rebuilt(tmp_path, cache_folder):
    paths = [tmp_path / f"{seed}.onnx" for seed in range(2)]
    for seed, path in enumerate(paths):
        # One has files that are mapped, and the other files that are read.
        onnx.save(layer(seed, width=8 + 9000 * seed), path)
    asked = (None, ["z"])
    want = {path: [uncached(path).run(names, X) for names in asked] for path in paths}
    rng, outcomes = np.random.default_rng(0), defaultdict(int)
    for _ in range(40):
        for path in paths:
            session = msd.InferenceSession(path)
            assert_identical([session.run(names, X) for names in asked], want[path])
            outcomes[session.explain().cache.partition(";")[0]] += 1
        file, other = rng.choice(files_in(cache_folder), 2, replace=False)
        whole = file.read_bytes()
        near_end = rng.integers(len(whole) - min(len(whole), 300), len(whole))
        at = rng.choice([rng.integers(len(whole)), near_end])
        spoiled = [
            whole[:at],
            whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :],
            whole[:at] + bytes(len(whole) - at),
            whole + rng.bytes(9),
            rng.bytes(len(whole)),
            other.read_bytes(),
            None,
        ][rng.integers(7)]
        file.unlink()
        if spoiled is not None:
            file.write_bytes(spoiled)
            file.chmod(0o600)
    assert outcomes[FOUND] > 20 and outcomes["planned here, as its entry was damaged"] > 5
    for path in paths:
        note(path)
        assert note(path) == FOUND


def test_a_damaged_copy_of_the_model_is_passed_over(path, cache_folder):
    note(path)
    (copy,) = cache_folder.rglob("model")
    copy.write_bytes(b"\xff" + copy.read_bytes()[1:])
    assert_identical(msd.InferenceSession(path).run(["z"], X), uncached(path).run(["z"], X))
    assert not copy.exists()


def test_processes_may_race(path, cache_folder):
    code = "import sys, ms_dispatch; ms_dispatch.InferenceSession(sys.argv[1])"
    racers = [subprocess.Popen([sys.executable, "-c", code, path]) for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert len(files_in(cache_folder)) == 2 and note(path) == FOUND


def test_nothing_that_was_given_from_memory_is_written(path, cache_folder):
    assert "not loaded from a path" in note(path.read_bytes())
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(random(8, 8, seed=1)))
    assert "given from memory" in note(path, options)
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("decrypted"), "wb", buffering=0) as file:
            file.write(path.read_bytes())
            assert "not a file on a disk" in note(f"/proc/self/fd/{file.fileno()}")
    assert not cache_folder.exists()


def test_a_fed_initializer_that_a_plan_has_read_is_not_written(tmp_path):
    inputs = {"x": random(6), "to": np.array([2, 3])}
    net = model([node("Reshape", "x to", "y")], inputs, {"to": inputs["to"]})
    (path := tmp_path / "net.onnx").write_bytes(net)
    assert "initializer that was fed" in note(path, feed=inputs)


def test_random_numbers_are_not_cached(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(model([node("RandomNormal", [], "y", shape=[3])]))
    assert "draws random numbers" in note(path, feed={})


@needs_posix
def test_only_its_owner_can_read_it(path, cache_folder):
    note(path)
    assert not any(each.stat().st_mode & 0o077 for each in (cache_folder, *cache_folder.rglob("*")))


@pytest.mark.parametrize("pattern", ["", "plans", "plans/*", "plans/*/model", "plans/*/*.plan"])
@needs_posix
def test_what_others_can_write_is_not_trusted(path, cache_folder, pattern):
    note(path)
    (each,) = cache_folder.glob(pattern) if pattern else [cache_folder]
    each.chmod(each.stat().st_mode | stat.S_IWOTH)
    assert note(path) != FOUND


@needs_posix
def test_another_users_folder_is_not_trusted(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    for owner in (0, 7):
        folder_module.require_trusted("it", os.stat_result((0o755, 0, 0, 0, owner, 0, 0, 0, 0, 0)))
    with pytest.raises(folder_module.Unusable, match="another user"):
        folder_module.require_trusted("it", os.stat_result((0o755, 0, 0, 0, 8, 0, 0, 0, 0, 0)))


def test_the_least_recently_used_are_dropped_but_nothing_foreign(
    tmp_path, cache_folder, monkeypatch
):
    paths = [tmp_path / f"{seed}.onnx" for seed in range(3)]
    for seed, path in enumerate(paths):
        onnx.save(layer(seed, width=2048), path)
    (cache_folder / "kernels").mkdir(0o700, parents=True)
    cache_folder.chmod(0o700)
    kernel, foreign = (cache_folder / "kernels" / name for name in ("a" * 64 + ".so", "notes.txt"))
    for file in (kernel, foreign):
        file.write_bytes(bytes(100_000))
        os.utime(file, (0, 0))
    monkeypatch.setenv("MS_DISPATCH_CACHE_SIZE", "400K")
    for age, path in enumerate(paths[:2], start=1):
        os.utime(warm(path)._sess.source.entry.folder, (age, age))
    assert note(paths[0]) == FOUND
    note(paths[2])
    assert sum(size for _, size, _ in folder_module.items()) <= 400 * 1024
    assert foreign.exists() and not kernel.exists()
    assert note(paths[0]) == note(paths[2]) == FOUND != note(paths[1])


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("MS_DISPATCH_CACHE", "off", "switches it off"),
        ("MS_DISPATCH_CACHE", f"{__file__}/below", "not kept"),
        ("MS_DISPATCH_CACHE_SIZE", "1 kB", "would exceed"),
    ],
)
def test_without_a_cache_it_only_plans(path, cache_folder, monkeypatch, name, value, why):
    monkeypatch.setenv(name, value)
    assert why in note(path) and not files_in(cache_folder)


@needs_posix
def test_a_full_disk_leaves_no_file(path, cache_folder):
    assert "File too large" in run_script(f"""
        import resource, signal
        import ms_dispatch as msd
        sys.dont_write_bytecode = True
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(msd.InferenceSession({str(path)!r}).explain().cache)
    """)
    assert not files_in(cache_folder)


def test_a_size_that_is_none_is_an_error(path, monkeypatch):
    monkeypatch.setenv("MS_DISPATCH_CACHE_SIZE", "plenty")
    with pytest.raises(msd.Error, match="MS_DISPATCH_CACHE_SIZE is 'plenty'"):
        note(path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_weights_are_mapped_for_as_long_as_their_session_lives(tmp_path, cache_folder):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return any(str(cache_folder) in line and ".plan" in line for line in maps)

    onnx.save(layer(width=9000), path := tmp_path / "wide.onnx")
    gc.disable()
    try:
        session = warm(path)
        session.run(None, X)
        assert is_mapped()
        del session
        assert not is_mapped()
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_table_is_checked_without_staying_in_memory(tmp_path, cache_folder):
    feed, table = {"x": np.array([1])}, np.ones((2**13, 2**10), np.float32)
    (path := tmp_path / "net.onnx").write_bytes(
        model([node("Gather", "w x", "y")], feed, {"w": table})
    )
    session = warm(path, feed)
    with open("/proc/self/smaps") as maps:
        resident = re.findall(
            rf"{re.escape(str(cache_folder))}.*\n(?:.*\n)*?Rss: +(\d+)", maps.read()
        )
    assert resident and sum(map(int, resident)) * 1024 < table.nbytes / 4
    del session
    (file,) = cache_folder.rglob("*.plan")
    with open(file, "r+b") as spoiled:
        spoiled.seek(table.nbytes - 1)
        spoiled.write(b"x")
    assert "was damaged" in note(path, feed=feed)
