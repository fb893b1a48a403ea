"""Keeps Python's cycle collector out of loading and planning.

Nearly all the objects that they make live until they end. The collector would walk those again and
again, and with them every object of the host program.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

#: Holds an entry while it is we who have switched the collector off.
_pauses: list[None] = []


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Whoever finds the collector on switches it on again, so pauses may nest and overlap."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pauses:
        _pauses.pop()
        gc.enable()


# The thread that would have ended its pause does not exist in a forked child.
os.register_at_fork(after_in_child=_resume)
