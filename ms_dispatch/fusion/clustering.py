"""Finds the sets of pointwise ops and row reductions that one loop can compute.

Each node is placed in a space, the shape that it loops over, and an edge can be fused if both
ends share a space. So a small operand is never computed again at a larger size. A node's depth
is the most edges that cannot be fused on any path from it to an output. A cluster is connected
by fusable edges at one depth: a path that leaves it drops in depth, and so never comes back.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from math import prod

from ms_dispatch import operators
from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.subgraph import RESHAPES, ROW_REDUCTIONS, Member, Role, Subgraph, spec_of
from ms_dispatch.graph import Node, NodeOrigin, Shape, Value, constant_of, hint, same, same_shape
from ms_dispatch.opdef.rules import reduced_axes

#: A longer row would push a kernel's intermediate results out of the cache.
_LONGEST_ROW = 4096
#: Beyond so many elements, one task less is nothing beside a reduction.
_FEW_ELEMENTS = 16384
#: Bounds the nodes and inputs of a cluster, and so the values that a kernel holds at once.
_MAX_WEIGHT = 120


def find_clusters(editor: Editor, devices: Container[object] = ()) -> Iterator[Subgraph]:
    """Disjoint clusters of two or more computing nodes, which can all be contracted at once.

    The nodes of a cluster are on one device. Only on `devices` may they have users' kernels.
    """
    nodes = editor.nodes
    members: dict[Value, Member] = {}
    for node in nodes:
        may_join = is_fusable(node) or (device_of(node) in devices and _is_plain(node))
        member = _place(node, members) if may_join else None
        if member is not None:
            members[member.result] = member
    if all(members.keys().isdisjoint(member.node.inputs) for member in members.values()):
        return
    for component in _components(nodes, members):
        for part in _bounded(component):
            kept = _without_outer_views(_without_lone_reductions(part))
            if sum(member.role is not Role.VIEW for member in kept) > 1:
                yield _subgraph(editor, kept)


def in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, each after those that it reads, and otherwise in the order given."""
    written = {value for node in nodes for value in node.writes()}
    readers: dict[Value, list[int]] = defaultdict(list)
    missing = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for value in filter(written.__contains__, filter(None, node.inputs)):
            readers[value].append(index)
            missing[index] += 1
    ready = [index for index, count in enumerate(missing) if count == 0]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for value in ordered[-1].writes():
            for index in readers.get(value, ()):
                missing[index] -= 1
                if missing[index] == 0:
                    heapq.heappush(ready, index)
    assert len(ordered) == len(nodes), "fusion made a cycle"
    return ordered


def device_of(node: Node) -> str | None:
    return node.choice.place.target if node.choice else None


def _is_plain(node: Node) -> bool:
    """Whether a user's kernel has a node of one of our ops, on arrays and in the newest form."""
    kernel, definition = node.choice and node.choice.kernel, operators.load(node.op)
    if not (kernel and kernel.op.builtin and definition):
        return False
    is_older = node.origin is NodeOrigin.MODEL and definition.upgrade_for(node.opset)
    return not is_older and all(value.spec for value in (*node.reads(), *node.writes()))


def _place(node: Node, members: dict[Value, Member]) -> Member | None:
    if node.op in ROW_REDUCTIONS:
        return _place_reduction(node)
    if node.op in RESHAPES:
        source = node.inputs[0] and members.get(node.inputs[0])
        axes, dims = _squeezed(node.outputs[0])
        if not source or not same_shape(dims, _extent(source)):
            return None
        return Member(node, Role.VIEW, source.space, source.per_row, axes, source.axes)
    definition = operators.load(node.op)
    if definition is None or definition.formula is None:
        return None
    inputs = list(filter(None, node.inputs))
    if all(constant_of(spec_of(value)) for value in inputs):
        return None
    axes, dims = _squeezed(node.outputs[0])
    for source in map(members.get, inputs):
        if source and source.per_row and same_shape(_extent(source), dims):
            return Member(node, Role.POINTWISE, source.space, True, axes)
    return Member(node, Role.POINTWISE, dims, False, axes)


def _place_reduction(node: Node) -> Member | None:
    data, listed = spec_of(node.inputs[0]), node.inputs[1] if len(node.inputs) > 1 else None
    input_axes, space = _squeezed(node.inputs[0])
    if data.dtype.name not in ("float32", "float64") or constant_of(data) or not space:
        return None
    keeps_all = node.attributes.get("noop_with_empty_axes", 0)
    named = reduced_axes(data.ndim, listed and listed.spec, keeps_all)
    if set(named) & set(input_axes) != {input_axes[-1]} or not 0 < hint(space[-1]) <= _LONGEST_ROW:
        return None
    return Member(node, Role.REDUCTION, space, True, _squeezed(node.outputs[0])[0], input_axes)


def _squeezed(value: Value | None) -> tuple[tuple[int, ...], Shape]:
    shape = spec_of(value).shape
    axes = tuple([axis for axis, dim in enumerate(shape) if not same(dim, 1)])
    return axes, tuple([shape[axis] for axis in axes])


def _extent(member: Member) -> Shape:
    return member.space[:-1] if member.per_row else member.space


def _can_fuse(writer: Member, reader: Member) -> bool:
    if device_of(writer.node) != device_of(reader.node):
        return False
    if not same_shape(writer.space, reader.space) or writer.result not in reader.data:
        return False
    if reader.role is Role.REDUCTION:
        return not writer.per_row
    if writer.per_row == reader.per_row:
        return True
    # Without its reduced axis, a result may broadcast along another axis than the rows'.
    added = spec_of(reader.result).ndim - spec_of(writer.result).ndim
    return writer.per_row and tuple(axis + added for axis in writer.axes) == reader.axes[:-1]


def _components(nodes: Sequence[Node], members: dict[Value, Member]) -> list[list[Member]]:
    depth: dict[Value, int] = defaultdict(int)
    fusable: list[tuple[Value, Value]] = []
    for node in reversed(nodes):
        own = max(depth[value] for value in node.writes())
        reader = node.outputs[0] and members.get(node.outputs[0])
        for value in filter(None, node.inputs):
            if reader and value in members and _can_fuse(members[value], reader):
                fusable.append((value, reader.result))
                depth[value] = max(depth[value], own)
            else:
                depth[value] = max(depth[value], own + 1)

    parents = {value: value for value in members}

    def root(value: Value) -> Value:
        while parents[value] is not value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    for written, result in fusable:
        if depth[written] == depth[result]:
            parents[root(written)] = root(result)
    components: dict[Value, list[Member]] = defaultdict(list)
    for value, member in members.items():
        components[root(value)].append(member)
    return [component for component in components.values() if len(component) > 1]


def _bounded(component: list[Member]) -> Iterator[list[Member]]:
    """Stretches of a running order depend on each other in one direction only."""
    start = weight = 0
    for index, member in enumerate(component):
        weight += 1 + len(member.data)
        if weight > _MAX_WEIGHT:
            yield component[start:index]
            start, weight = index, 1 + len(member.data)
    yield component[start:]


def _without_lone_reductions(members: list[Member]) -> list[Member]:
    """Where nothing else passes over their data, large reductions are quicker by themselves.

    Their own kernels follow the strides, and a cluster goes along its rows however those lie.
    """
    if not all(member.per_row for member in members):
        return members
    is_large = members and prod(map(hint, members[0].space)) > _FEW_ELEMENTS
    return [x for x in members if x.role is not Role.REDUCTION] if is_large else members


def _without_outer_views(members: list[Member]) -> list[Member]:
    """A view costs nothing as a node of its own, so only those between members stay."""
    fed: dict[Value | None, Member] = {}
    for member in members:
        if member.role is not Role.VIEW or member.data[0] in fed:
            fed[member.result] = member
    read: set[Value | None] = set()
    kept = []
    for member in reversed(fed.values()):
        if member.role is not Role.VIEW or member.result in read:
            kept.append(member)
            read.update(member.data)
    return kept[::-1]


def _subgraph(editor: Editor, members: list[Member]) -> Subgraph:
    if all(member.per_row and member.role is not Role.REDUCTION for member in members):
        members = [Member(x.node, x.role, _extent(x), False, x.axes, x.input_axes) for x in members]
    inside = {member.node for member in members}
    outputs = [
        member.result
        for member in members
        if editor.is_output(member.result) or not inside.issuperset(editor.consumers(member.result))
    ]
    return Subgraph(members, outputs)
