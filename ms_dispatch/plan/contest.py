"""Matches an op's kernels against the types of a node, once for all nodes of those types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ms_dispatch.dispatch import KernelEntry, Place, Verdict, matching, ranking
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.graph import Choice, Node, NodeOrigin, Spec
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.plan.formats import layout_rank, missing_weights
from ms_dispatch.plan.snapshot import Candidates, Snapshot
from ms_dispatch.storage.configs import Format


class Contest:
    """The kernels in the order of choice, before predicates, costs and pins have their say.

    `origin` is the op that a fused form adds an epilogue to.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        found: Candidates,
        node: Node,
        results: Sequence[Spec] | None,
        origin: str | None,
        formats: Mapping[int, Format],
        uses_tiles: bool,
    ) -> None:
        specs, places = node.input_specs, snapshot.places
        self._allows_native = results is not None and all(
            is_numeric(spec.dtype) for spec in (*specs, *results) if spec
        )
        self._arrays = matching.arrays_of(found.op, specs, {}, planning=True)
        kernels = [
            kernel
            for kernel in found.kernels
            if (self._allows_native or not kernel.native)
            and (uses_tiles or not kernel.level.endswith("+amx"))
            and (not kernel.outputs or _can_give(kernel, results, places))
        ]
        plain = snapshot.builtin(origin) if origin else None
        if plain is not None:
            left = {(each.name, each.place.precision) for each in plain.kernels if each.builtin}
            kernels = [k for k in kernels if not k.level or (k.name, k.place.precision) in left]
        kernels = matching.near_in_precision(found.op, kernels, places, self._arrays)
        matches = matching.match_kernels(found.op, kernels, places, self._arrays, node.opset)
        self.matches = _under_formats(matches, node, formats)
        is_synthetic = node.origin is NodeOrigin.SYNTHETIC
        if is_synthetic:
            self.matches.sort(key=lambda match: not match.kernel.builtin)
        fitting = [match.kernel for match in self.matches if not match.objections]
        in_play = ranking.pins_in_play(found.pins, fitting, self._arrays)
        self.pins = [pin for pin in in_play if pin.kernel.level or not is_synthetic]
        self.origins_pins = plain.pins if plain else ()
        #: Whether no predicate, cost or pin has a say.
        self.is_on_types_alone = not (
            self.pins or self.origins_pins or any(k.when or k.cost for k in fitting)
        )
        #: If so, the choice for every node of these types, once it is made.
        self.settled: Choice | None = None

    def why_numpy(self, verdict: Verdict) -> str:
        """The reason for a verdict in favour of the op's reference."""
        others = [match for match in self.matches if match.kernel is not verdict.kernel]
        if verdict.pin or not (others or verdict.kernel.builtin):
            return f"its NumPy reference: {verdict.reason}"
        if not others and self._allows_native:
            return "fell back to NumPy: the op has no other kernel"
        if not others:
            return "fell back to NumPy: no native kernel takes its types"
        nearest = min(others, key=lambda match: matching.distance(match, self._arrays))
        cause = "; ".join(nearest.objections) or "its when= predicate is false"
        return f"fell back to NumPy: the nearest kernel is {nearest.kernel.name}, but {cause}"


def _can_give(kernel: KernelEntry, results: Sequence[Spec] | None, places: Sequence[Place]) -> bool:
    """A result declared in another precision than the model's needs the scope's consent."""
    named = {ANY, *(place.precision for place in places)}
    return all(
        place.precision in named or place.precision == str(results[at].dtype)
        for at, place in kernel.outputs.items()
        if results and at < len(results)
    )


def _under_formats(
    matches: Sequence[matching.Match], node: Node, formats: Mapping[int, Format]
) -> list[matching.Match]:
    """Judged and ordered anew, by how the node's inputs are kept."""
    judged = [
        match._replace(
            objections=(*match.objections, *missing_weights(match.kernel, formats)),
            layout_rank=layout_rank(match.kernel, node, formats),
        )
        if formats or match.kernel.declared.weights
        else match
        for match in matches
    ]
    return sorted(judged, key=lambda match: match.order) if formats else judged
