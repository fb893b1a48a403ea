import json

import pytest

from ms_dispatch.cli import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, capsys):
    def run(line, status=0):
        try:
            assert main(line.split()) == status
        except SystemExit as usage_error:
            assert usage_error.code == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return run
