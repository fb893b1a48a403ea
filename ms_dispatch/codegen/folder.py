"""Writes an export's files, and never over one that it did not write.

A file's first line names its model and holds a checksum of the rest. So a file counts as ours only
if it was written for a model of the same name and has not been edited.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ms_dispatch.errors import ExportError

_STAMP = re.compile(rb"(?:/\*|#) Written by ms_dispatch for (\w+), checksum (\w+)\.(?: \*/)?\n")


def write_files(folder: Path, name: str, texts: Mapping[str, str]) -> tuple[Path, ...]:
    """Writes `texts` at their relative paths, and removes what an earlier export of `name` left."""
    contents = {folder / path: _stamped(name, path, text) for path, text in texts.items()}
    try:
        _require_room(list(contents), name)
        parents = sorted({path.parent for path in contents})
        earlier = [path for parent in parents for path in parent.glob("*") if _is_ours(path, name)]
        _write_together(contents, parents)
        for path in set(earlier) - set(contents):
            path.unlink()
    except OSError as error:
        raise ExportError(f"cannot write to {folder}: {error}") from error
    return tuple(contents)


def _checksum(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]


def _stamped(name: str, path: str, text: str) -> bytes:
    body = text.encode("utf-8", "backslashreplace")
    stamp = f"Written by ms_dispatch for {name}, checksum {_checksum(body)}."
    return (f"/* {stamp} */\n" if path.endswith((".c", ".h")) else f"# {stamp}\n").encode() + body


def _is_ours(path: Path, name: str) -> bool:
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        stamp = _STAMP.fullmatch(file.readline(1024).replace(b"\r\n", b"\n"))
        if stamp is None or stamp[1].decode() != name:
            return False
        return stamp[2].decode() == _checksum(file.read().replace(b"\r\n", b"\n"))


def _require_room(paths: list[Path], name: str) -> None:
    taken = [str(path) for path in paths if os.path.lexists(path) and not _is_ours(path, name)]
    if taken:
        raise ExportError(
            f"export would overwrite files that it did not write for {name!r}, or that were edited "
            f"since: {', '.join(taken)}"
        )


def _write_together(contents: Mapping[Path, bytes], parents: list[Path]) -> None:
    """Nothing is replaced until everything has been written, so a full disk changes nothing."""
    missing = {
        each for parent in parents for each in (parent, *parent.parents) if not each.exists()
    }
    try:
        for parent in parents:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=parents[0]) as staging:
            drafts = {path: Path(staging, str(index)) for index, path in enumerate(contents)}
            for path, draft in drafts.items():
                draft.write_bytes(contents[path])
            for path, draft in drafts.items():
                draft.replace(path)
    except BaseException:
        for parent in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise
