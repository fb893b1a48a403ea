"""Our own config entries, and their defaults."""

import subprocess
import sys

import pytest

import ms_dispatch as msd
from ms_dispatch.ort import entries
from ms_dispatch.settings import Settings

KEY = "ms_dispatch.skip_padding"

PROGRAM = """
import multiprocessing

def defaults():
    from ms_dispatch.ort import entries
    return entries.with_defaults({})

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(defaults(), pool.apply(defaults))
"""


def test_an_entry_overrules_the_default(monkeypatch):
    monkeypatch.setattr(entries, "defaults", {})
    assert entries.settings_of(entries.with_defaults({})) == Settings()
    entries.set_defaults(skip_padding=True)
    entries.set_defaults(skip_padding=None)
    assert entries.settings_of(entries.with_defaults({})).skip_padding
    assert entries.with_defaults({KEY: "0", "other": "0"}) == {"other": "0"}


def test_wrong_values_are_refused_and_wrong_names_warn():
    with pytest.raises(msd.Error, match=r"skip_padding.*'yes'"):
        entries.with_defaults({KEY: "yes"})
    with pytest.raises(msd.Error, match=r"skip_padding.*'yes'"):
        msd.install(skip_padding="yes")
    with pytest.warns(UserWarning, match="skip_paddding"):
        assert entries.with_defaults({"ms_dispatch.skip_paddding": "1"}) == {}


def test_the_defaults_of_exec_reach_workers(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "ms_dispatch", "exec", "--skip-padding", tmp_path / "app.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout.strip() == " ".join([str({KEY: "1"})] * 2)
