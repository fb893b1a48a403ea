"""From a model's nodes to typed ones: upgrade, infer, fold, expand and pick."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import operators
from ms_dispatch.errors import InputError, ModelError, UnsupportedError
from ms_dispatch.graph import (
    Constant,
    Expr,
    Graph,
    Node,
    NodeOrigin,
    Spec,
    Value,
    constant_of,
    constant_spec,
    items_of,
    learn,
)
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.dtypes import is_numeric, number_of
from ms_dispatch.graph.spec import checked
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.opdef.rules import NeedsValue, as_tuple
from ms_dispatch.plan.failures import errors_naming
from ms_dispatch.plan.fold import Folder
from ms_dispatch.plan.formats import unread_formats
from ms_dispatch.plan.halves import Unrounded, widens_weights
from ms_dispatch.plan.late_constants import LateConstants
from ms_dispatch.plan.precedents import Precedents, count_looks
from ms_dispatch.plan.shape_values import spec_of_dims, track, whole_number

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ms_dispatch.plan.pick import Picker
    from ms_dispatch.program.inputs import Inputs

Values = tuple[Value, ...]
_VALUE_TYPES = frozenset([Value, type(None)])


class Specializer:
    """Builds the typed graph of one plan. It is the Builder of upgrades, composites and rewrites.

    A node that cannot be typed before something has run is left `pending`, with all that
    depends on it, for a deferred task to plan from the real values.
    """

    def __init__(self, picker: Picker, inputs: Inputs) -> None:
        self.picker, self.inputs = picker, inputs
        self.nodes: list[Node] = []
        self.pending: list[Node] = []
        #: The typed value for each value of the source graph. Constants stand for themselves.
        self.typed: dict[Value, Value] = {}
        #: Outputs of pending nodes.
        self.late: set[Value] = set()
        #: Results of Python kernels without a shape rule, which may turn out to be plain arrays.
        self.unforeseen: set[Value] = set()
        self.late_constants = LateConstants()
        self._source: Node | None = None
        self._restating = False
        #: The values that have come back from the layout in which their reader keeps them.
        self._repacked: set[Value] = set()
        self._unrounded = Unrounded()
        self._folder = Folder()
        self._precedents = Precedents(inputs.assumptions)

    def lookup(self, value: Value) -> Value:
        return self.typed.get(value, value)

    def is_constant(self, typed: Value) -> bool:
        """Whether it is a constant now, or will be folded to one."""
        return typed in self.late_constants or constant_of(typed.spec) is not None

    def visit_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.visit(node)

    def inline(self, graph: Graph, inputs: Sequence[Value] = ()) -> Values:
        """Visits a subgraph's nodes in place, and gives its typed outputs."""
        for parameter, argument in zip(graph.inputs, inputs, strict=True):
            self.bind(parameter, argument)
        self.visit_all(graph.nodes)
        return tuple(map(self.lookup, graph.outputs))

    def visit(self, source: Node) -> None:
        """Types one node of the source graph, or leaves it pending."""
        node = source.reading([value and self.typed.get(value, value) for value in source.inputs])
        results = self._attempt(node)
        if results is None:
            self._postpone(source)
            return
        if len(results) < len(source.outputs) and any(source.outputs[len(results) :]):
            raise ModelError(
                f"{source} has {len(source.outputs)} outputs, but gives {len(results)}"
            )
        for output, result in zip(source.outputs, results, strict=False):
            if output is not None:
                result.name = result.name or output.name
                self.bind(output, result)

    def bind(self, source: Value, typed: Value) -> None:
        """Lets `typed` stand for a value of the source graph."""
        if typed in self.late:
            self._postpone(Node("Identity", [typed], [source], origin=NodeOrigin.SYNTHETIC))
        else:
            self.typed[source] = typed

    def add(self, op: str, /, *inputs: Any, **attributes: Any) -> Any:
        """Adds a node in its op's newest form. See `Builder`."""
        node = Node(op, self._as_values(op, inputs), [], attributes, origin=NodeOrigin.SYNTHETIC)
        if self._source is not None:
            node.names = self._source.names
            if self._restating and op == self._source.op:
                node.origin, node.opset = NodeOrigin.UPGRADED, self._source.opset
        results = self._attempt(node)
        if results is None:
            results = tuple(Value() for _ in range(_count_outputs(node)))
            self._postpone(replace(node, outputs=list(results)))
        return results[0] if len(results) == 1 else results

    def call(self, source: Node, shape: Callable[..., object]) -> Values:
        """Adds an eager call. It has its kernel, and so is neither folded nor expanded."""
        node = replace(source, inputs=[value and self.lookup(value) for value in source.inputs])
        if not node.reads_only_arrays:
            raise InputError(f"the native kernels of {node} take numeric arrays only")
        with errors_naming(node):
            node = self._with_repacked_inputs(node)
            while True:
                try:
                    return self.emit(node, _typed_by(shape, node))
                except NeedsValue as need:
                    self._refuse_if_repacked(node, need)
                    if not self.inputs.reveal(need.spec, need.as_symbols):
                        problem = "an input that decides the result's shape is too long"
                        raise InputError(problem) from None

    def constant(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        if isinstance(content, Constant):
            return Value(spec=constant_spec(content))
        if not isinstance(content, (np.ndarray, np.generic)):
            items = np.asarray(content, object)
            if not items.size or any(isinstance(item, Expr) for item in items.flat):
                return Value(spec=spec_of_dims(items, np.dtype(dtype or np.int64)))
        return Value(spec=constant_spec(np.asarray(content, dtype)))

    def settle(self, parameters: Sequence[Value]) -> None:
        """Restates every shape with what guards have shown since, such as a dim being fixed."""
        self.inputs.settle()
        for value in (*parameters, *(value for node in self.nodes for value in node.writes())):
            if value.spec is not None:
                value.spec.shape = tuple(map(simplify, value.spec.shape))

    def take_nodes(self) -> list[Node]:
        # Whoever takes the nodes may remove those that write the unrounded values.
        self._unrounded.forget()
        nodes, self.nodes = self.nodes, []
        return nodes

    def apply_formats(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, once the formats have had their say on what rewrites and folding made."""
        for node in nodes:
            if node.choice and node.choice.fusable and self.picker.formats_of(node):
                with errors_naming(node):
                    self._choose_again(node)
                    node.inputs = self._with_repacked_inputs(node).inputs
                    self._choose_again(node)
            self.nodes.append(node)
        return self.take_nodes()

    def _choose_again(self, node: Node) -> None:
        if not self.picker.is_for_export:
            node.choice = self.picker.choose(node, [v.spec for v in node.writes() if v.spec])

    def fold(self, node: Node) -> Values | None:
        """The outputs of a typed node as constants, now that its inputs have become constant."""
        definition = operators.load(node.op)
        specs = [value.spec for value in node.writes() if value.spec]
        if definition is None or (node.choice and node.choice.overrides) or not specs:
            return None
        with errors_naming(node):
            folded = self._folder.fold(definition, node, specs)
        return None if folded is None else _values(folded)

    def emit(self, node: Node, specs: Sequence[Spec | None]) -> Values:
        """Appends a typed node with outputs of these specs. None stands for a Python object."""
        results = []
        for spec in specs:
            results.append(Value("", spec if spec and is_numeric(spec.dtype) else None))
            if spec is None:
                self.unforeseen.add(results[-1])
        node.outputs = list(results)
        self.nodes.append(node)
        self._unrounded.note(node)
        self.late_constants.note(node)
        return tuple(results)

    def waits_for_no_other(self, pending: Node) -> bool:
        """Whether all that a pending node reads is typed, so that it is itself the cause."""
        reads = [self.lookup(value) for value in pending.reads()]
        return self.late.isdisjoint(reads) and self.unforeseen.isdisjoint(reads)

    def _postpone(self, node: Node) -> None:
        self.pending.append(node)
        self.late.update(node.writes())

    def _must_wait(self, node: Node) -> bool:
        """Whether it reads what a pending node writes, or needs the type of an unseen object."""
        captured = [self.lookup(value) for graph in node.subgraphs() for value in graph.captures]
        reads = [*node.inputs, *captured]
        if not self.late.isdisjoint(reads):
            return True
        if self.unforeseen.isdisjoint(reads):
            return False
        # Left to its reference, a composite would build its parts from its attributes on each run.
        definition = operators.load(node.op)
        return self.picker.rule(node) is not None or bool(definition and definition.expand)

    def _attempt(self, node: Node) -> Values | None:
        """The typed outputs, or None where they must wait for run-time values."""
        if (self.late or self.unforeseen) and self._must_wait(node):
            return None
        if self._unrounded.is_empty and (results := self._precedents.follow(node)):
            self.nodes.append(node)
            self.late_constants.note(node)
            return results
        marks, outer = (len(self.nodes), len(self.pending)), (self._source, self._restating)
        while True:
            try:
                with errors_naming(node):
                    return self._specialize(node)
            except NeedsValue as need:
                self._unrounded.discard(self.nodes[marks[0] :])
                del self.nodes[marks[0] :], self.pending[marks[1] :]
                if self.inputs.reveal(need.spec, need.as_symbols):
                    continue
                # An input too long to reveal would be no better known to a deferred task.
                is_too_long = self.inputs.holds(need.spec)
                return self._run_untyped(node) if is_too_long else None
            finally:
                self._source, self._restating = outer

    def _specialize(self, node: Node) -> Values:
        definition = operators.load(node.op)
        upgrade = (
            definition and node.origin is NodeOrigin.MODEL and definition.upgrade_for(node.opset)
        )
        if upgrade:
            return self._upgrade(node, upgrade)
        count = len(node.outputs)
        if count > 1 and definition and "num_outputs" in definition.signature.attributes:
            node.attributes = {"num_outputs": count, **node.attributes}
        if count and node.attributes.get("num_outputs", count) != count:
            raise ModelError(f"num_outputs differs from its {count} outputs")
        precedent = self._precedents.of(node)
        specs = precedent.specs()
        looks = count_looks(node)
        is_exemplary = self.picker.asks_no_user(node)
        if specs is None:
            specs = self._infer(node)
            if specs and is_exemplary and count_looks(node) == looks:
                precedent.keep_specs(specs)
        node.choice = self.picker.choose(node, specs)
        repacked = self._with_repacked_inputs(node)
        if repacked is not node:
            try:  # Its weights are no constants now, which may change its kernel.
                return self._specialize(repacked)
            except NeedsValue as need:
                self._refuse_if_repacked(repacked, need)
                raise
        if definition and not (node.choice and node.choice.overrides):
            simpler = self._simplify(definition, node, specs)
            if simpler is not None:
                return simpler
        results = self.emit(node, specs or [None] * _count_outputs(node))
        if is_exemplary and self._unrounded.is_empty and count_looks(node) == looks:
            precedent.stays, precedent.choice = all(x.spec for x in results), node.choice
        return results

    def _upgrade(self, node: Node, upgrade: Callable[..., Any]) -> Values:
        attributes, code = dict(node.attributes), upgrade.__code__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if len(node.outputs) > 1 and "num_outputs" in parameters:
            attributes["num_outputs"] = len(node.outputs)
        self._source, self._restating = node, True
        nodes, pending = len(self.nodes), len(self.pending)
        results: Values = as_tuple(upgrade(self, *node.inputs, **attributes))
        added = (*self.nodes[nodes:], *self.pending[pending:])
        restated = any(each.origin is NodeOrigin.UPGRADED for each in added)
        choice = self.picker.choose_for_model_form(node, restated=restated)
        if choice is None:
            return results
        node.choice = choice
        specs = [value.spec and Spec(value.spec.dtype, value.spec.shape) for value in results]
        return self.emit(self._with_repacked_inputs(node), specs[: len(node.outputs)])

    def _with_repacked_inputs(self, node: Node) -> Node:
        """The node itself, unless its kernel cannot read an input as that must be kept."""
        # Our own formats only make offers.
        formats = self.picker.formats_of(node) if self.picker.snapshot.has_users_formats else {}
        if not any(kept.is_required for kept in formats.values()):
            return node
        from ms_dispatch.plan.repacking import Repacking

        inputs, is_known = list(node.inputs), _needs_no_run(node)
        for position, kept in unread_formats(node, formats).items():
            value = inputs[position]
            assert value is not None and value.spec is not None
            if value in self._repacked or (is_known and _may_hold_sizes(value.spec)):
                continue
            repacking = Repacking(node, position, kept, self.picker.snapshot.layouts)
            constant, is_for_export = constant_of(value.spec), self.picker.is_for_export
            if is_for_export and repacking.is_lossless:
                continue
            if constant and (is_known or is_for_export or node.origin is NodeOrigin.CALLED):
                result = self.constant(repacking.once(constant))
            elif is_for_export:
                raise UnsupportedError(f"C cannot keep input {position} as {kept.layouts[0]!r}")
            else:
                spec = Spec(value.spec.dtype, value.spec.shape)
                (result,) = self.emit(repacking.node(value), [spec])
            inputs[position] = result
            self._repacked.add(result)
        return node if inputs == node.inputs else replace(node, inputs=inputs)

    def _refuse_if_repacked(self, node: Node, need: NeedsValue) -> None:
        """A later plan would repack the input again, and so never know its value either."""
        for position, value in enumerate(node.inputs):
            if value and value in self._repacked and value.spec is need.spec:
                problem = f"input {position} decides its plan, so it takes no storage format"
                raise InputError(problem) from None

    def _infer(self, node: Node) -> Sequence[Spec] | None:
        rule = self.picker.rule(node)
        return _typed_by(rule, node) if rule and node.reads_only_arrays else None

    def _simplify(
        self, definition: Operator, node: Node, specs: Sequence[Spec] | None
    ) -> Values | None:
        """What replaces a built-in node: constants, symbolic integers, or a composite's parts."""
        if specs is not None:
            is_late = definition.fold_late or widens_weights(node, specs[0])
            known = None if is_late else self._folder.fold(definition, node, specs)
            known = known or track(definition, node, specs)
            if known is not None:
                return _values(known)
            learn(specs[0], whole=whole_number(node, specs[0]))
        if not (self.picker.prefers_tuned and (specs is not None or node.reads_only_arrays)):
            return None
        if node.choice and node.choice.is_pinned and not node.choice.fusable:
            return None
        self._source, self._restating = node, False
        results = specs and self._unrounded.restate(self, definition, node, specs)
        if not results and (expand := self.picker.own_expansion(node) or definition.expand):
            results = expand(self, *node.inputs, **node.attributes)
        if not results and definition.expand_if_need_be and specs and not _is_native(node):
            results = definition.expand_if_need_be(self, *node.inputs, **node.attributes)
        return as_tuple(results) if results else None

    def _run_untyped(self, node: Node) -> Values:
        node.choice = self.picker.choose(node, None)
        return self.emit(node, [None] * _count_outputs(node))

    def _as_values(self, op: str, inputs: Sequence[Any]) -> list[Value | None]:
        if _VALUE_TYPES.issuperset(map(type, inputs)):
            return list(inputs)
        values: list[Value | None] = []
        for position, given in enumerate(inputs):
            if given is None or isinstance(given, Value):
                values.append(given)
                continue
            dtype, definition = None, operators.load(op)
            if definition and type(given) in (bool, int, float, Expr):
                specs = [x.spec if isinstance(x, Value) else None for x in inputs]
                dtypes = [spec and spec.dtype for spec in specs]
                dtype = definition.signature.data_dtype(dtypes, position)
            if isinstance(given, Expr) and dtype is not None and dtype.kind != "i":
                values.append(self.add("Cast", self.constant(given), to=number_of(dtype)))
            else:
                values.append(self.constant(given, dtype))
        return values


def _typed_by(rule: Callable[..., object], node: Node) -> list[Spec]:
    results = rule(*node.input_specs, **node.attributes)
    specs = tuple(results) if isinstance(results, list) else as_tuple(results)
    return [checked(spec) for spec in specs[: len(node.outputs) or None]]


def _is_native(node: Node) -> bool:
    return node.choice is not None and node.choice.fusable


def _needs_no_run(node: Node) -> bool:
    """Whether a graph's node reads only constants and sizes."""
    return node.origin is not NodeOrigin.CALLED and all(
        spec and (constant_of(spec) or items_of(spec) is not None)
        for spec in (value.spec for value in node.inputs if value)
    )


def _may_hold_sizes(spec: Spec) -> bool:
    return spec.dtype.kind == "i" and spec.ndim <= 1


def _count_outputs(node: Node) -> int:
    """How many outputs a node has that no rule has seen."""
    count: int = len(node.outputs) or node.attributes.get("num_outputs", 1)
    return count


def _values(specs: Iterable[Spec]) -> Values:
    return tuple(Value(spec=spec) for spec in specs)
