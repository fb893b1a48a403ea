"""Graph in, Program out."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ms_dispatch.errors import InputError, UnsupportedError
from ms_dispatch.graph import Graph, Node, Spec, Value, hint
from ms_dispatch.lowering.context import ProgramBuilder
from ms_dispatch.plan import control_flow
from ms_dispatch.plan.backlog import Backlog
from ms_dispatch.plan.caches import find_caches
from ms_dispatch.plan.lower import Lowerer
from ms_dispatch.plan.pick import Picker
from ms_dispatch.plan.segment import Segment, remainder
from ms_dispatch.plan.snapshot import Snapshot
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program import Call, Deferred, ObjectSlot, Tensor
from ms_dispatch.program.inputs import Inputs, NeedsRealInputs
from ms_dispatch.runtime import Plan
from ms_dispatch.runtime.threads import MAX_THREADS
from ms_dispatch.settings import Settings
from ms_dispatch.text import printable

if TYPE_CHECKING:
    from ms_dispatch.fusion.editor import Editor, PaddingRequest
    from ms_dispatch.plan.backend import Backend

#: The sizes that a draft assumes for a first axis, and for any other, that the model leaves open.
_DRAFT_BATCH, _DRAFT_SIZE = 1, 128
#: With this side, the layers of most networks choose the algorithms that real images need.
_DRAFT_IMAGE_SIDE = 256
_MAX_DRAFTS = 8
_MAX_NAMED = 20


class Planner:
    """Makes the Programs of one graph. They all share its constants and their packed forms.

    Independent tasks are shared among up to `streams` threads. Without `lazy_branches`, both
    branches of an If become tasks wherever they can, and one that is ill-formed fails if taken.
    A `backend` supplies the kernels of a Program that will run outside this process.
    """

    #: Whether its Programs may have the executor count the tokens of a padded batch.
    skips_padding = False

    def __init__(
        self,
        graph: Graph,
        snapshot: Snapshot,
        optimize: bool = True,
        *,
        streams: int = 1,
        lazy_branches: bool = True,
        backend: Backend | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.settings = settings or Settings()
        self.graph, self.snapshot, self.optimize = graph, snapshot, optimize
        self.streams, self.lazy_branches = min(streams, MAX_THREADS), lazy_branches
        #: Whether a node may be left with no kernel, as the scope has no references.
        self.is_strict = all(place.target != "reference" for place in snapshot.places)
        self.backend = backend
        self.picker = Picker(
            snapshot, graph, backend, matmul_precision=self.settings.matmul_precision
        )
        self._whole = Segment(
            graph, [value.declared and value.declared.shape for value in graph.inputs]
        )
        #: The inputs that are a decoder's past keys and values.
        self.caches = find_caches(graph)
        unknown = [
            node
            for node in graph.walk()
            if not (node.choice or control_flow.handles(node) or self.picker.knows(node))
        ]
        if unknown:
            raise UnsupportedError(
                f"the model uses ops that are not supported: {_listing(unknown)}"
            )

    def plan(self, arguments: Sequence[object]) -> Plan:
        """A Program for these inputs, and for all others that pass its guards."""
        return self.plan_segment(self._whole, arguments)

    def plan_call(self, arguments: Sequence[object], shape: Callable[..., object]) -> Plan:
        """As `plan`, for a graph of one node that has its kernel. All its results are outputs."""
        (node,) = self.graph.nodes
        specializer, parameters = self._start(self._whole, arguments, Inputs())
        results = specializer.call(node, shape)
        lowerer = self._lower(specializer.inputs, parameters, specializer.take_nodes())
        return self._assembled(lowerer.builder, lowerer.hand_over(results))

    def draft(self) -> Plan | None:
        """A Program for made-up inputs, or None where it takes real ones.

        Raises UnsupportedError for nodes that no kernel in scope can run.
        """
        plan = self._plan_declared()
        if self.is_strict:
            if plan is not None:
                _draft_continuations(plan)
            self._refuse(self._certain_fallbacks())
        return plan

    def _plan_declared(self) -> Plan | None:
        arguments = []
        for value in self.graph.inputs:
            declared = value.declared
            if declared is None or declared.dtype is None or declared.shape is None:
                return None
            is_image = len(declared.shape) == 4 and declared.dtype.kind == "f"
            size = _DRAFT_IMAGE_SIDE if is_image else _DRAFT_SIZE
            sizes = [
                dim if isinstance(dim, int) else size if axis else _DRAFT_BATCH
                for axis, dim in enumerate(declared.shape)
            ]
            if value in self.caches:
                sizes[2] = 0  # Only then does a mask of all positions fit the new ones.
            arguments.append(Spec(declared.dtype, sizes))
        return _plan_made_up(functools.partial(self.plan_segment, self._whole), arguments)

    def plan_segment(
        self, segment: Segment, arguments: Sequence[object], inputs: Inputs | None = None
    ) -> Plan:
        specializer, parameters = self._start(segment, arguments, inputs or Inputs())
        specializer.visit_all(segment.graph.nodes)
        backlog = segment.backlog and segment.backlog.visit_ready(specializer, segment.graph.nodes)
        return self.finish(specializer, parameters, segment.graph.outputs, backlog)

    def _start(
        self, segment: Segment, arguments: Sequence[object], inputs: Inputs
    ) -> tuple[Specializer, list[Value]]:
        """A specializer that knows the inputs of a segment, and their typed values."""
        specializer = control_flow.ModelSpecializer(self, inputs, segment)
        specializer.typed.update(segment.constants)
        parameters = []
        for value, shape, argument in zip(
            segment.graph.inputs, segment.shapes, arguments, strict=True
        ):
            spec = inputs.add(argument, value.name, shape, value in self.caches)
            parameters.append(Value(value.name, spec))
            specializer.typed[value] = parameters[-1]
        return specializer, parameters

    def _lower(self, inputs: Inputs, parameters: Sequence[Value], nodes: Sequence[Node]) -> Lowerer:
        builder = ProgramBuilder(inputs, self.backend is not None)
        lowerer = Lowerer(builder, self.snapshot)
        lowerer.operands.update(zip(parameters, inputs.operands, strict=True))
        lowerer.lower_all(nodes)
        return lowerer

    def finish(
        self,
        specializer: Specializer,
        parameters: Sequence[Value],
        outputs: Sequence[Value],
        backlog: Backlog | None = None,
    ) -> Plan:
        """The Program of a typed graph whose inputs are `parameters`."""
        rest = remainder(specializer, outputs, backlog)
        wanted = [specializer.lookup(value) for value in (rest.graph.inputs if rest else outputs)]
        padding = self.padding_request(specializer, parameters, None if rest else outputs)
        editor = self.optimized(specializer, specializer.take_nodes(), wanted, padding)
        if self.backend is not None:
            waiting = [*rest.graph.nodes, *rest.backlog.nodes] if rest and rest.backlog else []
            self.backend.check(waiting, [*filter(specializer.waits_for_no_other, waiting)])
        lowerer = self._lower(specializer.inputs, parameters, editor.nodes)
        if rest is None:
            return self._assembled(lowerer.builder, lowerer.hand_over(editor.outputs))
        from ms_dispatch.plan import branches

        condition = branches.deciding_condition(specializer, rest)
        if condition is None:
            plan = functools.partial(self.plan_segment, rest)
            lowerer.defer(editor.outputs, plan, rest.graph.nodes[0])
        else:
            branches.defer_branches(self, lowerer, rest, condition, editor.outputs)
        return self._assembled(lowerer.builder, ())

    def padding_request(
        self, specializer: Specializer, parameters: Sequence[Value], outputs: Sequence[Value] | None
    ) -> PaddingRequest | None:
        """What lets a Program skip padding. It has no `outputs` if it ends in a deferred task."""
        from ms_dispatch.fusion.editor import PaddingRequest

        # An observer is shown every result, padded positions and all.
        if not self.skips_padding or self.snapshot.observer is not None:
            return None
        is_last = outputs is not None and list(outputs) == self.graph.outputs
        is_asked = is_last and self.settings.skip_padding
        return PaddingRequest(specializer.inputs, parameters, is_asked)

    def specialize_control(
        self, specializer: control_flow.ModelSpecializer, node: Node
    ) -> Sequence[Value]:
        """Types an If, a Loop or a Scan. Most models have none, so their modules load late."""
        if node.op == "If":
            from ms_dispatch.plan.branches import specialize
        elif node.op == "Loop":
            from ms_dispatch.plan.loops import specialize
        else:
            from ms_dispatch.plan.scans import specialize
        return specialize(specializer, node)

    def _assembled(self, builder: ProgramBuilder, outputs: Sequence[Tensor | ObjectSlot]) -> Plan:
        if self.streams > 1:
            from ms_dispatch.plan.streams import parallelize
            from ms_dispatch.runtime.kernel import TaskMaker

            make = TaskMaker(self.snapshot.runtime_kernels, builder.externals, "Stream")
            builder.tasks = parallelize(builder.tasks, self.streams, make)
        return builder.finish(outputs)

    def optimized(
        self,
        specializer: Specializer,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        padding: PaddingRequest | None = None,
    ) -> Editor:
        """Typed nodes after fusion, each with a kernel. Most eager calls need none of this."""
        from ms_dispatch import fusion
        from ms_dispatch.fusion.editor import Editor

        editor = Editor(specializer, [*specializer.late_constants.inherited(), *nodes], outputs)
        editor.padding = padding
        with self.picker.without_users_formats():
            if self.optimize:
                revise = self.backend.revise if self.backend else None
                fusion.fuse(editor, self.snapshot.rewrites, self.snapshot.builders, revise)
            else:
                editor.fold()
        if self.snapshot.has_users_formats:
            editor.set_nodes(specializer.apply_formats(editor.nodes))
        if self.backend is not None:
            self.backend.adopt(editor.nodes)
        else:
            self._refuse([node for node in editor.nodes if node.choice is None])
        return editor

    def _certain_fallbacks(self) -> list[Node]:
        """The needed nodes on the inputs' data that only NumPy runs, whatever their shapes."""
        data = set(self.graph.inputs)
        for node in self.graph.nodes:
            if node.op not in ("Shape", "Size") and not data.isdisjoint(node.inputs):
                data.update(node.writes())
        needed, refused = set(self.graph.outputs), []
        for node in reversed(self.graph.nodes):
            if needed.isdisjoint(node.writes()):
                continue
            needed.update(node.reads())
            is_data = not data.isdisjoint(node.inputs) and not control_flow.handles(node)
            if is_data and self.picker.has_only_a_reference(node):
                refused.append(node)
        return refused[::-1]

    def _refuse(self, nodes: Sequence[Node]) -> None:
        if nodes:
            scope = ", ".join(map(str, self.snapshot.places))
            raise UnsupportedError(f"no kernel in the scope ({scope}) runs {_listing(nodes)}")


def _plan_made_up(plan: Callable[..., Plan], like: Sequence[Spec | Tensor]) -> Plan | None:
    try:
        arguments = [np.broadcast_to(np.zeros((), x.dtype), [*map(hint, x.shape)]) for x in like]
    except ValueError:
        return None
    try:
        return plan(arguments, Inputs(made_up=True))
    except (InputError, NeedsRealInputs):
        return None


def _draft_continuations(first: Plan) -> None:
    """Plans what deferred and calling tasks lead to, so that a refusal comes before any run."""
    plans = [first]
    for program, externals in itertools.islice(plans, _MAX_DRAFTS):
        for task in program.tasks:
            tensors = [operand for operand in task.inputs if isinstance(operand, Tensor)]
            if isinstance(task.action, Deferred | Call) and len(tensors) == len(task.inputs):
                plan = externals.continuations[task.action.continuation]
                plans += filter(None, [_plan_made_up(plan, tensors)])


def _listing(nodes: Sequence[Node]) -> str:
    names: dict[str, list[str]] = collections.defaultdict(list)
    for node in nodes:
        names[node.op] += map(repr, node.names)
    parts = []
    for op, found in names.items():
        more = f" and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
        parts.append(printable(f"{op} ({', '.join(found[:_MAX_NAMED])}{more})" if found else op))
    return "; ".join(parts)
