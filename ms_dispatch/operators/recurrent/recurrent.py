"""RNN, GRU and LSTM."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.graph import Array, Dim, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import RELU, UNCHANGED, Activation, Epilogue
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.lowering.weights import packed
from ms_dispatch.opdef.definition import Builder, Operator, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import (
    at_least_float32,
    cast,
    is_half,
    require_float,
    widened,
)
from ms_dispatch.operators.linalg.gemm import multiply, swap_last_axes, with_dense_rows
from ms_dispatch.program import Tensor

Function = Callable[[Array], Array]
#: A direction's hidden state, and LSTM's cell.
State = tuple[Array, Array]


class _Cell(enum.IntEnum):
    """Numbered as in csrc/kernels/recurrent/recurrent.c."""

    RNN = 0
    GRU = 1
    GRU_LINEAR_BEFORE_RESET = 2
    LSTM = 3
    LSTM_COUPLED = 4


#: Each op's number of gates, and its default activations.
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

#: Each activation's default alpha and beta, as far as it takes them. What they give is an
#: Epilogue where the kernel has the activation, and else a NumPy function.
_ACTIVATIONS: dict[str, tuple[tuple[float, ...], Callable[..., Epilogue | Function]]] = {
    "relu": ((), lambda: RELU),
    "tanh": ((), lambda: Epilogue(Activation.TANH)),
    "sigmoid": ((), lambda: Epilogue(Activation.SIGMOID)),
    "affine": ((1.0, 0.0), lambda a, b: Epilogue(gain=a, offset=b)),
    "leakyrelu": ((0.01,), lambda a: Epilogue(Activation.LEAKY_RELU, a)),
    "hardsigmoid": ((0.2, 0.5), lambda a, b: Epilogue(Activation.HARD_SIGMOID, a, b)),
    "thresholdedrelu": ((1.0,), lambda a: lambda x: np.where(x > a, x, 0)),
    "scaledtanh": ((1.0, 1.0), lambda a, b: lambda x: a * np.tanh(b * x)),
    "elu": ((1.0,), lambda a: lambda x: np.where(x < 0, a * np.expm1(x), x)),
    "softsign": ((), lambda: lambda x: x / (1 + np.abs(x))),
    "softplus": ((), lambda: lambda x: np.logaddexp(0, x)),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """The attributes of a node of one of the three ops."""

    op: str
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] | None = None
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    linear_before_reset: int = 0
    input_forget: int = 0
    #: Whether each step rounds the batch's state to 256 levels before it multiplies it.
    quantizes_state: bool = False

    @property
    def cell(self) -> _Cell:
        if self.op == "GRU" and self.linear_before_reset:
            return _Cell.GRU_LINEAR_BEFORE_RESET
        return _Cell.LSTM_COUPLED if self.op == "LSTM" and self.input_forget else _Cell[self.op]

    @property
    def reversals(self) -> tuple[bool, ...]:
        """Whether each direction runs backwards."""
        if self.direction not in _DIRECTIONS:
            raise ShapeError(f"the direction {self.direction!r} is none of {list(_DIRECTIONS)}")
        return _DIRECTIONS[self.direction]

    @property
    def bound(self) -> float:
        if self.clip is not None and not self.clip > 0:
            raise ShapeError(f"clip must be positive, not {self.clip}")
        return math.inf if self.clip is None else float(self.clip)

    def activation_names(self) -> list[Sequence[str]]:
        """Those of each direction."""
        count, directions = len(_DEFAULTS[self.op]), len(self.reversals)
        names = self.activations or _DEFAULTS[self.op] * directions
        if len(names) < count * directions:
            raise ShapeError(f"{count * directions} activations are needed, not {len(names)}")
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise UnsupportedError(f"the activation {name!r} is unknown")
        return [names[count * at : count * (at + 1)] for at in range(directions)]

    def functions(self) -> list[list[Epilogue | Function]]:
        """The activations of each direction. They use up the alphas and betas in order."""
        given = iter(self.activation_alpha), iter(self.activation_beta)

        def function(name: str) -> Epilogue | Function:
            defaults, make = _ACTIVATIONS[name.lower()]
            return make(*map(next, given, defaults))

        return [[*map(function, names)] for names in self.activation_names()]

    def shapes(self, x: Shaped, w: Any, r: Shaped, *optional: Any) -> tuple[Spec, ...]:
        """The outputs for these Specs or arrays, which are checked."""
        require_float(x)
        if x.ndim != 3 or r.ndim != 3:
            raise ShapeError(f"X and R must be of rank 3, not of {describe(x.shape, r.shape)}")
        steps, batch = self.swapped(x.shape[:2])
        directions, hidden = len(self.functions()), self.hidden_size or r.shape[2]
        width, state = _GATES[self.op] * hidden, (*self.swapped((directions, batch)), hidden)
        wanted = {
            "W": (directions, width, x.shape[2]),
            "R": (directions, width, hidden),
            "B": (directions, 2 * width),
            "sequence_lens": (batch,),
            "initial_h": state,
            "initial_c": state,
            "P": (directions, 3 * hidden),
        }
        for (name, shape), given in zip(wanted.items(), (w, r, *optional), strict=False):
            dtype = np.dtype(np.int32) if name == "sequence_lens" else x.dtype
            if given is not None and tuple(given.shape) != shape:
                raise ShapeError(f"{name} must be {describe(shape)}, not {describe(given.shape)}")
            if given is not None and given.dtype != dtype:
                raise InputError(f"{name} must be {dtype}, not {given.dtype}")
        return self.outputs(x.dtype, steps, batch, hidden)

    def outputs(
        self, dtype: np.dtype[Any], steps: Dim, batch: Dim, hidden: Dim
    ) -> tuple[Spec, ...]:
        directions = len(self.reversals)
        sequence = (batch, steps, directions) if self.layout else (steps, directions, batch)
        state = Spec(dtype, (*self.swapped((directions, batch)), hidden))
        return Spec(dtype, (*sequence, hidden)), *[state] * (2 if self.op == "LSTM" else 1)

    @property
    def batch_second(self) -> tuple[int, int, int]:
        """The transposition of X or of a state that makes it so."""
        return (1, 0, 2) if self.layout else (0, 1, 2)

    def swapped(self, pair: Sequence[Dim]) -> tuple[Dim, ...]:
        """The first two dims of X or of a state, from one layout to the other."""
        return tuple(pair[::-1] if self.layout else pair)


def _rounded_to_bytes(h: Array) -> Array:
    """As DynamicQuantizeLinear and then DequantizeLinear."""
    least, most = np.fmin.reduce(h, None, initial=0), np.fmax.reduce(h, None, initial=0)
    scale = (most - least) / 255 or 1
    zero = np.rint(-least / scale)
    return np.asarray(np.rint(h / scale).clip(-zero, 255 - zero) * scale)


@dataclass(frozen=True, slots=True)
class _Direction:
    """The reference of a step, with one direction's weights."""

    layer: Layer
    weights: Array
    bias: Array
    peepholes: Array | None
    functions: list[Function]

    def step(self, projected: Array, h: Array, c: Array) -> State:
        remembered = _rounded_to_bytes(h) if self.layer.quantizes_state else h
        recurrent = remembered @ self.weights.T + self.bias
        if self.layer.op == "RNN":
            return self._gate(0, projected + recurrent), c
        if self.layer.op == "GRU":
            return self._gru(projected, recurrent, h), c
        return self._lstm(projected + recurrent, c)

    def _gate(self, which: int, x: Array) -> Array:
        return self.functions[which](np.clip(x, -self.layer.bound, self.layer.bound))

    def _gru(self, projected: Array, recurrent: Array, h: Array) -> Array:
        last = 2 * h.shape[1]
        update, reset = np.split(self._gate(0, (projected + recurrent)[:, :last]), 2, axis=1)
        if self.layer.linear_before_reset:
            remembered = reset * recurrent[:, last:]
        else:
            remembered = (reset * h) @ self.weights[last:].T + self.bias[last:]
        candidate = self._gate(1, projected[:, last:] + remembered)
        return np.asarray((1 - update) * candidate + update * h)

    def _lstm(self, sums: Array, c: Array) -> State:
        entry, exit_, forget, candidate = np.split(sums, 4, axis=1)
        if self.peepholes is not None:
            to_entry, to_exit, to_forget = np.split(self.peepholes, 3)
            entry, forget = entry + to_entry * c, forget + to_forget * c
        entry = self._gate(0, entry)
        forget = 1 - entry if self.layer.input_forget else self._gate(0, forget)
        c = forget * c + entry * self._gate(1, candidate)
        if self.peepholes is not None:
            exit_ = exit_ + to_exit * c
        return self._gate(0, exit_) * self.functions[2](c), c


def run_layer(layer: Layer, *inputs: Any) -> tuple[Array, ...]:
    """The reference of all three ops. Without W, X holds the products of all directions."""
    specs = layer.shapes(*inputs)
    wide = [None if each is None else widened(each) for each in inputs]
    x, w, r, b, lengths, initial_h, initial_c, p = (*wide, *[None] * 5)[:8]
    assert x is not None and r is not None
    x = x.swapaxes(0, layer.layout)
    (steps, batch, _), (directions, width, hidden) = x.shape, r.shape
    lengths = np.full((batch, 1), steps) if lengths is None else lengths[:, None]
    if ((lengths < 0) | (lengths > steps)).any():
        raise InputError("sequence_lens must lie between 0 and the number of steps")
    b = np.zeros((directions, 2 * width)) if b is None else b
    y = np.zeros((steps, directions, batch, hidden))
    states = np.zeros((2, directions, batch, hidden))
    for state, initial in zip(states, (initial_h, initial_c), strict=True):
        state[...] = 0 if initial is None else initial.swapaxes(0, layer.layout)
    with np.errstate(all="ignore"):
        for at, activations in enumerate(layer.functions()):
            functions = [f.apply if isinstance(f, Epilogue) else f for f in activations]
            cell = _Direction(layer, r[at], b[at, width:], None if p is None else p[at], functions)
            product = x[..., at * width : (at + 1) * width] if w is None else x @ w[at].T
            projected = product + b[at, :width]
            for step in range(steps)[:: -1 if layer.reversals[at] else 1]:
                stepped = cell.step(projected[step], *states[:, at])
                states[:, at] = np.where(step < lengths, stepped, states[:, at])
                y[step, at] = np.where(step < lengths, stepped[0], 0)
        # As in onnxruntime, an empty sequence ends in zeros, whatever its initial state.
        states = np.where(lengths > 0, states, 0).swapaxes(1, 1 + layer.layout)
        results = (y.transpose(2, 0, 1, 3) if layer.layout else y, *states)
        return tuple(
            each.astype(spec.dtype, "C") for each, spec in zip(results, specs, strict=False)
        )


def _rule(op: str) -> Callable[..., tuple[Spec, ...]]:
    return lambda *inputs, **attributes: Layer(op=op, **attributes).shapes(*inputs)


@operator("RNN", shape=_rule("RNN"), operands=(4,))
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """A plain recurrent layer: every step's state, and the last."""
    return run_layer(Layer(op="RNN", **attributes), x, w, r, b, sequence_lens, initial_h)


@operator("GRU", shape=_rule("GRU"), operands=(4,))
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """A layer of gated recurrent units: every step's state, and the last."""
    return run_layer(Layer(op="GRU", **attributes), x, w, r, b, sequence_lens, initial_h)


@operator("LSTM", shape=_rule("LSTM"), operands=(4,))
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """A long short-term memory: every step's state, the last, and the last cell."""
    layer = Layer(op="LSTM", **attributes)
    return run_layer(layer, x, w, r, b, sequence_lens, initial_h, initial_c, p)


def has_native_activations(op: str, *inputs: Any, **attributes: Any) -> bool:
    functions = Layer(op=op, **attributes).functions()
    return all(isinstance(f, Epilogue) for direction in functions for f in direction)


def _project(ctx: LoweringContext, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    """`x @ w.T + b` for all steps and directions, as [steps, batch, directions, gates]."""
    directions, width, depth = w.shape
    # Rows are taken in the order in which they lie, which spares batch-first data a copy.
    outer = tuple(axis for axis in x.order if axis < 2)
    x = x.transposed((*outer, 2))
    projected = ctx.allocate(x.dtype, (*x.shape[:2], directions, width))
    multiply(
        ctx,
        x,
        swap_last_axes(ctx.reshape(w, (directions * width, depth))),
        ctx.reshape(projected, (*x.shape[:2], directions * width)),
        bias=b and ctx.reshape(b, (directions * width,)),
    )
    return projected.transposed((*outer, 2, 3))


def lower_recurrent(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> tuple[Tensor, ...]:
    layer = Layer(op=ctx.node.op, **attributes)
    x, w, r, *optional = inputs
    b, *others = (*optional, *[None] * 5)[:5]
    _, width, hidden = r.shape
    projected = _project(ctx, x.transposed(layer.batch_second), w, b and b.sliced(1, 0, width))
    # GRU's candidate is a product of its own, as it waits for the reset gate.
    parts = [(0, 2 * hidden), (2 * hidden, hidden)] if layer.op == "GRU" else [(0, width)]
    weights = [packed(ctx, swap_last_axes(r.sliced(1, *part)), "panels") for part in parts]
    return emit_steps(ctx, layer, projected, weights, b and b.sliced(1, width, width), others)


def emit_steps(
    ctx: LoweringContext,
    layer: Layer,
    projected: Tensor,
    weights: Sequence[Tensor | None],
    bias: Tensor | None,
    others: Sequence[Tensor | None],
    extension: str = "",
) -> tuple[Tensor, ...]:
    """The loop, and the layer's outputs. `others` are its inputs from sequence_lens on.

    The first of `weights` is the kernel's second input, and the rest are its last.
    """
    lengths, initial_h, initial_c, p = others
    steps, batch, _, width = projected.shape
    hidden, batch_second = width // _GATES[layer.op], layer.batch_second
    initial = [state and state.transposed(batch_second) for state in (initial_h, initial_c)]
    rows = [x and with_dense_rows(ctx, x) for x in (bias, *initial, p)]

    sequence, *last = layer.outputs(projected.dtype, steps, batch, hidden)
    # With the directions side by side in memory, the usual Transpose and Reshape cost nothing.
    y = ctx.allocate(sequence.dtype, sequence.shape, None if layer.layout else (0, 2, 1, 3))
    states = [ctx.allocate(spec.dtype, spec.shape) for spec in last]
    params = [int(layer.cell), layer.reversals.count(False), layer.bound]
    for functions in layer.functions():
        for function in [*functions, UNCHANGED, UNCHANGED][:3]:
            assert isinstance(function, Epilogue)
            params += function.params
    ctx.call(
        "recurrent_f32",
        [projected, weights[0], lengths, *rows, *weights[1:]],
        [
            y.transposed((1, 2, 0, 3)) if layer.layout else y,
            *(state.transposed(batch_second) for state in states),
        ],
        params,
        macs=projected.size * hidden,
        extension=extension,
    )
    return y, *states


def _register(op: Operator) -> None:
    when = functools.partial(has_native_activations, op.key)
    reads = {1: ("panels", "contiguous"), 2: ("panels",)}
    op.native("float32", layouts=ANY_LAYOUT, when=when, reads=reads)(lower_recurrent)

    @op.expansion
    def through_float32(g: Builder, *inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].spec.dtype
        if not is_half(dtype):
            return None
        results = g.add(op.key, *(x and at_least_float32(g, x) for x in inputs), **attributes)
        return tuple(cast(g, result, dtype) for result in results)

    @op.upgrade(before=7)
    def always_with_sequence(
        g: Builder, *inputs: Any, output_sequence: int = 0, **attributes: Any
    ) -> Any:
        return g.add(op.key, *inputs, **attributes)


_register(rnn)
_register(gru)
_register(lstm)
