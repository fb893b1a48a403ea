"""`ms-dispatch cache`, and what `explain` says of the cache."""

import numpy as np
import pytest

from tests.ort.cache.conftest import as_shipped  # noqa: F401
from tests.support.models import model, node, random


@pytest.fixture(autouse=True)
def models(folder):
    for seed in range(2):
        inputs, weights = {"x": (np.float32, ["n", 4])}, {"w": random(4, 4, seed=seed)}
        (folder / f"{seed}.onnx").write_bytes(model([node("MatMul", "x w", "y")], inputs, weights))


def listed(command):
    return [item for item in command("cache --json")["items"] if item["kind"] == "model"]


def test_fill_list_and_clear(command, folder, cache_folder):
    assert "a session would plan" in command("explain 0.onnx") and not listed(command)
    assert "is ready" in command("cache fill 0.onnx --shape n=3")
    assert command("explain 0.onnx --json")["cache"] == "a session would find its plan there"
    (item,) = listed(command)
    assert (item["model"], item["plans"]) == (str(folder / "0.onnx"), 1)
    assert "0.onnx" in command("cache list")
    assert command("cache --json list") == command("cache list --json")
    command("cache fill 0.onnx --config some.entry=1")
    assert len(listed(command)) == 2
    command("cache clear")
    assert not [file for file in cache_folder.rglob("*") if file.is_file()]


def test_shared_opens_one_model_to_other_users(command, cache_folder):
    private = cache_folder / command("cache fill 0.onnx --json")["entry"]
    shared = cache_folder / command("cache fill 1.onnx --shared --json")["entry"]
    assert {each.stat().st_mode & 0o777 for each in (cache_folder, shared.parent, shared)} == {
        0o755
    }
    assert {each.stat().st_mode & 0o777 for each in shared.iterdir()} == {0o644}
    assert not private.stat().st_mode & 0o077
    assert "would find" in command("explain 1.onnx")


def test_a_fill_that_keeps_nothing_fails(command, monkeypatch):
    monkeypatch.setenv("MS_DISPATCH_CACHE", "off")
    assert "switches it off" in command("cache fill 0.onnx", status=1)
    assert "switched off" in command("cache")
