"""Registers each convolution algorithm as a kernel of an op."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf
from typing import Any

from ms_dispatch.errors import Error
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.lowering.window import has_up_to_three_axes
from ms_dispatch.opdef.definition import Operator, weights_of
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.conv._algorithms import ALGORITHMS, Algorithm, direct
from ms_dispatch.operators.conv._layer import Layer
from ms_dispatch.program import Tensor

_MAX_REMEMBERED = 128


class _Call:
    """The layers of one call, and what is known of each algorithm on them."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self.fitting = {each for each in ALGORITHMS if layers and all(map(each.when, layers))}
        self._costs: dict[tuple[Algorithm, str], float] = {}

    def cost(self, algorithm: Algorithm, level: str) -> float:
        if algorithm not in self.fitting:
            return inf
        if (algorithm, level) not in self._costs:
            costs = [algorithm.cost(layer, level) for layer in self._layers]
            self._costs[algorithm, level] = sum(costs) / len(costs)
        return self._costs[algorithm, level]


class ConvKernels:
    """The kernels of an op and of its fused form. A kernel runs all the layers of a call.

    `layers_of(x, w, **attributes)` gives the convolutions that a call is made of.
    """

    def __init__(
        self, stem: str, layers_of: Callable[..., Sequence[Layer]], is_transposed: bool = False
    ) -> None:
        self._stem, self._layers_of, self._is_transposed = stem, layers_of, is_transposed
        #: Each kernel asks about the same call, and again for each node that joins its epilogue.
        self._remembered: dict[Hashable, _Call] = {}

    def register(self, op: Operator, lower: Callable[..., Tensor]) -> None:
        """`lower` is a lowering that takes an algorithm's `emit` first."""
        for each in ALGORITHMS:
            if self._is_transposed and not each.transposes:
                continue
            op.native(
                "float32",
                name=f"{self._stem}_{each.name}",
                layouts=ANY_LAYOUT,
                reads={1: (each.reads,)},
                weights=(1,) if each.when_filters else (),
                when=has_up_to_three_axes if each.emit is direct else partial(self._can_run, each),
                cost=partial(self._cost, each),
                split=each.split,
            )(partial(lower, each.emit_phase if self._is_transposed else each.emit))

    def _can_run(self, algorithm: Algorithm, x: Any, w: Any, *_: object, **attributes: Any) -> bool:
        if algorithm not in self._call(x, w, attributes).fitting:
            return False
        if algorithm.when_filters is None:
            return True
        filters = weights_of(w)
        return filters is not None and algorithm.when_filters(filters, self._is_transposed)

    def _cost(
        self, algorithm: Algorithm, level: str, x: Shaped, w: Shaped, *_: object, **attributes: Any
    ) -> float:
        return self._call(x, w, attributes).cost(algorithm, level)

    def _call(self, x: Shaped, w: Shaped, window: dict[str, Any]) -> _Call:
        window.pop("epilogue", None)
        key: Hashable = x.shape, w.shape, *window.items()
        try:
            call = self._remembered.get(key)
        except TypeError:  # An eager call may have lists.
            call = self._remembered.get(key := (x.shape, w.shape, repr(window)))
        if call is None:
            try:
                layers = self._layers_of(x, w, **window) if has_up_to_three_axes(x) else ()
            except (Error, TypeError, ValueError):
                layers = ()  # An ill-formed call is left for the direct kernel to refuse.
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered.clear()
            call = self._remembered[key] = _Call(layers)
        return call
