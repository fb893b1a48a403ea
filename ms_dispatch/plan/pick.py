"""Picks a kernel for each node, from a snapshot of the registries."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ms_dispatch import native, operators
from ms_dispatch.dispatch import KernelEntry, OpEntry, Place, Verdict, matching, ranking
from ms_dispatch.dispatch.instances import Instances
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.dispatch.registry import is_ours, snapshot_of
from ms_dispatch.dispatch.routes import Frozen
from ms_dispatch.errors import DispatchError, ShapeError
from ms_dispatch.graph import Choice, Graph, Node, NodeOrigin, Spec
from ms_dispatch.lowering.bfloat import allowing
from ms_dispatch.opdef.rules import frozen
from ms_dispatch.plan import precision
from ms_dispatch.plan.contest import Contest
from ms_dispatch.plan.formats import formats_of
from ms_dispatch.plan.overrides import Overrides
from ms_dispatch.plan.snapshot import Candidates, Snapshot
from ms_dispatch.storage.configs import Format

if TYPE_CHECKING:
    from ms_dispatch.dispatch.pins import PinEntry
    from ms_dispatch.plan.backend import Backend

Specs = Sequence[Spec | None]


class Picker:
    """Chooses among a snapshot's kernels.

    Users' kernels serve the nodes that the model wrote. Those that the planner makes, the parts
    of a composite say, go to users' kernels only where the scope leaves nothing of ours.
    A `backend` makes every choice itself. Only this process is sure to have asked for AMX's tiles,
    so C that will run elsewhere is picked without `uses_tiles`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        graph: Graph | None = None,
        backend: Backend | None = None,
        *,
        uses_tiles: bool = True,
        matmul_precision: str = "highest",
    ) -> None:
        self._precision = matmul_precision
        self.snapshot, self._backend, self._uses_tiles = snapshot, backend, uses_tiles
        #: Whether composites should be taken apart, to reach native kernels.
        self.prefers_tuned = snapshot.places[0].target != "reference"
        #: Whether the Program will run outside this process.
        self.is_for_export = backend is not None
        self._overrides, self._formats = Overrides(snapshot), snapshot.formats
        self._is_all_ours: dict[OpEntry, bool] = {}
        self._contests: dict[Hashable, Contest] = {}
        self._instances: dict[Hashable, Instances] = {}
        if graph is not None:
            self._overrides.validate(graph.walk())

    def knows(self, node: Node) -> bool:
        """Whether anything defines the node's op."""
        return bool(self.snapshot.find(node.op) or self._overrides.kernel_for(node))

    def asks_no_user(self, node: Node) -> bool:
        """Whether only our own code types the node and picks for it, whatever its name."""
        if self.is_for_export or self.snapshot.has_users_formats or self.snapshot.overrides:
            return False
        definition = operators.load(node.op)
        origin = definition and definition.origin_of(node.attributes)
        return self._is_ours(self._candidates(node)) and (
            not origin or self._is_ours(self.snapshot.builtin(origin))
        )

    def _is_ours(self, found: Candidates | None) -> bool:
        if found is None or found.pins or not found.op.builtin:
            return False
        if found.op not in self._is_all_ours:
            self._is_all_ours[found.op] = not _has_users_kernels(found, with_reference=True)
        return self._is_all_ours[found.op]

    def has_only_a_reference(self, node: Node) -> bool:
        """Whether the node's op has no other kernel, and cannot turn into other ops."""
        found, definition = self._candidates(node), operators.load(node.op)
        if found is None or len(found.kernels) > 1 or self._overrides.kernel_for(node):
            return False
        return not (definition and (definition.expand or definition.upgrade_for(node.opset)))

    def rule(self, node: Node) -> Callable[..., Any] | None:
        """The shape rule of the node's op."""
        found = self._candidates(node)
        if found is None or found.op.builtin:
            return found and found.op.shape
        if found.op.shape is not None:
            return functools.partial(_apply_users_rule, found)
        builtin = self.snapshot.builtin(node.op)
        return builtin and builtin.op.shape

    def own_expansion(self, node: Node) -> Callable[..., Any] | None:
        """The backend's, which takes the place of the op's."""
        return self._backend.expansion(node) if self._backend else None

    def formats_of(self, node: Node) -> dict[int, Format]:
        """How the node's inputs are kept. A scope that prefers references keeps them as given."""
        return formats_of(node, self._formats) if self.prefers_tuned else {}

    @contextlib.contextmanager
    def without_users_formats(self) -> Iterator[None]:
        """For rewrites, whose nodes have no names yet to show."""
        formats = self._formats
        if self.snapshot.has_users_formats:
            self._formats = snapshot_of(formats, only=is_ours)
        try:
            yield
        finally:
            self._formats = formats

    def choose(self, node: Node, results: Sequence[Spec] | None) -> Choice | None:
        """The best kernel for a node in its op's newest form, whose outputs are `results`."""
        if self._backend is not None:
            return self._backend.choose(node, results)
        specs = node.input_specs
        if node.origin is not NodeOrigin.SYNTHETIC and (choice := self._override(node, specs)):
            return choice
        found = self._candidates(node)
        if found is None:
            return None
        if (
            results is None
            and node.origin is not NodeOrigin.SYNTHETIC
            and _is_for_run_time(node, found)
        ):
            return self._choose_at_run_time(node, found)
        # What speaks against each kernel depends on types alone, so that is worked out once.
        types = tuple([spec and (spec.dtype, len(spec.shape)) for spec in specs])
        result_types = None if results is None else tuple([spec.dtype for spec in results])
        definition = operators.load(node.op) if found.op.builtin else None
        origin = definition.origin_of(node.attributes) if definition else None
        key = (
            found.op,
            origin,
            node.opset,
            node.origin is NodeOrigin.SYNTHETIC,
            types,
            result_types,
        )
        formats = self.formats_of(node)
        kind = (*key, *formats.items())
        if kind not in self._contests:
            self._contests[kind] = Contest(
                self.snapshot, found, node, results, origin, formats, self._uses_tiles
            )
        contest = self._contests[kind]
        if contest.settled is not None:
            return contest.settled
        verdict = self._winner(contest, node)
        choice = verdict and self._choice(node, verdict.kernel, verdict.reason)
        if choice and verdict and verdict.pin:
            return _held_by(verdict.pin, choice, is_fused=origin is not None)
        if (
            choice
            and contest.is_on_types_alone
            and not isinstance(choice.implementation, Instances)
        ):
            contest.settled = choice
        return choice

    def choose_for_model_form(self, node: Node, restated: bool = True) -> Choice | None:
        """A user's kernel that takes a node of an older opset just as the model wrote it.

        That is one which declares the opset, or whose parameters fit the older form only; or
        any at all, where the node is not `restated` as a newer one of the same op.
        """
        if self._backend is not None:
            return None
        found, specs = self._candidates(node), node.input_specs
        if choice := self._override(node, specs, strict=False):
            kernel = choice.kernel
        elif found is None or not _has_users_kernels(found, with_reference=True):
            return None
        else:
            users = [kernel for kernel in found.kernels if not kernel.builtin]
            rivals = [kernel for kernel in found.kernels if kernel.builtin and restated]
            verdict = self._first_of([*users, *rivals], found, node, specs)
            if verdict is None or verdict.kernel.builtin:
                return None
            kernel, choice = verdict.kernel, self._choice(node, verdict.kernel, verdict.reason)
        if kernel is None or kernel.builtin:
            return None
        return choice if not restated or _wants_model_form(kernel, node) else None

    def _candidates(self, node: Node) -> Candidates | None:
        if node.origin is NodeOrigin.SYNTHETIC:
            return self.snapshot.builtin(node.op)
        return self.snapshot.find(node.op)

    def _override(self, node: Node, specs: Specs, strict: bool = True) -> Choice | None:
        kernel = self._overrides.kernel_for(node)
        if kernel is None:
            return None
        given = f"kernels[{self._overrides.name_for(node)!r}]"
        places = (*self.snapshot.places, Place(ANY))
        with allowing(self._precision):
            (verdict,) = ranking.rank_kernels(
                kernel.op, [kernel], places, specs, node.attributes, opset=node.opset, planning=True
            )
        if verdict.accepted:
            return self._choice(node, kernel, f"given to the session as {given}", overrides=True)
        if strict:
            raise DispatchError(f"{given} cannot run it: {verdict.reason}")
        return None

    def _winner(self, contest: Contest, node: Node) -> Verdict | None:
        specs, attributes = node.input_specs, node.attributes
        pins = [pin for pin in contest.pins if pin.fits(*specs, **attributes)]
        pins += [pin for pin in contest.origins_pins if pin.fits_fused(specs, attributes)]
        if self._precision == "highest":
            verdict = ranking.first_choice(contest.matches, pins, specs, attributes)
        else:
            verdict = precision.first_choice(self._precision, node, contest.matches, pins)
        if verdict and verdict.kernel is verdict.kernel.op.reference and self.prefers_tuned:
            return verdict._replace(reason=contest.why_numpy(verdict))
        return verdict

    def _first_of(
        self, kernels: Sequence[KernelEntry], found: Candidates, node: Node, specs: Specs
    ) -> Verdict | None:
        """Predicates written for the newest form are not asked about an older one."""
        arrays = matching.arrays_of(found.op, specs, {}, planning=True)
        matches = matching.match_kernels(
            found.op, kernels, self.snapshot.places, arrays, node.opset
        )
        for kernel, _, objections, *_ in matches:
            if objections:
                continue
            if kernel.builtin:
                return Verdict(kernel, True, "")
            named = node.attributes
            if kernel.when:
                named = kernel.when_parameters.keeping_defaults(found.op.parameters, named)
            can_ask = not kernel.when or kernel.when_parameters.accepts(len(specs), named)
            if can_ask and matching.allows(kernel, specs, named):
                return Verdict(
                    kernel, True, f"the best that takes the node as of opset {node.opset}"
                )
        return None

    def _choose_at_run_time(self, node: Node, found: Candidates) -> Choice | None:
        """For inputs whose types are not known until they exist."""
        places = self.snapshot.places
        kernels = [kernel for kernel in found.kernels if not (kernel.builtin and kernel.native)]
        matches = matching.match_kernels(found.op, kernels, places, {}, node.opset)
        kernels = [match.kernel for match in matches if not match.objections]
        if not kernels:
            return None
        best = kernels[0]
        reason = "the types of its inputs are known only at run time"
        is_on_host = matching.takes_ndarrays(best.place.target, self.snapshot.targets)
        if not is_on_host or (best.place[1:] == (ANY, ANY) and not best.inputs and not best.when):
            return self._choice(node, best, f"the first in scope; {reason}")
        return Choice(
            Frozen(found.op, kernels, places, found.pins),
            " or ".join(kernel.name for kernel in kernels),
            Place(best.place.target),
            f"dispatched on each run, as {reason}",
            best.source,
            overrides=True,
        )

    def _choice(
        self, node: Node, kernel: KernelEntry, reason: str, overrides: bool = False
    ) -> Choice:
        function = kernel.function
        if kernel.builtin and kernel is kernel.op.reference:
            definition = operators.load(node.op)
            function = definition.reference if definition else function
        elif isinstance(function, type):
            # All the plans of a session share a node's instance.
            key = (kernel, node.names, tuple(node.outputs), frozen(node.attributes))
            function = self._instances.setdefault(key, Instances(function, kernel.op.parameters))
        if kernel.version is not None:
            reason += f" (version {kernel.version})"
        overrides = overrides or not kernel.builtin
        fusable = kernel.native and not overrides and not self._changes_precision(kernel, node)
        return Choice(
            function, kernel.name, kernel.place, reason, kernel.source, fusable, kernel, overrides
        )

    def _changes_precision(self, kernel: KernelEntry, node: Node) -> bool:
        if all(place.precision == ANY for place in self.snapshot.places):
            return False
        return any(
            spec and matching.wanted_place(kernel, at).precision not in (ANY, str(spec.dtype))
            for at, spec in enumerate(node.input_specs)
        )


def _held_by(pin: PinEntry, choice: Choice, is_fused: bool) -> Choice:
    """A kernel that was pinned by hand below the best ISA level would be lost in a fused one."""
    is_best = pin.kernel.level.partition("+")[0] == native.levels()[-1]
    fusable = choice.fusable and (is_best or is_fused or not pin.is_by_hand)
    return choice._replace(fusable=fusable, is_pinned=pin.holds_back_rewrites)


def _is_for_run_time(node: Node, found: Candidates) -> bool:
    return not node.reads_only_arrays and _has_users_kernels(found)


def _has_users_kernels(found: Candidates, with_reference: bool = False) -> bool:
    skipped = None if with_reference else found.op.reference
    return any(not kernel.builtin and kernel is not skipped for kernel in found.kernels)


def _wants_model_form(kernel: KernelEntry, node: Node) -> bool:
    if not kernel.op.builtin:
        return True
    if kernel.opsets is not None and kernel.opsets[1] is not None:
        definition = operators.load(node.op)
        if definition and definition.upgrade_for(kernel.opsets[1]):
            return True
    if kernel.native:
        return False
    takes, newest = kernel.parameters, kernel.op.parameters
    if isinstance(kernel.function, type):
        return any(
            name in takes.names and name not in newest.keyword_only for name in node.attributes
        )
    if not takes.accepts(len(node.inputs), node.attributes):
        return False
    # The newest form may bring inputs or attributes that the model did not write.
    fits_newest = takes.accepts(len(newest.positional), ()) and (
        takes.takes_any_keyword
        or not newest.keyword_only
        or bool({*newest.keyword_only} & {*takes.names})
    )
    return not fits_newest


def _apply_users_rule(found: Candidates, /, *specs: Any, **attributes: Any) -> tuple[Spec, ...]:
    results = found.op.apply_rule(specs, attributes)
    if not all(isinstance(result, Spec) for result in results):
        raise ShapeError(f"a shape rule gives an msd.Spec for each output, not {results!r}")
    # A rule that hands back an input's Spec means its type and shape, not its value.
    return tuple(Spec(result.dtype, result.shape) for result in results)
