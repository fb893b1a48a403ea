"""Finds the first node where the tuned kernels and the NumPy references part."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch import dispatch, importer, plan, runtime
from ms_dispatch.dispatch.comparison import difference
from ms_dispatch.dispatch.places import is_floating
from ms_dispatch.graph import Graph, Node
from ms_dispatch.ort import errors, feeds
from ms_dispatch.ort.entries import PREFIX, settings_of, with_defaults
from ms_dispatch.settings import Settings
from ms_dispatch.text import printable

#: Rounding adds up through a network, so these are wider than one kernel's. By bytes of a float.
_TOLERANCES = {1: 0.13, 2: 2e-2, 4: 1e-3, 8: 1e-7}
#: A value is measured against at least this, as a tiny one may be what is left of a cancellation.
_LEAST_SCALE = 1e-3
#: Elements this large stand for infinity in a mask, and must not excuse errors in the others.
_MASK_SIZE = 1e30


class _Result(NamedTuple):
    label: str
    #: The planned node that wrote it, which may stand for several of the model's.
    node: Node | None
    content: Any


class Divergence(NamedTuple):
    """A task whose result is not the references'."""

    #: The model's name for the node that writes `value`.
    node: str
    op: str
    value: str
    #: The tuned kernel, and all the nodes that were fused into it.
    kernel: str
    nodes: tuple[str, ...]
    #: How the results differ.
    detail: str

    def __str__(self) -> str:
        others = ", ".join(repr(name) for name in self.nodes if name != self.node)
        fused = f", fused with {others}" if others else ""
        return printable(
            f"node {self.node!r} ({self.op}; kernel {self.kernel}{fused}) parts from the "
            f"reference in {self.value!r}: {self.detail}"
        )


def compare(
    model: importer.Source,
    input_feed: Mapping[str, Any],
    *,
    kernels: Mapping[str, Callable[..., Any]] | None = None,
    tolerance: float | None = None,
    threads: int = 1,
    matmul_precision: str | None = None,
) -> Divergence | None:
    """The first node whose tuned result differs from its reference's, or None if none does.

    The tuned run is the one that a session would make, with its fusion and its layouts: each
    task's results are copied as they appear. An element may be off by `tolerance` times the
    largest in its tensor; by default 0.001 for float32, whatever the tuned run's
    `matmul_precision`. That is a session's by default.
    """
    errors.require_model(model)
    asked = {} if matmul_precision is None else {f"{PREFIX}matmul_precision": matmul_precision}
    settings = Settings(matmul_precision=settings_of(with_defaults(asked)).matmul_precision)
    with errors.translating():
        loaded = importer.load(model, keep=kernels or ())
        graph = loaded.overriding([name for name in loaded.defaults if name in input_feed])
        arguments = feeds.prepare(graph.inputs, input_feed)
        writers = _name_results_apart(graph)
        tuned = _record(graph, plan.Snapshot(kernels), arguments, threads, writers, settings)
        with dispatch.use("reference"):
            snapshot = plan.Snapshot()
        expected = _record(graph, snapshot, arguments, 1, {result.label for result in tuned})

    # A value in a loop's body comes once for each trip.
    queues: dict[str, deque[Any]] = defaultdict(deque)
    for result in expected:
        queues[result.label].append(result.content)
    for label, node, content in tuned:
        detail = queues[label] and _difference(content, queues[label].popleft(), tolerance)
        if detail:
            writer, name = writers[label]
            kernel = node.choice.name if node and node.choice else "none"
            return Divergence(writer.name, writer.op, name, kernel, (node or writer).names, detail)
    return None


def _name_results_apart(graph: Graph) -> dict[str, tuple[Node, str]]:
    """Gives each node's result a label of its own, as subgraphs may reuse names.

    Returns the writer and the former name for each label.
    """
    writers: dict[str, tuple[Node, str]] = {}
    for node in graph.walk():
        for value in node.writes():
            label = f"{value.name}#{len(writers)}"
            writers[label], value.name = (node, value.name), label
    return writers


def _record(
    graph: Graph,
    snapshot: plan.Snapshot,
    arguments: list[Any],
    threads: int,
    labels: Container[str],
    settings: Settings | None = None,
) -> list[_Result]:
    """The results with these labels as one run makes them, and then the graph's outputs."""
    results = []

    def observe(node: Node | None, label: str, content: Any) -> None:
        if label in labels:
            results.append(_Result(label, node, deepcopy(content)))

    snapshot.observer = observe
    planner = plan.Planner(graph, snapshot, settings=settings)
    outputs = runtime.Function(planner.plan, threads)(*arguments)
    # Views and folded constants reach an output without a task of their own.
    seen = {result.label for result in results}
    for value, content in zip(graph.outputs, outputs, strict=True):
        if value.name not in seen:
            observe(None, value.name, content)
    return results


def _difference(actual: Any, expected: Any, tolerance: float | None) -> str | None:
    if not isinstance(expected, np.ndarray):
        return difference(actual, expected, tolerance, tolerance)
    if expected.dtype in (np.int8, np.uint8):
        # A quantised value that lies near a tie may round either way.
        return difference(actual, expected, 0, max(1, 255 * (tolerance or 0)))
    if not is_floating(expected.dtype.name):
        return difference(actual, expected)
    sizes = np.abs(expected.astype(np.float64))
    scale = sizes.max(initial=_LEAST_SCALE, where=sizes < _MASK_SIZE)
    tolerance = _TOLERANCES[expected.itemsize] if tolerance is None else tolerance
    return difference(actual, expected, tolerance, tolerance * scale)
