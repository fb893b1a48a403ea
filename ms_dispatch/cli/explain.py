"""The `explain` subcommand."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from pathlib import Path
from statistics import median

from ms_dispatch import runtime
from ms_dispatch.cli import page
from ms_dispatch.cli.models import load, session_options
from ms_dispatch.cli.output import Row, print_json, print_table
from ms_dispatch.cli.overwriting import is_standard_output
from ms_dispatch.errors import InputError
from ms_dispatch.files import replacing
from ms_dispatch.ort.loading import look_up
from ms_dispatch.ort.runners import Runners
from ms_dispatch.ort.source import Source
from ms_dispatch.plan.report import abridged, latest_tasks, report_of
from ms_dispatch.program import Task
from ms_dispatch.text import printable

#: A task's time is its median over this many runs, or over as many as fit in these seconds.
_MAX_RUNS, _MAX_SECONDS = 25, 1.0


def explain(options: Namespace) -> int:
    path = _page_path(options)
    runner, feed = load(options, path)
    microseconds = _time_tasks(runner.profiler(), runner.prepare(feed))
    steps = [
        page.Step(program, task, microseconds.get(task, 0.0))
        for program, task in latest_tasks(runner.function)
    ]
    fallbacks = report_of(runner.function).fallbacks
    rows = [step.row(index) for index, step in enumerate(steps)]
    cache = _cache_note(options, feed)
    if path:
        text = page.render(Path(options.model).name, steps, fallbacks)
        with replacing(path) as file:
            file.write(text.encode())
        if is_standard_output(path):
            return 0
    if options.json:
        print_json({"tasks": rows, "fallbacks": fallbacks, "cache": cache, "html": path})
    elif path:
        print(printable(f"Wrote {path}"))
    else:
        print_table(list(map(_for_terminal, rows)))
        print(printable(f"Plan cache: {cache}"))
        print(printable(f"Nodes that fell back to NumPy: {', '.join(fallbacks) or 'none'}"))
    return 0


def _cache_note(options: Namespace, feed: dict[str, object]) -> str:
    """This command plans anew, for the feed's own sizes. It says what a session would find."""
    found = look_up(options.model, session_options(options))
    if isinstance(found, str):
        return f"a session would not use it, as {found}"
    if isinstance(found, Source):
        runner = Runners(found).runner_for(feed)
        if runner.cached and runner.cached.find(runner.prepare(feed)):
            return "a session would find its plan there"
        return "a session would plan, as no plan that was kept serves these inputs"
    return f"a session would plan, as {found.why_missing}"


def _page_path(options: Namespace) -> str | None:
    if options.html is None:
        return None
    path: str = options.html or Path(options.model).with_suffix(".html").name
    if Path(path).suffix.lower() not in ("", ".htm", ".html"):
        raise InputError(f"--html writes a page, so name an .html file, not {path!r}")
    return path


def _for_terminal(row: Row) -> Row:
    brief = {**row, "op": row["op"].rpartition("::")[2], "nodes": abridged(row["nodes"])}
    return {key: brief[key] for key in ("task", "op", "kernel", "us", "nodes", "reason")}


def _time_tasks(profiler: runtime.Profiler, arguments: list[object]) -> dict[Task, float]:
    """Microseconds in one run. A task in a loop counts all its trips."""
    runs, seconds = list[Counter[Task]](), 0.0
    while len(runs) < _MAX_RUNS and seconds < _MAX_SECONDS:
        runs.append(Counter())
        for span in profiler.measure(arguments):
            runs[-1][span.task] += span.end - span.begin
        seconds += runs[-1].total() / 1e9
    return {task: median(run[task] for run in runs) / 1e3 for task in runs[-1]}
