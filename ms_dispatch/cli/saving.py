"""Writes a run's outputs in the format that a file's suffix names."""

from __future__ import annotations

import json
import math
import os
import re
import stat
import sys
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import IO, cast
from urllib.parse import quote

import numpy as np

from ms_dispatch.cli.casting import widened
from ms_dispatch.errors import InputError
from ms_dispatch.files import replacing

Outputs = Mapping[str, object]

_SUFFIXES_OF_ONE_TENSOR = (".npy", ".pb")
#: What takes a member out of the folder that it is unpacked in, on some system, or onto another:
#: a drive, a backslash, or a folder whose name is empty or only dots and spaces.
_UNSAFE_IN_A_PATH = re.compile(r"^[A-Za-z]:(?!\d+$)|\\|(^|/)[. ]*/")


def require_format(path: str, names: Collection[str]) -> None:
    """Raises unless the file's suffix names a format that holds this many outputs."""
    suffix = _suffix(path)
    if suffix not in _WRITERS or not path:
        raise InputError(f"-o writes .npz, .npy, .json or .pb files, not {path!r}")
    if suffix in _SUFFIXES_OF_ONE_TENSOR and len(set(names)) != 1:
        raise InputError(f"{len(set(names))} outputs need a .npz or .json file, not {path!r}")


def save(outputs: Outputs, path: str) -> None:
    """A file that was there stays as it was unless all is written."""
    try:
        with replacing(path) as file:
            _WRITERS[_suffix(path)](outputs, file)
    except InputError as error:
        raise InputError(f"cannot write {path!r}: {error}") from None


def _suffix(path: str) -> str:
    name = Path(path).name.lower()
    return name[name.rindex(".") :] if "." in name else ".npz"


def _tensor(name: str, content: object) -> np.ndarray:
    if not isinstance(content, np.ndarray):
        raise InputError(f"output {name!r} is no tensor, and needs a .json file")
    return content


def _write_only(file: IO[bytes]) -> IO[bytes]:
    return cast(IO[bytes], SimpleNamespace(write=file.write, flush=file.flush))


def _write_array(name: str, content: object, file: IO[bytes]) -> None:
    array = widened(_tensor(name, content))
    if array.dtype.hasobject:
        if any(text.endswith("\0") for text in array.flat):
            raise InputError(f"a string of output {name!r} ends in NUL, and needs a .json file")
        array = array.astype(str)
    # Given a real file, NumPy writes past it, needs it to seek, and hides why a write failed.
    np.lib.format.write_array(_write_only(file), array, allow_pickle=False)


def _write_npy(outputs: Outputs, file: IO[bytes]) -> None:
    ((name, content),) = outputs.items()
    _write_array(name, content, file)


def _write_npz(outputs: Outputs, file: IO[bytes]) -> None:
    """np.savez would take some names for its own keywords."""
    keys = _archive_keys(outputs)
    # /dev/null claims to seek, but has no position.
    is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    with zipfile.ZipFile(file if is_regular else _write_only(file), "w") as archive:
        for name, content in outputs.items():
            with archive.open(f"{keys[name]}.npy", "w", force_zip64=True) as member:
                _write_array(name, content, member)
    for name, key in keys.items():
        if key != name:
            print(f"ms-dispatch: output {name!r} is saved as {key!r}", file=sys.stderr)


def _archive_keys(names: Collection[str]) -> dict[str, str]:
    """A name is its own key, unless that is unsafe as a path or would be taken for another's."""
    members = {f"{name}.npy" for name in names}

    def is_usable(key: str) -> bool:
        prefixes = {key[: end.start()] for end in re.finditer("/|$", key)}
        return key.isprintable() and not _UNSAFE_IN_A_PATH.search(key) and not prefixes & members

    keys = {name: name for name in names if is_usable(name)}
    for name in [name for name in names if name not in keys]:
        key = quote(name, safe="", errors="surrogateescape").replace(".", "%2E")
        while key in keys.values():
            key += "_"
        keys[name] = key
    return keys


def _write_json(outputs: Outputs, file: IO[bytes]) -> None:
    document = {name: _for_json(name, content) for name, content in outputs.items()}
    file.write(f"{json.dumps(document, allow_nan=False)}\n".encode())


def _for_json(name: str, content: object) -> object:
    if isinstance(content, np.ndarray | np.generic):
        content = widened(np.asarray(content)).tolist()
    if isinstance(content, list):
        return [_for_json(name, item) for item in content]
    if isinstance(content, dict):
        return {key: _for_json(name, item) for key, item in content.items()}
    if isinstance(content, complex):
        raise InputError(f"output {name!r} is complex, and needs a .npz file")
    is_unwritable = isinstance(content, float) and not math.isfinite(content)
    return json.dumps(content) if is_unwritable else content


def _write_pb(outputs: Outputs, file: IO[bytes]) -> None:
    from ms_dispatch.cli.protobufs import encode

    ((name, content),) = outputs.items()
    file.write(encode(name, _tensor(name, content)))


_WRITERS: dict[str, Callable[[Outputs, IO[bytes]], None]] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".json": _write_json,
    ".pb": _write_pb,
}
