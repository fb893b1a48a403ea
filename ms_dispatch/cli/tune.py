"""The `tune` subcommand."""

from __future__ import annotations

import functools
import os
from argparse import Namespace

from ms_dispatch.cli.models import load
from ms_dispatch.cli.output import Row, print_json, print_table, progress
from ms_dispatch.dispatch.tuning_file import TuningFile
from ms_dispatch.errors import InputError
from ms_dispatch.plan.autotune import TunedSite, tune_model
from ms_dispatch.plan.report import abridged
from ms_dispatch.text import printable


def tune(options: Namespace) -> int:
    runner, feed = load(options, options.output)
    path = os.path.abspath(options.output)
    if not os.path.isdir(os.path.dirname(path)):
        raise InputError(f"the folder of {options.output!r} does not exist")
    file = TuningFile(path)
    bar = functools.partial(progress, description="Tuning")
    sites, before, after = tune_model(
        runner.planner.graph, runner.prepare(feed), options.threads, bar
    )
    file.save([site.pin for site in sites])
    rows = list(map(_row, sites))
    if options.json:
        totals = {"before_us": before * 1e6, "after_us": after * 1e6, "speedup": before / after}
        print_json({"nodes": rows, **totals, "file": options.output})
        return 0
    changed = [row for row in rows if row["kernel"] != row["was"]]
    print_table([{**row, "nodes": abridged(row["nodes"])} for row in changed])
    print(f"Another kernel is faster for {len(changed)} of {len(rows)} kinds of node.")
    print(
        f"A run takes {after * 1e6:,.1f} us, against {before * 1e6:,.1f} before: "
        f"{before / after:.2f} times as fast."
    )
    print(printable(f"Wrote {options.output}"))
    return 0


def _row(site: TunedSite) -> Row:
    pin = site.pin
    return {
        "op": pin.kernel.op.key,
        "was": site.usual.name,
        "was_us": pin.timings[site.usual] * 1e6,
        "kernel": pin.kernel.name,
        "us": pin.timings[pin.kernel] * 1e6,
        "nodes": list(site.nodes),
    }
