"""The `bench` subcommand."""

from __future__ import annotations

import functools
import importlib
import os
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch import importer, ort
from ms_dispatch.cli.inputs import feed_for
from ms_dispatch.cli.models import session_options
from ms_dispatch.cli.output import print_json, print_table, progress
from ms_dispatch.ort.feeds import prepare
from ms_dispatch.text import printable

_OURS, _PEER = "ms_dispatch", "onnxruntime"
#: The engines take turns, so that a machine which drifts treats them alike.
_ROUNDS = 10
#: Long enough for an engine's spinning threads to go to sleep before the other is timed.
_PAUSE_SECONDS = 0.15
_PERCENTILES = {"min_us": 0, "p50_us": 50, "p90_us": 90, "p99_us": 99, "max_us": 100}


def bench(options: Namespace) -> int:
    model = importer.load(options.model)
    inputs, feed = model.graph.inputs, feed_for(model, options)
    del model  # Each engine loads the weights for itself.
    names = [value.name for value in inputs]
    feed.update(zip(names, prepare(inputs, {name: feed[name] for name in names}), strict=True))

    calls, note = {_OURS: _warm_call(ort, options, feed)}, None
    try:
        calls[_PEER] = _warm_call(_import_peer(), options, feed)
    except ImportError:
        note = "onnxruntime is not installed, so there is nothing to compare with."
    except Exception as error:
        note = f"onnxruntime cannot run this: {error}"

    samples: dict[str, list[int]] = {engine: [] for engine in calls}
    for _ in progress(range(_ROUNDS), "Timing"):
        for engine, call in calls.items():
            time.sleep(_PAUSE_SECONDS if options.threads > 1 else 0)
            samples[engine] += _nanoseconds(call, options.seconds / _ROUNDS)
    rows = [
        {"engine": engine, "runs": len(times)}
        | {key: np.percentile(times, rank) / 1e3 for key, rank in _PERCENTILES.items()}
        for engine, times in samples.items()
    ]
    speedup = np.median(samples[_PEER]) / np.median(samples[_OURS]) if _PEER in calls else None
    if options.json:
        print_json({"threads": options.threads, "engines": rows, "speedup": speedup, "note": note})
    else:
        print_table(rows)
        print(printable(note or f"{speedup:.2f} times onnxruntime's speed, at the median."))
    return 0


def _import_peer() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    peer = importlib.import_module(_PEER)
    if peer is ort:
        raise ImportError("install() has replaced onnxruntime")
    peer.set_default_logger_severity(4)
    return peer


def _warm_call(engine: Any, options: Namespace, feed: dict[str, Any]) -> Callable[[], object]:
    settings = session_options(options) if engine is ort else engine.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = engine.InferenceSession(options.model, settings, ["CPUExecutionProvider"])
    session.run(None, feed)
    return functools.partial(session.run, None, feed)


def _nanoseconds(call: Callable[[], object], seconds: float) -> list[int]:
    """The time of each of at least one call."""
    clock, times = time.perf_counter_ns, []
    deadline = clock() + seconds * 1e9
    while True:
        start = clock()
        call()
        end = clock()
        times.append(end - start)
        if end >= deadline:
            return times
