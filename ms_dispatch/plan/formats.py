"""What the storage formats say of a node's inputs, and which of them its kernel cannot read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ms_dispatch.dispatch import KernelEntry, Registry, matching
from ms_dispatch.dispatch.places import ANY, ARRAY_LAYOUTS
from ms_dispatch.graph import Node
from ms_dispatch.opdef.definition import DEFINED
from ms_dispatch.opdef.kernels import NativeKernel
from ms_dispatch.plan.placed import layout_for
from ms_dispatch.storage.configs import Format, choose_format


def formats_of(node: Node, registry: Registry) -> dict[int, Format]:
    """By position. A fused form's inputs are kept as those of the nodes that it stands for."""
    definition, formats = DEFINED.get(node.op), {}
    written = definition.as_written(node) if definition else None
    for position, value in enumerate(node.inputs):
        asked = (node, position) if written is None else written.get(position)
        if asked and value and value.spec and (kept := choose_format(registry, *asked, value.spec)):
            formats[position] = kept
    return formats


def layout_rank(kernel: KernelEntry, node: Node, formats: Mapping[int, Format]) -> tuple[int, int]:
    """Sorts kernels: those that need the fewest conversions, then those that read the most."""
    converted = read = 0
    for position, kept, layout in _taken(kernel.function, kernel, node, formats):
        wanted = matching.wanted_place(kernel, position).layout
        takes_any_strides = wanted in (ANY, "strided") and not kernel.level
        if layout is not None:
            read += 1
        elif kept.is_required and not (takes_any_strides and kept.among(ARRAY_LAYOUTS)):
            converted += 1
    return converted, -read


def missing_weights(kernel: KernelEntry, formats: Mapping[int, Format]) -> list[str]:
    """The objections to a kernel that runs only on weights in a form of its own."""
    function = kernel.function
    reads = function.reads if isinstance(function, NativeKernel) else None
    return [
        f"{kernel.op.spell_argument(position)} is not kept as {' or '.join(layouts)}"
        for position, layouts in (reads or {}).items()
        if position in kernel.declared.weights
        and not (position in formats and formats[position].among(layouts))
    ]


def unread_formats(node: Node, formats: Mapping[int, Format]) -> dict[int, Format]:
    """Those that are required of the node's inputs, and that its kernel does not read."""
    choice = node.choice
    taken = _taken(
        choice and choice.implementation, choice.kernel if choice else None, node, formats
    )
    return {position: kept for position, kept, layout in taken if kept.is_required and not layout}


def _taken(
    implementation: object, kernel: KernelEntry | None, node: Node, formats: Mapping[int, Format]
) -> Iterator[tuple[int, Format, str | None]]:
    """Each format, with the layout in it that the kernel reads, if there is one."""
    specs = node.input_specs
    for position, kept in formats.items():
        spec = specs[position]
        assert spec is not None
        if isinstance(implementation, NativeKernel) and implementation.reads is not None:
            readable = implementation.readable(position, spec.ndim)
        elif kernel is None or kernel.builtin:
            readable = ()
        else:
            readable = (layout_for(matching.wanted_place(kernel, position).layout, spec),)
        yield position, kept, kept.among(readable)
