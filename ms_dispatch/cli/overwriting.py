"""Keeps a command from writing over what it reads."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ms_dispatch import importer
from ms_dispatch.cli.inputs import input_files
from ms_dispatch.errors import InputError


def require_dispensable(destination: str, model: importer.Model, options: Namespace) -> None:
    """Raises if `destination` is, by whatever path, the model, its external data or an input."""
    target = os.path.realpath(destination)
    if not os.path.isfile(target):
        return
    for role, path in _files_read(model, options):
        if os.path.exists(path) and os.path.samefile(path, target):
            raise InputError(f"writing {destination!r} would destroy {role} {str(path)!r}")


def is_standard_output(path: str) -> bool:
    """Nothing may be printed after a result that went there."""
    return os.path.samestat(os.stat(path), os.fstat(1))


def _files_read(model: importer.Model, options: Namespace) -> Iterator[tuple[str, str | Path]]:
    yield "the model", options.model
    if getattr(options, "tuning", None):
        yield "the tuning file", options.tuning
    for path in input_files(model, options):
        yield "the input file", path
    if os.path.isfile(options.model):
        from ms_dispatch.cli.protobufs import external_data_files

        for data_file in external_data_files(Path(options.model)):
            yield "the model's external data", data_file
