"""A model's feeds: from files, from the command line, or generated."""

from __future__ import annotations

import json
import os
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Declaration, Value
from ms_dispatch.ort.feeds import unknown_name

Shapes = dict[str, tuple[int, ...]]


def feed_for(inputs: Sequence[Value], options: Namespace) -> dict[str, Any]:
    """What `--input` gives, and seeded values for the other inputs."""
    feed: dict[str, Any] = {}
    for source in options.input:
        feed.update(_read(source, [value.name for value in inputs if value.name not in feed]))
    given = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
    shapes = shapes_for(inputs, options.shape, given)
    random = np.random.default_rng(abs(options.seed))
    for value in inputs:
        if value.name not in feed:
            feed[value.name] = _generate(value, shapes.get(value.name), random)
    return feed


def shapes_for(
    inputs: Sequence[Value], asked: Sequence[tuple[str, tuple[int, ...]]], known: Shapes
) -> Shapes:
    """The shape of each input of known rank. Dims of one name share a size, 1 unless given."""
    declared = {value.name: (value.declared or Declaration()).shape for value in inputs}
    dim_names = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)}
    shapes, sizes = dict(known), dict[Any, int]()
    for name, shape in asked:
        if name in declared or (not name and len(declared) == 1):
            shapes[name or inputs[0].name] = shape
        elif name in dim_names and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            known_names = [*declared, *sorted(dim_names)]
            raise InputError(f"--shape: {unknown_name('input or dim', name, known_names)}")
    for name, shape in shapes.items():
        for dim, size in zip(declared.get(name) or (), shape, strict=False):
            if dim in dim_names - {"?"}:
                sizes.setdefault(dim, size)
    for name, dims in declared.items():
        if name not in shapes and dims is not None:
            shapes[name] = tuple(dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in dims)
    return shapes


def _read(source: str, unfed: Sequence[str]) -> dict[str, Any]:
    """A lone array without a name is for the first input that has none yet."""
    name, _, place = ("", "", source) if os.path.exists(source) else source.partition("=")
    if not place:
        name, place = "", source
    content = _load(place)
    if isinstance(content, np.lib.npyio.NpzFile):
        with content:
            if name and name not in content:
                raise InputError(f"{place!r} holds {list(content)}, not {name!r}")
            # np.savez numbers the arrays that it is given no name for.
            numbered = {
                f"arr_{at}": each for at, each in enumerate(unfed) if f"arr_{at}" not in unfed
            }
            return {numbered.get(key, key): content[key] for key in ([name] if name else content)}
    if not name and not unfed:
        raise InputError(f"no input is left for {source!r}")
    return {name or unfed[0]: content}


def _load(place: str) -> Any:
    if not os.path.exists(place):
        try:
            return json.loads(place)
        except ValueError:
            raise InputError(f"the input file {place!r} does not exist") from None
    try:
        return np.load(place, allow_pickle=False)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{place!r} is not a .npy or .npz file of plain arrays") from None


def _generate(value: Value, shape: tuple[int, ...] | None, random: np.random.Generator) -> Any:
    """Bytes take any value. Wider integers are 0 or 1, which suits both masks and indices."""
    dtype = value.declared and value.declared.dtype
    if dtype is None:
        raise InputError(f"input {value.name!r} is no tensor, and cannot be generated")
    if shape is None:
        raise InputError(f"input {value.name!r} has no declared rank: give its --shape")
    if dtype.hasobject:
        return np.full(shape, "text", object)
    if dtype.kind == "b" or "int" in dtype.name:
        if dtype in (np.int8, np.uint8):
            return np.asarray(random.integers(0, 256, shape)).astype(dtype)
        return np.asarray(random.integers(0, 2, shape)).astype(dtype)
    return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
