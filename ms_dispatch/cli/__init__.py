"""The `ms-dispatch` command."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

from ms_dispatch.cli.arguments import parse
from ms_dispatch.errors import Error, ShapeError
from ms_dispatch.text import printable

Handler = Callable[[Namespace], int]

_FAILED, _INTERRUPTED, _BROKEN_PIPE = 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and gives its exit status. A failure is one line on stderr."""
    options = parse(argv)
    module, name = options.handler
    handler = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if options.command == "exec":
        # What the script raises is its own, and is shown as Python would show it.
        return _reporting(options, _keep_tuning) or int(handler(options))
    return _reporting(options, functools.partial(_with_tuning, handler))


def _keep_tuning(options: Namespace) -> int:
    if options.tuning is not None:
        from ms_dispatch.ort.installation.workers import keep_tuning

        _note_if_foreign(options.tuning)
        keep_tuning(os.path.abspath(options.tuning))
    return 0


def _with_tuning(handler: Handler, options: Namespace) -> int:
    if getattr(options, "tuning", None) is None:
        return handler(options)
    from ms_dispatch.dispatch.tuning_file import tuning

    _note_if_foreign(options.tuning)
    with tuning(options.tuning):
        return handler(options)


def _note_if_foreign(path: str) -> None:
    from ms_dispatch.dispatch.tuning_file import TuningFile

    if not TuningFile(path).is_of_use:
        note = f"{path} has nothing for this CPU and this release; `ms-dispatch tune` adds to it"
        print(f"ms-dispatch: note: {printable(note)}", file=sys.stderr)


def _reporting(options: Namespace, handler: Handler) -> int:
    try:
        status = int(handler(options))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        kind = "" if isinstance(error, Error | OSError) else f"{type(error).__name__}: "
        message = printable(" ".join(str(error).split()))
        if isinstance(error, ShapeError) and getattr(options, "shape", None) == []:
            message += " (open dims of generated inputs are 1 unless --shape sets them)"
        print(f"ms-dispatch: error: {kind}{message}", file=sys.stderr)
        return _FAILED
    return status
