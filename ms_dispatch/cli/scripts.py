"""The `exec` subcommand."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from argparse import Namespace
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ms_dispatch.ort import install
from ms_dispatch.settings import Settings


def execute(options: Namespace) -> int:
    """Runs the script as `python SCRIPT ARG ...` would, with `install()` in force."""
    sys.argv = [options.script, *options.arguments]
    install(**{name: getattr(options, name) for name in Settings._fields})
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    if options.script.endswith(".pyc") or pkgutil.get_importer(options.script):
        runpy.run_path(options.script, run_name="__main__")
    else:
        _run_as_main(os.path.abspath(options.script))
    return 0


def _run_as_main(path: str) -> None:
    """runpy would put our `__main__` back while pools and exit handlers still need the script's."""
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    # What a worker's copy of the script defines comes back under the second name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    with open(path, "rb") as file:
        code = loader.source_to_code(file.read(), path)
    exec(code, vars(main))
