"""Files are replaced whole, or not at all."""

import os
import stat

import pytest

from ms_dispatch.files import replacing


def write(path, data):
    with replacing(path) as file:
        file.write(data)


def test_the_old_contents_stand_until_the_block_ends(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    path.chmod(0o640)
    with replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert os.listdir(tmp_path) == ["result"]


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write(tmp_path / "new", b"")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_failure_leaves_everything_as_it_was(tmp_path, name):
    (tmp_path / "old").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / name) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"old"}


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("target")
    for data in (b"made", b"replaced"):
        write(link, data)
        assert link.is_symlink()
        assert (tmp_path / "target").read_bytes() == data


@pytest.mark.parametrize("name", ["missing/result", "missing/"])
def test_an_error_names_the_path_that_was_asked_for(tmp_path, name):
    path = f"{tmp_path}/{name}"
    with pytest.raises(OSError) as caught:
        write(path, b"")
    assert caught.value.filename == path


def test_a_pipe_is_written_directly(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe, b"data")
        assert reader.read() == b"data"


def test_a_file_that_is_open_as_standard_output_is_written_directly(capfdbinary):
    write("/dev/stdout", b"data")
    assert capfdbinary.readouterr().out == b"data"
