"""Ends the eager plans and routes that were made before a format or a layout changed."""

from __future__ import annotations

from ms_dispatch.dispatch.catalog import forget_routes

#: How often they have changed.
count = 0


def note_change() -> None:
    global count
    count += 1
    forget_routes()
