"""The passes over a typed graph: rewrites, then clustering, then the builders."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ms_dispatch.dispatch import KernelEntry, OpEntry, Place, Registry
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.matching import HOST_TARGETS
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.dispatch.registry import Handle
from ms_dispatch.fusion.clustering import device_of, find_clusters, in_running_order
from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.registry import CAPTURE
from ms_dispatch.fusion.rewriting import Rewrites, Stage
from ms_dispatch.fusion.subgraph import Subgraph, spec_of
from ms_dispatch.graph import Choice, Node
from ms_dispatch.text import printable

FUSED_OP = "ms_dispatch::Fused"
#: The snapshots, one for each session, that have had their warning.
_warned: weakref.WeakSet[Registry] = weakref.WeakSet()


def fuse(
    editor: Editor,
    rewrites: Rewrites,
    builders: Registry,
    revise: Callable[[Editor], None] | None = None,
) -> None:
    """Rewrites the graph, and replaces each cluster by one node whose kernel a builder made.

    `revise` sees the graph once quantised layers have become integer ops, before their weights
    are folded.
    """
    for stage in Stage:
        editor.run(rewrites.for_graph(stage, editor.ops))
        if stage is Stage.QUANTIZED:
            if revise is not None:
                revise(editor)
            editor.fold()
            # The rewrites of float layers need not be loaded for those that have become integer.
            editor.ops.intersection_update([node.op for node in editor.nodes])
    attempt = _Attempt(builders)
    devices = {device for device, _ in builders} - {*HOST_TARGETS, ANY, CAPTURE}
    for subgraph in find_clusters(editor, devices):
        attempt.build(subgraph)
    fused = attempt.finish()
    if fused:
        absorbed = {node for subgraph in fused for node in subgraph.nodes}
        last = {subgraph.nodes[-1]: node for subgraph, node in fused.items()}
        nodes = [last.get(n, n) for n in editor.nodes if n in last or n not in absorbed]
        editor.set_nodes(in_running_order(nodes))


def has_warned(builders: Registry) -> bool:
    """Whether nodes were left unfused that one of these builders should have taken."""
    return builders in _warned


class _Attempt:
    """Offers subgraphs to the builders, newest first."""

    def __init__(self, builders: Registry) -> None:
        self._builders = builders
        self._instances: dict[Any, Any] = {}
        self._built: dict[Any, dict[Subgraph, Node]] = defaultdict(dict)

    def build(self, subgraph: Subgraph) -> None:
        key = (device_of(subgraph.nodes[0]), subgraph.dynamic)
        for handle in self._builders.handles(*key):
            try:
                if handle.value not in self._instances:
                    self._instances[handle.value] = handle.value()
                kernel = self._instances[handle.value].build(subgraph)
                if not (kernel is None or callable(kernel) or hasattr(kernel, "lower")):
                    raise TypeError(f"build gave {kernel!r}, which is no kernel")
            except Exception as error:
                self._leave_unfused([subgraph], _failure(handle.value, error))
                return
            if kernel is not None:
                self._built[handle.value][subgraph] = _fused_node(subgraph, kernel, handle)
                return
        # A device has no builder of ours behind its own, so there passing is no failure.
        warn = is_fusable(subgraph.nodes[0])
        self._leave_unfused([subgraph], f"no builder for {key} took them", warn)

    def finish(self) -> dict[Subgraph, Node]:
        fused: dict[Subgraph, Node] = {}
        for creator, nodes in self._built.items():
            try:
                getattr(self._instances[creator], "finish", lambda: None)()
            except Exception as error:
                self._leave_unfused(list(nodes), _failure(creator, error))
            else:
                fused |= nodes
        return fused

    def _leave_unfused(self, subgraphs: Sequence[Subgraph], why: str, warn: bool = True) -> None:
        for node in (node for subgraph in subgraphs for node in subgraph.nodes):
            choice = _choice_of(node)
            node.choice = choice._replace(reason=f"{choice.reason}; unfused, as {why}")
        if warn and self._builders not in _warned:
            _warned.add(self._builders)
            message = f"the nodes {', '.join(subgraphs[0].ops)} run unfused, as {why}"
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def _fused_node(subgraph: Subgraph, kernel: Any, handle: Handle) -> Node:
    device, dynamic = handle.key
    is_native = hasattr(kernel, "lower")
    reason = (
        f"{', '.join(subgraph.ops)} fused by {_name(handle.value)}, "
        f"the newest {'dynamic' if dynamic else 'static'} builder for {device} that took them"
    )
    entry = None
    if not is_fusable(subgraph.nodes[0]):
        # As one of the device's kernels, it has its inputs brought there, and leaves its outputs.
        op = OpEntry(kernel, "Fused", "ms_dispatch", None)
        entry = KernelEntry(op, kernel, Declarations(Place(str(device))), handle.source)
    choice = Choice(
        kernel,
        f"fused[{kernel.level}]" if is_native else _name(kernel),
        Place(str(device), spec_of(subgraph.outputs[0]).dtype),
        reason,
        handle.source,
        kernel=entry,
        overrides=not is_native,
        reference=subgraph.reference,
    )
    names = tuple(dict.fromkeys(name for node in subgraph.nodes for name in node.names))
    return Node(FUSED_OP, [*subgraph.inputs], [*subgraph.outputs], names=names, choice=choice)


def _choice_of(node: Node) -> Choice:
    assert node.choice is not None
    return node.choice


def _failure(creator: Any, error: Exception) -> str:
    return f"the builder {_name(creator)} failed ({type(error).__name__}: {error})"


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return name
