"""Picks a kernel for each node, from a snapshot of the registries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ms_dispatch import dispatch, fusion, operators, storage
from ms_dispatch.graph import Choice, Node, Spec
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.operators.eager import NativeKernel


class Snapshot:
    """The registries and the `use` scope as they stand now, and a session's own overrides."""

    def __init__(self, overrides: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.overrides = dict(overrides or {})
        self.places = dispatch.current_places()
        self.formats = storage.formats.snapshot()
        self.builders = fusion.builders.snapshot()
        self._ops = {op.key: (op, op.kernels) for op in dispatch.all_ops()}

    def find(self, key: str) -> tuple[dispatch.Op, Sequence[dispatch.Kernel]] | None:
        """An op and its kernels. One that was loaded since has its built-in kernels only."""
        if key not in self._ops:
            op = dispatch.find_op(key)
            if op is None or operators.load(key) is None:
                return None
            self._ops[key] = (op, [kernel for kernel in op.kernels if kernel.builtin])
        return self._ops[key]


class Picker:
    """Chooses among a snapshot's kernels."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        targets = [place.target for place in snapshot.places]
        #: Whether composites should be taken apart, to reach native kernels.
        self.prefers_tuned = targets[0] != "reference"

    def rule(self, node: Node) -> Callable[..., Any] | None:
        """The shape rule of the node's op."""
        found = self.snapshot.find(node.op)
        return found[0].shape if found else None

    def choose(self, node: Node, results: Sequence[Spec] | None) -> Choice | None:
        """The best kernel for a node in its op's newest form, whose outputs are `results`."""
        found = self.snapshot.find(node.op)
        if found is None:
            return None
        op, kernels = found
        specs = [value and value.spec for value in node.inputs]
        if results is None or not all(is_numeric(x.dtype) for x in (*specs, *results) if x):
            kernels = [kernel for kernel in kernels if not kernel.native]
        places = self.snapshot.places
        verdicts = dispatch.rank_kernels(
            op, kernels, places, specs, node.attributes, opset=node.opset, planning=True
        )
        if not verdicts or not verdicts[0].accepted:
            return None
        kernel, reason = verdicts[0].kernel, verdicts[0].reason
        function, definition = kernel.function, operators.load(node.op)
        if definition and kernel is op.reference:
            function = definition.reference
        return Choice(
            function,
            kernel.name,
            kernel.place,
            reason,
            kernel.source,
            fusable=isinstance(function, NativeKernel),
            kernel=kernel,
            overrides=not kernel.builtin,
        )

    def choose_for_model_form(self, node: Node) -> Choice | None:
        """A user's kernel that takes a node of an older opset just as the model wrote it."""
        return None
