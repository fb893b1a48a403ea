"""The last resort for an input that is kept in a layout which its kernel does not read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from ms_dispatch.dispatch import Place, Registry
from ms_dispatch.errors import InputError
from ms_dispatch.graph import Choice, Constant, Node, NodeOrigin, Value
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import in_strides, is_strides, matching_views, packed_as
from ms_dispatch.plan import conversions
from ms_dispatch.program import Tensor, dense_strides
from ms_dispatch.storage.blocked import BlockedLayout
from ms_dispatch.storage.configs import Format
from ms_dispatch.storage.layout import DEFAULT_BLOCK, Array, expanded_shape, find_layout


class Repacking:
    """Gives a node's input as it comes back from the layout that it is kept in."""

    def __init__(self, reader: Node, position: int, kept: Format, layouts: Registry) -> None:
        self._kept, (self._name,) = kept, kept.layouts
        self._names, self._subject = reader.names, f"input {position} of {reader.op}"
        with self._naming_errors():
            self._layout = find_layout(self._name, layouts)

    @property
    def is_lossless(self) -> bool:
        return isinstance(self._layout, BlockedLayout)

    def node(self, value: Value) -> Node:
        """The node that does it on each run. No rewrite knows it, so none loses the format."""
        reason = f"converts {self._subject}, which is kept as {self._name}, on each run"
        choice = Choice(self, "layout", Place("cpu"), reason, fusable=True)
        op = str(conversions.layout)
        return Node(op, [value], [], names=self._names, choice=choice, origin=NodeOrigin.SYNTHETIC)

    def once(self, constant: Constant) -> Constant:
        """The same for a constant, done now."""

        def there_and_back() -> Constant:
            data = self._layout.pack(constant.array.reshape(shape), DEFAULT_BLOCK)
            return Constant(self._unpack(shape, constant.dtype, data).reshape(constant.shape))

        with self._naming_errors():
            shape = expanded_shape(constant.shape, self._kept.expand_dims)
            return constant.derive((Repacking, self._layout, shape), there_and_back)

    def lower(self, ctx: LoweringContext, tensor: Tensor) -> Tensor:
        with self._naming_errors(), ctx.converting(ctx.provenance.reason):
            if is_strides(self._name, tensor.ndim) and not self._kept.expand_dims:
                return in_strides(ctx, tensor, self._name)
            shape = expanded_shape(tuple(map(int, tensor.shape)), self._kept.expand_dims)
            data = packed_as(ctx, ctx.reshape(tensor, shape), self._name, self._layout)
            result = ctx.allocate(tensor.dtype, shape)
            if isinstance(self._layout, BlockedLayout):
                tiling = self._layout.tiling(shape, DEFAULT_BLOCK)
                for plain, blocked in matching_views(tiling, result, data):
                    ctx.copy(blocked, plain)
            else:
                ctx.python(partial(self._unpack, shape, tensor.dtype), [data], [result])
        return result.view(tensor.shape, dense_strides(tensor.shape))

    def _unpack(self, shape: tuple[int, ...], dtype: np.dtype[np.generic], data: Array) -> Array:
        return self._layout.unpack(data, shape, DEFAULT_BLOCK).astype(dtype, copy=False)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._subject} cannot be kept as {self._name!r}: {error}") from None
