"""The subcommands `run`, `compare` and `export`, and the loading that others share."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from typing import Any

import numpy as np

from ms_dispatch import importer, ort, plan
from ms_dispatch.cli import saving
from ms_dispatch.cli.inputs import feed_for, given_inputs
from ms_dispatch.cli.output import Row, print_json, print_table
from ms_dispatch.cli.overwriting import is_standard_output, require_dispensable
from ms_dispatch.cli.shapes import shapes_for
from ms_dispatch.errors import InputError
from ms_dispatch.ort.runners import Runner
from ms_dispatch.ort.source import Source

_MAX_SHOWN = 6


def session_options(options: Namespace) -> ort.SessionOptions:
    settings = ort.SessionOptions(intra_op_num_threads=options.threads)
    if precision := getattr(options, "matmul_precision", None):
        settings.add_session_config_entry("ms_dispatch.matmul_precision", precision)
    return settings


def load(options: Namespace, destination: str | None) -> tuple[Runner, dict[str, Any]]:
    """The model and its feed, for a command that may go on to write `destination`.

    Nothing is planned yet, so plans will be for the feed's sizes.
    """
    model = importer.load(options.model)
    if destination is not None:
        require_dispensable(destination, model, options)
    feed = feed_for(model, options)
    source = Source(model, plan.Snapshot(), session_options(options))
    overridden = tuple(name for name in model.defaults if name in feed)
    return Runner(source, source.names("outputs"), overridden), feed


def run(options: Namespace) -> int:
    runner, feed = load(options, options.output)
    names = list(runner.outputs)
    if options.output is not None:
        saving.require_format(options.output, names)
    outputs = dict(zip(names, runner.call(feed, None), strict=True))
    if options.output is not None:
        saving.save(outputs, options.output)
        if is_standard_output(options.output):
            return 0
    rows = [_summary(name, content) for name, content in outputs.items()]
    (print_json if options.json else print_table)(rows)
    return 0


def _summary(name: str, content: Any) -> Row:
    row = dict.fromkeys(("output", "type", "shape", "min", "mean", "max", "not_finite", "first"))
    if not isinstance(content, np.ndarray):
        return row | {"output": name, "type": type(content).__name__, "first": str(content)[:80]}
    row |= {"output": name, "type": content.dtype.name, "shape": list(content.shape)}
    first = content.ravel()[:_MAX_SHOWN]
    if content.dtype.kind in "Oc":
        return row | {"first": list(map(str, first))}
    numbers = content.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    if finite.size:
        row |= {"min": finite.min(), "mean": (finite / finite.size).sum(), "max": finite.max()}
    shown = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in first.tolist()]
    return row | {"not_finite": content.size - finite.size, "first": shown}


def compare(options: Namespace) -> int:
    """The status is 1 where the results part."""
    feed = feed_for(importer.load(options.model), options)
    found = ort.compare(
        options.model,
        feed,
        tolerance=options.tolerance,
        threads=options.threads,
        matmul_precision=options.matmul_precision,
    )
    if options.json:
        print_json({"agree": found is None, **(found._asdict() if found else {})})
    else:
        print(found or "Tuned and reference results agree at every node.")
    return found is not None


def export(options: Namespace) -> int:
    from ms_dispatch.codegen import export_c

    state = dict(options.state)
    if dropped := [output for output, name in options.state if state[output] != name]:
        raise InputError(f"--state gives the output {dropped[0]!r} to two inputs")
    model = importer.load(options.model)
    constants = given_inputs(model, options.constant, "--constant")
    known = {name: np.shape(content) for name, content in constants.items()}
    shapes = shapes_for(model.graph.inputs, options.shape, known)
    report = export_c(
        options.model,
        options.output,
        name=options.name,
        target=options.target,
        shapes={name: shape for name, shape in shapes.items() if name not in constants},
        state=state,
        threads=options.threads,
        constants=constants,
    )
    if options.json:
        totals = {"flash_bytes": report.flash_bytes, "macs": report.macs}
        print_json(dataclasses.asdict(report) | totals | {"files": list(map(str, report.files))})
    else:
        print(report)
    return 0
