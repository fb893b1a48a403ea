"""A model's feeds: from files, from the command line, or generated."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from ms_dispatch import importer
from ms_dispatch.cli.casting import cast
from ms_dispatch.cli.shapes import shapes_for
from ms_dispatch.cli.sources import Archive, Serialized, read, split_source
from ms_dispatch.errors import InputError
from ms_dispatch.graph import Declaration, Value
from ms_dispatch.ort.feeds import unknown_name

Declarations = Mapping[str, Declaration]

#: np.savez numbers the arrays that it is given no name for.
_UNNAMED_MEMBER = re.compile(r"arr_(\d+)")
_LONGEST_SOURCE_SHOWN = 200


class _Given(NamedTuple):
    """A value on the command line."""

    #: The input that it is for; "" until that is known.
    name: str
    source: str
    content: object
    #: What else its file holds, where one member was picked out by name.
    passed_over: tuple[str, ...] = ()


def feed_for(model: importer.Model, options: Namespace) -> dict[str, Any]:
    """What `--input` gives, and seeded values for the other inputs."""
    inputs, feed = model.graph.inputs, given_inputs(model, options.input)
    known = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
    shapes = shapes_for(inputs, options.shape, known)
    random = np.random.default_rng(abs(options.seed))
    for value in inputs:
        if value.name not in feed:
            feed[value.name] = _generate(value, shapes.get(value.name), random)
    return feed


def given_inputs(model: importer.Model, sources: Sequence[str], flag: str = "-i") -> dict[str, Any]:
    """What the arguments of that flag give, by input."""
    declarations, feed = _declarations(model), {}
    try:
        values = [value for source in sources for value in _values_in(source, declarations)]
        for name, given in _assigned(values, [value.name for value in model.graph.inputs]).items():
            with _blaming(given.source, name):
                feed[name] = _converted(given.content, declarations[name])
    except InputError as error:
        raise InputError(f"{flag} {error}") from None
    return feed


def input_files(model: importer.Model, options: Namespace) -> list[str]:
    """Whatever in `--input` may be a path."""
    return [split_source(source, _declarations(model))[1] for source in options.input]


def _declarations(model: importer.Model) -> Declarations:
    values = (*model.graph.inputs, *model.defaults.values())
    return {value.name: value.declared or Declaration() for value in values}


@contextmanager
def _blaming(source: str, name: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        purpose = f" for input {name!r}" if name else ""
        raise InputError(f"{source[:_LONGEST_SOURCE_SHOWN]!r}{purpose}: {error}") from None


def _values_in(source: str, declarations: Declarations) -> list[_Given]:
    name, place = split_source(source, declarations)
    with _blaming(source):
        if name and name not in declarations:
            raise InputError(unknown_name("input", name, declarations))
        content = read(place)
        if isinstance(content, Serialized) and not name:
            from ms_dispatch.cli.protobufs import own_name

            types = {key: declared.type_name for key, declared in declarations.items()}
            name = own_name(content.data, types)
        if not isinstance(content, dict) or _is_a_map(content, name, declarations):
            return [_Given(name, source, content)]
        if not content:
            raise InputError("it holds no input")
        if name:
            return [_member(content, name, source)]
        return [_Given(key, source, x) for key, x in _members(content, declarations)]


def _is_a_map(content: dict[str, object], name: str, declarations: Declarations) -> bool:
    """Whether a JSON object is the value of one input, rather than a value for each key."""
    if isinstance(content, Archive) or (content and content.keys() <= declarations.keys()):
        return False
    candidates = [declarations[name]] if name else declarations.values()
    return any(declared.type_name.startswith("map(") for declared in candidates)


def _member(content: dict[str, object], name: str, source: str) -> _Given:
    if name in content:
        return _Given(name, source, content[name], tuple(content))
    if len(content) > 1:
        raise InputError(f"it holds {list(content)}, not {name!r}")
    (only,) = content.values()
    return _Given(name, source, only)


def _members(content: dict[str, object], declarations: Declarations) -> list[tuple[str, object]]:
    """Each value with its input's name, or with "" and in order where the file names none."""
    named, numbered = [], {}
    for key, value in content.items():
        # `run -o` percent-encodes the names that are unsafe as paths.
        name = key if key in declarations else unquote(key)
        if name in declarations:
            named.append((name, value))
        elif match := _UNNAMED_MEMBER.fullmatch(key):
            numbered[int(match[1]), key] = value
        else:
            raise InputError(unknown_name("input", key, declarations))
    if [number for number, _ in sorted(numbered)] != list(range(len(numbered))):
        raise InputError(f"the numbers of its unnamed arrays have gaps: {list(content)}")
    return named + [("", numbered[key]) for key in sorted(numbered)]


def _assigned(values: Sequence[_Given], required: Sequence[str]) -> dict[str, _Given]:
    """Each value under its input. Those with no name take, in order, the inputs that none names."""
    assigned: dict[str, _Given] = {}
    for given in sorted(values, key=lambda given: not given.name):
        name = given.name or next((each for each in required if each not in assigned), "")
        with _blaming(given.source):
            if not name:
                raise InputError(f"no input is left for it; the model has {list(required)}")
            if name in assigned:
                raise InputError(f"input {name!r} is also given by {assigned[name].source!r}")
        assigned[name] = given
    for given in values:
        if lost := [key for key in given.passed_over if key in required and key not in assigned]:
            with _blaming(given.source):
                raise InputError(f"it also holds {lost}, which nothing gives; leave out the name")
    return assigned


def _converted(content: object, declared: Declaration) -> object:
    if isinstance(content, Serialized):
        from ms_dispatch.cli.protobufs import decode

        content = decode(content.data, declared.type_name)
    if declared.dtype is None:
        return content
    if declared.dtype.hasobject:
        return content if isinstance(content, np.ndarray) else np.array(content, object)
    return cast(content, declared.dtype)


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
