"""Does no work on the padded positions of a batch. docs/padding.md has the rules."""

from __future__ import annotations

from collections.abc import Iterator

from ms_dispatch.fusion.axes import PRODUCTS
from ms_dispatch.fusion.editor import Editor, PaddingRequest
from ms_dispatch.fusion.rewriting import Stage, graph_rewrite
from ms_dispatch.fusion.subgraph import spec_of
from ms_dispatch.graph import Value, same
from ms_dispatch.program.padding import MARK_TYPES, Padding


@graph_rewrite(stage=Stage.ROWS)
def skip_padding(g: Editor) -> None:
    request = g.padding
    if request is None:
        return
    reasons = []
    for marks, padding in _candidates(g, request):
        # Most models have no such input, and so are spared these imports.
        from ms_dispatch.fusion.padding.dependence import Dependence, DependsOnPadding
        from ms_dispatch.fusion.padding.packing import pack

        try:
            # What fails when the mask is trusted needs no look at the weights.
            found = Dependence(g, marks, padding, is_asked=request.is_asked, is_trusting=True)
            if not request.is_asked:
                found = Dependence(g, marks, padding, is_asked=False, is_trusting=False)
        except DependsOnPadding as error:
            reasons.append(f"with {marks.name!r} as the mask, {error}")
            continue
        has_kernels = pack(g, found, request.inputs.count_tokens(spec_of(marks), found.padding))
        request.why_not = "" if has_kernels else "an op that it needs has no native kernel"
        return
    request.why_not = reasons[0] if reasons else "no input is a mask of [batch, positions]"


def _candidates(g: Editor, request: PaddingRequest) -> Iterator[tuple[Value, Padding]]:
    """The inputs that may mark padding: masks either way round, and then ids that are compared."""
    inputs = [x for x in request.parameters if request.inputs.holds(x.spec) and _may_mark(g, x)]
    ids = [x for x in inputs if _indexes_a_table(g, x)]
    for mark in (0, 1):
        yield from ((x, Padding(mark)) for x in inputs if x not in ids)
    for x in ids:
        compared = (y for node in g.consumers(x) if node.op == "Equal" for y in node.inputs)
        marks = dict.fromkeys(g.scalar(y) for y in compared)
        yield from ((x, Padding(mark, is_binary=False)) for mark in marks if mark is not None)


def _may_mark(g: Editor, x: Value) -> bool:
    """Whether it is [batch, positions], and some product has a row for each position."""
    spec = spec_of(x)
    if spec.ndim != 2 or spec.dtype.name not in MARK_TYPES:
        return False
    if not g.uses(x) or same(spec.size, 0) or same(spec.shape[1], 1):
        return False
    products = (node.inputs[0] for node in g.nodes if node.op in PRODUCTS)
    rows = (dim for y in products if y and y.spec for dim in y.spec.shape[:-1])
    return any(same(dim, spec.shape[1]) or same(dim, spec.size) for dim in rows)


def _indexes_a_table(g: Editor, x: Value) -> bool:
    return any(
        _indexes_a_table(g, next(node.writes()))
        if node.op == "Cast"
        else node.op in ("Gather", "ms_dispatch::PackedGather") and node.inputs[1] is x
        for node in g.consumers(x)
    )
