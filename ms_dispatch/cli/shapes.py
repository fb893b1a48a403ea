"""What `--shape` makes of a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Declaration, Value
from ms_dispatch.ort.feeds import unknown_name

Shapes = dict[str, tuple[int, ...]]


def shapes_for(
    inputs: Sequence[Value], asked: Sequence[tuple[str, tuple[int, ...]]], known: Shapes
) -> Shapes:
    """The shape of each input of known rank. Dims of one name share a size, 1 unless given.

    `known` has the shapes of the inputs that were given. Whatever is asked takes effect, or raises.
    """
    declared = {value.name: (value.declared or Declaration()).shape for value in inputs}
    dim_names = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)}
    shapes, sizes = dict(known), dict[str | None, int]()
    for name, shape in asked:
        if name in declared or (not name and len(declared) == 1):
            name = name or inputs[0].name
            if shapes.setdefault(name, shape) != shape:
                raise _conflict(f"input {name!r}", list(shape), list(shapes[name]))
        elif name in dim_names and len(shape) == 1:
            if sizes.setdefault(name, shape[0]) != shape[0]:
                raise _conflict(f"dim {name!r}", shape[0], sizes[name])
        else:
            known_names = [*declared, *sorted(dim_names)]
            raise InputError(f"--shape: {unknown_name('input or dim', name, known_names)}")

    unshaped = {name: dims for name, dims in declared.items() if name not in shapes}
    # Models reuse a name for dims that differ, so a size that some input still takes is no error.
    spent = sizes.keys() - {dim for dims in unshaped.values() for dim in dims or ()}
    for name, shape in shapes.items():
        for dim, size in zip(declared.get(name) or (), shape, strict=False):
            if isinstance(dim, str) and dim in spent and sizes[dim] != size:
                raise _conflict(f"dim {dim!r} of input {name!r}", sizes[dim], size)
            if isinstance(dim, str) and dim != "?":
                sizes.setdefault(dim, size)
    for name, dims in unshaped.items():
        if dims is not None:
            shapes[name] = tuple(dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in dims)
    return shapes


def _conflict(subject: str, asked: object, given: object) -> InputError:
    return InputError(f"--shape: {subject} cannot be {asked}, as it is given as {given}")
