"""Writes a Function's Programs to a file, and links them again without a planner."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from ms_dispatch.errors import DispatchError, ModelError
from ms_dispatch.program.encoding import Entry, ProgramTable, decode, encode
from ms_dispatch.runtime.externals import Externals, Plan
from ms_dispatch.runtime.function import Function
from ms_dispatch.storage.weight_file import map_weights, write_weights
from ms_dispatch.storage.weights import WeightStore


def save(function: Function, path: str | os.PathLike[str]) -> None:
    """Writes the cached Programs, those of their continuations, and one copy of their weights.

    Raises UnsupportedError, and writes nothing, if one of them needs what only this process has.
    """
    functions, weights = [function], WeightStore()
    table: ProgramTable = []
    for each in functions:
        table.append([])
        for (program, externals), continuations in each.linked:
            first = len(functions)
            functions += continuations
            table[-1].append(
                Entry(program, tuple(range(first, len(functions))), (*externals.objects,))
            )
            weights.update(externals.weights)
    text, keys = encode(table)
    write_weights(path, WeightStore((key, weights[key]) for key in keys), text)


def load(path: str | os.PathLike[str], threads: int = 0) -> Function:
    """A Function that runs what `save` wrote, and refuses arguments that none of it serves.

    A damaged file raises ModelError. Trust a file as you would a library: it names code to run.
    """
    try:
        weights, text = map_weights(path)
        table = decode(text, list(weights))
    except ModelError as error:
        raise ModelError(f"cannot load the Programs in {os.fspath(path)}: {error}") from None
    refuse = functools.partial(_refuse, os.fspath(path))
    root = Function(refuse, threads)
    functions = [root, *(root.nest(refuse) for _ in table[1:])]
    for function, entries in zip(functions, table, strict=True):
        for program, continuations, objects in reversed(entries):
            externals = Externals(weights, list(objects))
            function.add(Plan(program, externals), [functions[at] for at in continuations])
    return root


def _refuse(path: str, arguments: Sequence[object]) -> Plan:
    raise DispatchError(f"no Program in {path} serves these inputs")
