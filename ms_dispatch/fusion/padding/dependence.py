"""Decides which nodes run on the real tokens alone, and proves that no output changes by that.

It goes through the graph once, for a row that is trimmed; any other is computed as it always was.
A packed node leaves zeros at the padded positions, so those elements count as changed. They must
drop out, exactly, before they reach a real token or an output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ms_dispatch.fusion import axes
from ms_dispatch.fusion.axes import CONTRACTED, Factor, Flow
from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.padding import contractions, intervals
from ms_dispatch.fusion.padding.attention import Attention
from ms_dispatch.fusion.padding.contractions import Cells, Outcome, Terms
from ms_dispatch.fusion.padding.facts import Case, Cell, Facts, Joint, Role, Token, cases
from ms_dispatch.fusion.padding.intervals import UNKNOWN, ZERO, Interval, any_of, hull
from ms_dispatch.fusion.padding.roles import looked_up, role_after
from ms_dispatch.fusion.padding.scores import largest_product
from ms_dispatch.fusion.subgraph import RESHAPES, spec_of
from ms_dispatch.graph import Node, Value, constant_of, hint, same, same_shape
from ms_dispatch.graph.dims import MAX_DIM, simplify
from ms_dispatch.program.padding import Padding

DYNAMIC_QUANTIZER = "DynamicQuantizeLinear"
#: What a trusting analysis takes the model's own floats to be: finite, and small beside a mask's.
_MODEST = Interval(-100.0, 100.0)
#: A trusting analysis reads no larger matrix.
_MAX_READ = 4096
_REAL, _PADDED, _FIRST = (Token.REAL,), (Token.PADDED,), (Token.FIRST,)
_ONE = Interval(1, 1)


class DependsOnPadding(Exception):
    """Says why the padding cannot be skipped."""


class Dependence:
    """The analysis of a graph whose input `marks` tells its padding. Raises DependsOnPadding.

    One that `is_trusting` takes a mask at its word, and so proves nothing. With `is_asked`, an
    output may show padded positions, and a dynamic range is that of the real tokens.
    """

    def __init__(
        self, g: Editor, marks: Value, padding: Padding, *, is_asked: bool, is_trusting: bool
    ) -> None:
        self.marks, self.padding = marks, padding
        self.rows, self.width = spec_of(marks).shape
        #: The nodes that run on the real tokens alone.
        self.packed: set[Node] = set()
        self._g, self._is_asked, self._is_trusting = g, is_asked, is_trusting
        self._batch = None if same(self.rows, 1) else Factor(0, self.rows)
        self._token = Factor(1, self.width)
        self._facts: dict[Value, Facts] = {marks: self._of_marks()}
        self._packed_values: set[Value] = set()
        self._has_hidden_padding = False
        for node in g.nodes:
            self._visit(node)
        if not (self.packed and self._has_hidden_padding):
            raise DependsOnPadding("no attention or pooling leaves out the padded positions")
        for output in g.outputs:
            if self.of(output).is_changed and not is_asked:
                raise DependsOnPadding(f"the output {output.name!r} shows padded positions")

    def of(self, value: Value | None) -> Facts:
        assert value is not None
        if value not in self._facts:
            self._facts[value] = self._of_source(value)
        return self._facts[value]

    def _of_marks(self) -> Facts:
        mark, real = self.padding.mark, 1 - self.padding.mark
        anything = any_of(spec_of(self.marks).dtype)
        cells: dict[Case, Cell] = {
            _REAL: Cell(Interval(real, real) if self.padding.is_binary else anything),
            _PADDED: Cell(Interval(mark, mark)),
        }
        role = None if self.padding.is_binary else Role.ID
        return Facts(cells, self._batch, (self._token,), role)

    def _of_source(self, value: Value) -> Facts:
        """For a value that no node writes."""
        spec, constant = value.spec, constant_of(value.spec)
        if spec is None or constant is None:
            facts = self._plain(value)
            has_tokens = spec and same_shape(spec.shape[:2], (self.rows, self.width))
            return self._adopted(facts) if has_tokens else facts
        is_row = spec.dtype.kind == "i" and any(same(dim, self.width) for dim in spec.shape)
        if is_row and np.array_equal(constant.array.ravel(), np.arange(hint(self.width))):
            return self._positions(constant.shape.index(hint(self.width)))
        is_weight = hint(spec.size) > _MAX_READ and not same(spec.shape[-1], self.width)
        if self._is_trusting and is_weight:
            return self._plain(value)
        return Facts({(): Cell(intervals.of_constant(constant))})

    def _positions(self, axis: int) -> Facts:
        cells = dict.fromkeys(cases(1), Cell(Interval(0, MAX_DIM))) | {_FIRST: Cell(ZERO)}
        return Facts(cells, None, (self._token.at(axis),), Role.POSITION)

    def _settled(self, value: Value | None, interval: Interval) -> Interval:
        if not interval.is_unknown or value is None or value.spec is None:
            return interval
        is_assumed = self._is_trusting and value.spec.dtype.kind not in "biu"
        return _MODEST if is_assumed else any_of(value.spec.dtype)

    def _plain(self, value: Value) -> Facts:
        return Facts({(): Cell(self._settled(value, UNKNOWN))})

    def _adopted(self, facts: Facts) -> Facts:
        """Takes the first two axes of a value that is not yet followed for batch and tokens."""
        return Facts(dict.fromkeys(cases(1), facts.cells[()]), self._batch, (self._token,))

    def _visit(self, node: Node) -> None:
        inputs = [value and self.of(value) for value in node.inputs]
        if node.op == DYNAMIC_QUANTIZER and self._is_asked and self._may_quantize(node):
            facts = self._pack(node, self._through(node, inputs[0]))
        else:
            special = self._of_range(node) or looked_up(node, inputs) or self._first_token(node)
            facts = special or self._result(node, inputs)
        for value in node.writes():
            if value is node.outputs[0] or node.op == "Split":
                self._facts[value] = facts
            elif node.op in axes.NORMS:
                self._facts[value] = self._through(node, facts, value)
            else:
                self._facts[value] = self._plain(value)
        if any(cell.is_changed for case, cell in facts.cells.items() if Token.PADDED not in case):
            raise DependsOnPadding(f"{node} may depend on padded positions")
        dtype = spec_of(node.outputs[0]).dtype if facts.is_changed else None
        if dtype is not None and dtype.kind in "iu" and dtype.itemsize > 1:
            raise DependsOnPadding(f"{node} makes integers of padded positions")

    def _through(self, node: Node, facts: Facts | None, output: Value | None = None) -> Facts:
        """The same changes, in an output of which nothing else is known."""
        assert facts is not None
        interval = self._settled(output or node.outputs[0], UNKNOWN)
        cells = {case: Cell(interval, cell.is_changed) for case, cell in facts.cells.items()}
        return Facts(cells, facts.batch, facts.tokens)

    def _may_quantize(self, node: Node) -> bool:
        return is_fusable(node) and self._is_packable(self.of(node.inputs[0]))

    def _of_range(self, node: Node) -> Facts | None:
        """Where the node counts the positions or the rows."""
        if node.op != "Range" or not is_fusable(node):
            return None
        (start, _, step), spec = map(self._g.scalar, node.inputs), spec_of(node.outputs[0])
        if spec.dtype.kind != "i" or (start, step) != (0, 1):
            return None
        if same(spec.shape[0], self.width):
            return self._positions(0)
        if self._batch and same(spec.shape[0], self.rows):
            return Facts({(): Cell(Interval(0, MAX_DIM))}, self._batch, (), Role.ROW)
        return None

    def _first_token(self, node: Node) -> Facts | None:
        """Where the node picks position 0, which is real once the rows are anchored."""
        pick = axes.picked_index(node)
        if pick is None or not same(pick[1], 0):
            return None
        source, flow = self.of(node.inputs[0]), Flow(node)
        shape = spec_of(node.inputs[0]).shape
        places = [x.axis == pick[0] and x.is_whole(shape) for x in source.tokens]
        if not any(places):
            return None
        at = places.index(True)
        rest = cases(len(places) - 1)
        cells = {case: source.cells[(*case[:at], Token.REAL, *case[at:])] for case in rest}
        if len(places) > 1:
            cells[_FIRST] = source.cells[Token.SAME, Token.SAME]
        elif _FIRST in source.cells:
            cells[()] = source.cells[_FIRST]
        others = [flow.forward(0, x) for x in source.tokens if x is not source.tokens[at]]
        self.padding = self.padding._replace(is_anchored=True)
        batch = source.batch and flow.forward(0, source.batch)
        return Facts(cells, batch, tuple(filter(None, others)))

    def _result(self, node: Node, inputs: list[Facts | None]) -> Facts:
        if _is_worth_packing(node) and (first := inputs[0]) and not (first.tokens or first.batch):
            has_tokens = same_shape(spec_of(node.inputs[0]).shape[:-1], (self.rows, self.width))
            inputs[0] = self._adopted(first) if has_tokens else first
        flow = Flow(node)
        joint = Joint(flow, inputs)
        while joint.strays:
            for position in joint.strays:
                inputs[position] = self._forgotten(node, node.inputs[position], inputs[position])
            joint = Joint(flow, inputs)
        if joint.contracted is not None:
            return self._contracted(node, joint)
        cells = {case: self._cell(node, joint, case) for case in joint.cases()}
        facts = Facts(cells, joint.batch, tuple(joint.tokens), role_after(node, inputs, self.width))
        return self._pack(node, facts) if self._should_pack(node, flow, facts) else facts

    def _forgotten(self, node: Node, value: Value | None, facts: Facts | None) -> Facts:
        """For an input whose positions or rows the node mixes up."""
        assert value is not None and facts is not None
        if facts.is_changed:
            raise DependsOnPadding(f"{node} may depend on padded positions")
        if facts.batch:
            return self._plain(value)  # It may come from a row that is not trimmed.
        return Facts({(): Cell(hull(*(cell.interval for cell in facts.cells.values())))})

    def _cell(self, node: Node, joint: Joint, case: Case) -> Cell:
        cells, result = joint.cells(case), node.outputs[0]
        if node.op == "Where" and is_fusable(node) and cells[0] and cells[0].interval.is_point:
            return cells[1 if cells[0].interval.low else 2] or Cell(UNKNOWN)
        interval = UNKNOWN
        is_assumed = self._is_trusting and node.op in (*axes.PRODUCTS, *axes.NORMS)
        if is_fusable(node) and result and result.spec and not is_assumed:
            given = [cell and cell.interval for cell in cells]
            interval = self._by_roles(node, joint, case, given) or intervals.of_node(node, given)
        interval = self._settled(result, interval)
        return Cell(interval, _any_changed(cells) and not interval.is_point)

    def _by_roles(
        self, node: Node, joint: Joint, case: Case, given: Sequence[Interval | None]
    ) -> Interval | None:
        """Compares positions with each other or with a length, and ids with the mark."""
        if node.op not in (*intervals.COMPARISONS, "Sub"):
            return None
        roles = [facts and facts.role for facts in joint.inputs]
        if roles == [Role.POSITION] * 2 and Token.SAME in case:
            return intervals.at_point(node, [ZERO, ZERO])
        if set(roles) == {Role.POSITION, Role.LENGTH} and node.op != "Sub":
            self.padding = self.padding._replace(is_anchored=True)
            positions = (_ONE, Interval(2, 2)) if case == _PADDED else (ZERO,)
            pairs = ([x if role is Role.POSITION else _ONE for role in roles] for x in positions)
            return hull(*(intervals.at_point(node, pair) for pair in pairs))
        if node.op == "Equal" and Role.ID in roles and case == _REAL:
            other = given[1 - roles.index(Role.ID)]
            return ZERO if other == (self.padding.mark,) * 2 else None
        return None

    def _is_packable(self, facts: Facts) -> bool:
        if len(facts.tokens) != 1:
            return False
        batch, (token,) = facts.batch, facts.tokens
        return batch.lies_outside(token) or token.lies_outside(batch) if batch else not self._batch

    def _should_pack(self, node: Node, flow: Flow, facts: Facts) -> bool:
        if not self._is_packable(facts) or node.op in axes.ATTENTIONS:
            return False
        tokens, rows = flow.backward(facts.tokens[0]), flow.backward(facts.batch)
        if any(row and not token for row, token in zip(rows, tokens, strict=True)):
            return False
        if _is_worth_packing(node):
            return tokens[0] is not None
        # A number that hides a padded position must not give way to zero.
        low, high = facts.cells[_PADDED].interval
        return not (low > 0 or high < 0 or self._packed_values.isdisjoint(node.inputs))

    def _pack(self, node: Node, facts: Facts) -> Facts:
        self.packed.add(node)
        results = node.outputs[:1] if node.op == DYNAMIC_QUANTIZER else node.outputs
        self._packed_values.update(filter(None, results))
        interval = hull(facts.cells[_PADDED].interval, ZERO)
        return replace(facts, cells={**facts.cells, _PADDED: Cell(interval, not interval.is_zero)})

    def _contracted(self, node: Node, joint: Joint) -> Facts:
        at, result = joint.contracted or 0, node.outputs[0]
        outer = tuple(x for x in joint.tokens if x.axis != CONTRACTED)
        is_softmax = node.op in ("Softmax", "LogSoftmax")
        cells: dict[Case, Cell] = {}
        is_hidden = False
        for case in cases(len(outer)):
            real, padded = ((*case[:at], kind, *case[at:]) for kind in (Token.REAL, Token.PADDED))
            certain = (Token.SAME,) * 2 if case == _REAL else real
            if not case and self.padding.is_anchored:
                certain = _FIRST
            terms = Terms(*map(joint.cells, (real, padded, certain)))
            interval, hides = self._outcome(node, joint, terms, Token.PADDED not in case)
            is_changed = _any_changed(terms.real) or (_any_changed(terms.padded) and not hides)
            cell = Cell(self._settled(result, interval), is_changed)
            if Token.PADDED not in case:
                is_hidden = hides
                self._has_hidden_padding |= hides
            if not is_softmax:
                cells[case] = cell
                continue
            cells[real] = cells[certain] = cell
            if hides and cell.interval.is_finite:
                cells[padded] = Cell(ZERO)
            else:
                cells[padded] = Cell(cell.interval, is_changed or _any_changed(terms.padded))
        if is_softmax:
            axis = node.attributes.get("axis", -1) % spec_of(result).ndim
            tokens = tuple(x.at(axis) if x.axis == CONTRACTED else x for x in joint.tokens)
            return Facts(cells, joint.batch, tokens)
        role = Role.LENGTH if self._counts_tokens(node, joint) else None
        facts = Facts(cells, joint.batch, outer, role)
        return self._pack(node, facts) if is_hidden and self._is_ragged(node, joint) else facts

    def _counts_tokens(self, node: Node, joint: Joint) -> bool:
        source, spec = joint.inputs[0], spec_of(node.inputs[0])
        if node.op != "ReduceSum" or source is None or spec.dtype not in (np.int32, np.int64):
            return False
        is_mask = [*map(source.cells.get, (_REAL, _PADDED))] == [Cell(_ONE), Cell(ZERO)]
        return is_mask and source.tokens[0].is_whole(spec.shape)

    def _is_ragged(self, node: Node, joint: Joint) -> bool:
        """Whether it is attention of [batch, heads, tokens, depth] to the same tokens."""
        if node.op not in axes.ATTENTIONS or node.attributes.get("softcap"):
            return False
        if sorted(x.axis for x in joint.tokens) != [CONTRACTED, 2]:
            return False
        q, k, v = (spec_of(x).shape for x in node.inputs[:3])
        k = (*k[:-2], k[-1], k[-2]) if Attention(node).has_transposed_keys else k
        fits = all(len(x) == 4 and same_shape(x[::2], (self.rows, self.width)) for x in (q, k, v))
        y = spec_of(node.outputs[0]).shape
        if not (fits and same(k[1], v[1]) and same_shape(y[:3], q[:3])):
            return False
        return self._batch is None or self._batch.matches(joint.batch)

    def _outcome(self, node: Node, joint: Joint, terms: Terms, matters: bool) -> Outcome:
        if node.op in ("ReduceSum", "ReduceMean", "ReduceL2"):
            return contractions.of_sum(terms)
        if node.op == "ReduceMax":
            return contractions.of_maximum(terms)
        if node.op == "MatMul":
            outcome = contractions.of_product(terms, self._is_softmax(node.inputs[0]))
            return outcome._replace(interval=UNKNOWN) if self._is_trusting else outcome
        if node.op == "Softmax":
            real, padded, certain = ((cells[0] or Cell(UNKNOWN)).interval for cells in terms)
            itemsize = spec_of(node.inputs[0]).dtype.itemsize
            return contractions.of_softmax(real, padded, certain, itemsize)
        if node.op not in axes.ATTENTIONS:
            return Outcome(UNKNOWN, False)
        attention = Attention(node)
        if attention.is_causal and not self._is_ragged(node, joint):
            return Outcome(UNKNOWN, False)  # A query may not see itself.

        def product(cells: Cells) -> float:
            if self._is_trusting:
                return _MODEST.high / max(abs(attention.scale), 1e-30)
            q, k = ((cell or Cell(UNKNOWN)).interval.magnitude for cell in cells[:2])
            return attention.depth * q * k

        outcome = contractions.of_attention(attention, terms, product)
        if outcome.hides_padding or self._is_trusting or not matters:
            return outcome
        if not all(math.isfinite(product(cells)) for cells in terms):
            return outcome
        closer = largest_product(self._g, attention, self._token_shape)
        return contractions.of_attention(attention, terms, lambda _: closer)

    def _is_softmax(self, value: Value | None) -> bool:
        """Whether its rows are those of a Softmax."""
        length = spec_of(value).shape[-1]
        while view := self._g.producer(value, *RESHAPES):
            value = view.inputs[0]
        node, shape = self._g.producer(value, "Softmax"), spec_of(value).shape
        is_of_rows = node is not None and node.attributes.get("axis", -1) in (-1, len(shape) - 1)
        return is_of_rows and same(shape[-1], length)

    def _token_shape(self, value: Value) -> list[int] | None:
        facts = self.of(value)
        dims = axes.resized(spec_of(value).shape, [(x, 1) for x in (facts.batch, *facts.tokens)])
        sizes = [size for size in map(simplify, dims) if isinstance(size, int)]
        return sizes if len(sizes) == len(dims) else None


def _any_changed(cells: Cells) -> bool:
    return any(cell.is_changed for cell in cells if cell)


def _is_worth_packing(node: Node) -> bool:
    """Whether it repays moving the tokens. Other nodes are packed only where an input is."""
    if not is_fusable(node):
        return False
    return node.op in axes.NORMS or (
        node.op in axes.PRODUCTS and constant_of(spec_of(node.inputs[1])) is not None
    )
