"""The `exec` subcommand."""

from __future__ import annotations

import os
import runpy
import sys
from argparse import Namespace

from ms_dispatch.ort import install


def execute(options: Namespace) -> int:
    """Runs the script as `python SCRIPT ARG ...` would, with `install()` in force."""
    install()
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    runpy.run_path(options.script, run_name="__main__")
    return 0
