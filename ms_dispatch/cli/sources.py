"""Reads what one `--input` names: a NumPy, JSON or ONNX file, or JSON text."""

from __future__ import annotations

import io
import json
import math
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ms_dispatch.errors import InputError


class Archive(dict[str, object]):
    """The arrays of an .npz file."""


class Serialized(NamedTuple):
    """The bytes of a .pb file. Which message they are depends on the input that they are for."""

    data: bytes


def split_source(source: str, names: Collection[str]) -> tuple[str, str]:
    """The NAME, or "", and the rest of `[NAME=]SOURCE`. Either part may itself hold "="."""
    if os.path.exists(source):
        return "", source
    named = [name for name in names if source.startswith(f"{name}=")]
    if not named and (source.startswith(("[", "{", '"')) or "=" not in source):
        return "", source
    name = max(named, key=len, default=source.partition("=")[0])
    return name, source[len(name) + 1 :]


def read(place: str) -> object:
    """An array, an Archive, a Serialized, or what JSON holds."""
    if not os.path.exists(place):
        try:
            return _parse_json(place)
        except json.JSONDecodeError as error:
            if place.startswith(("[", "{", '"')):
                raise InputError(f"it is not valid JSON: {error}") from None
            raise InputError(f"the input file {place!r} does not exist") from None
    suffix = Path(place).suffix.lower()
    with open(place, "rb") as file:
        if not file.peek():
            raise InputError("the file is empty")
        if suffix not in (".json", ".pb"):
            return _parse_numpy(file)
        data = file.read()
    if suffix == ".pb":
        return Serialized(data)
    try:
        return _parse_json(data)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"it is not valid JSON: {error}") from None


def _parse_json(text: str | bytes) -> object:
    try:
        return json.loads(text, object_pairs_hook=_json_object, parse_float=_json_float)
    except RecursionError:
        raise InputError("its JSON is nested too deeply") from None


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _require_distinct(key for key, _ in pairs)
    return dict(pairs)


def _json_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InputError(f"{text} is too large for any float")
    return number


def _parse_numpy(file: io.BufferedReader) -> object:
    if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
        raise InputError(
            "it is not a .npy or .npz file, and its name ends in neither .json nor .pb"
        )
    stream = file if file.seekable() else io.BytesIO(file.read())
    try:
        content = np.load(stream, allow_pickle=False)
        if isinstance(content, np.ndarray):
            if stream.read(1):
                raise InputError("more follows its first array; save several in an .npz file")
            return content
        _require_distinct(content.files)
        # By its own name, as NumPy would take the key "a.npy" for the array "a".
        arrays = {member: content[member] for member in content.zip.namelist()}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"it cannot be read as plain arrays: {error}") from None
    for member, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"its member {member!r} is no array")
    return Archive({member.removesuffix(".npy"): array for member, array in arrays.items()})


def _require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"it holds {name!r} more than once")
