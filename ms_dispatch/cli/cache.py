"""The `cache` subcommand."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import suppress
from datetime import datetime

from ms_dispatch import cache_folder
from ms_dispatch.cli.output import Row, print_json, print_table
from ms_dispatch.errors import Error
from ms_dispatch.runtime.cache import entry
from ms_dispatch.text import printable

_SINGULAR = {"plans": "model", "kernels": "compiled kernels", "builds": "build"}


def list_items(options: Namespace) -> int:
    """The most recently used first."""
    root, limit = cache_folder.root(), cache_folder.size_limit()
    rows = [_row(*item) for item in reversed(cache_folder.items())]
    total = sum(row["bytes"] for row in rows)
    if options.json:
        print_json({"folder": root, "bytes": total, "limit": limit, "items": rows})
    elif root is None:
        print("The cache is switched off.")
    else:
        print_table(rows)
        print(printable(f"{root} holds {total:,} bytes, of at most {limit:,}."))
    return 0


def _row(used: float, size: int, path: str) -> Row:
    kind, model, plans = os.path.basename(os.path.dirname(path)), None, None
    if kind == "plans":
        with suppress(OSError, cache_folder.Unusable):
            model, plans = entry.read_about(path)["path"], entry.count_plans(path)
    last_used = datetime.fromtimestamp(used).isoformat(" ", "seconds")
    return {
        "kind": _SINGULAR[kind],
        "model": model,
        "plans": plans,
        "bytes": size,
        "last_used": last_used,
    }


def clear(options: Namespace) -> int:
    items = cache_folder.items()
    for _, _, path in items:
        cache_folder.remove(path)
    if left := [path for _, _, path in items if os.path.lexists(path)]:
        raise Error(f"cannot remove {left[0]}")
    freed = sum(size for _, size, _ in items)
    print_json({"bytes": freed}) if options.json else print(f"Removed {freed:,} bytes.")
    return 0


def fill(options: Namespace) -> int:
    """It is an error unless a new session then finds all that the run needs."""
    from ms_dispatch import importer, ort
    from ms_dispatch.cli.inputs import feed_for
    from ms_dispatch.cli.models import session_options
    from ms_dispatch.runtime.cache.function import FOUND

    feed = feed_for(importer.load(options.model), options)
    settings = session_options(options)
    for key, value in options.config:
        settings.add_session_config_entry(key, value)
    outcome = ort.InferenceSession(options.model, settings).explain(feed).cache
    session = ort.InferenceSession(options.model, settings)
    kept = session._sess.source.entry
    if kept is None or session.explain(feed).cache != FOUND:
        raise Error(f"the cache cannot serve {options.model}: {outcome}")
    if options.shared:
        for _, _, path in cache_folder.items():
            if path == kept.folder or os.path.dirname(path) != os.path.dirname(kept.folder):
                cache_folder.share(path)
    if options.json:
        print_json({"entry": kept.folder, "plans": entry.count_plans(kept.folder)})
    else:
        print(printable(f"{options.model} is ready in {kept.folder}"))
    return 0
