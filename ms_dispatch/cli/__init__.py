"""The `ms-dispatch` command."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from ms_dispatch.cli.arguments import parse
from ms_dispatch.errors import Error, ShapeError
from ms_dispatch.text import printable

_FAILED, _INTERRUPTED, _BROKEN_PIPE = 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and gives its exit status. A failure is one line on stderr."""
    options = parse(argv)
    module, name = options.handler
    handler = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if options.command == "exec":
        # What the script raises is its own, and is shown as Python would show it.
        return int(handler(options))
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
