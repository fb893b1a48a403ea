"""Mixtures of experts. Each token goes through its `k` best experts, and no other is read."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import RELU, UNCHANGED, Activation, Epilogue
from ms_dispatch.lowering.packed_products import INT8_LEVEL, packed_weights
from ms_dispatch.opdef.definition import Operator, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import require_float
from ms_dispatch.operators.contrib._composite import refuse_any
from ms_dispatch.operators.contrib._routing import RoutedTokens
from ms_dispatch.operators.quantized.packed_matmul import register_products, suits_kernels
from ms_dispatch.program import Tensor
from ms_dispatch.storage.code_panels import Codes, Coding

#: GELU is with tanh, as onnxruntime has it for experts.
_ACTIVATIONS = {
    "identity": UNCHANGED,
    "relu": RELU,
    "gelu": Epilogue(Activation.GELU_TANH),
    "silu": Epilogue(Activation.SILU, 1.0),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class _Mixture:
    """The attributes that MoE and QMoE share."""

    k: int = 1
    normalize_routing_weights: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0

    def result_of(self, x: Shaped, router: Shaped, *weights: Shaped) -> Spec:
        require_float(x)
        refuse_any(
            use_sparse_mixer=self.use_sparse_mixer,
            swiglu_limit_after_activation=self.swiglu_limit_after_activation,
        )
        is_gated = self.activation_type == "swiglu" and self.swiglu_fusion in (1, 2)
        if not is_gated and self.activation_type not in _ACTIVATIONS:
            problem = f"{self.activation_type!r} with a swiglu_fusion of {self.swiglu_fusion}"
            raise UnsupportedError(f"the activation {problem} is not supported")
        if x.ndim < 2 or router.ndim != 2 or router.shape[0] != math.prod(x.shape[:-1]):
            raise ShapeError(f"tokens and scores of {describe(x.shape, router.shape)} do not fit")
        if any(each.ndim != 3 or each.shape[0] != router.shape[1] for each in weights):
            shapes = describe(router.shape, *(each.shape for each in weights))
            raise ShapeError(f"scores and weights of {shapes} differ in their experts")
        if not 1 <= self.k <= router.shape[1]:
            raise ShapeError(f"k is {self.k}, for scores of {describe(router.shape)}")
        return Spec(x.dtype, x.shape)

    def width_after(self, up: _Layer) -> int:
        """Of the activated results of the first layer."""
        width, rest = divmod(up.coding.columns, 2 if self.activation_type == "swiglu" else 1)
        if rest:
            raise ShapeError(f"swiglu cannot halve the {up.coding.columns} results of fc1")
        return width

    def routes(self, scores: Array) -> tuple[Array, Array]:
        """Each token's experts, of equals the last, and their shares of the softmax."""
        scores = scores.astype(np.float32)
        chosen = np.argsort(scores, axis=1, kind="stable")[:, -self.k :]
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return chosen, np.take_along_axis(powers, chosen, 1) / powers.sum(1, keepdims=True)

    def activated(self, x: Array) -> Array:
        if self.activation_type != "swiglu":
            return _ACTIVATIONS[self.activation_type].apply(x)
        gate, linear = (x[:, ::2], x[:, 1::2]) if self.swiglu_fusion == 1 else np.split(x, 2, 1)
        gate = np.minimum(gate, self.swiglu_limit)
        linear = linear.clip(-self.swiglu_limit, self.swiglu_limit) + self.activation_beta
        return np.asarray(Epilogue(Activation.SILU, self.activation_alpha).apply(gate) * linear)

    def mixed(self, x: Array, chosen: Array, shares: Array, up: _Layer, down: _Layer) -> Array:
        tokens = x.reshape(len(chosen), x.shape[-1]).astype(np.promote_types(x.dtype, np.float32))
        y = np.zeros_like(tokens)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            hidden = self.activated(up(expert, tokens[rows]))
            y[rows] += shares[rows, ranks, None] * down(expert, hidden)
        return y.reshape(x.shape).astype(x.dtype)


@dataclass(frozen=True, slots=True)
class _Layer:
    """One layer of all the experts. Its parts are arrays, Specs or Tensors."""

    coding: Coding
    weights: Any
    scales: Any
    zeros: Any
    biases: Any

    def __call__(self, expert: int, x: Array) -> Array:
        """Only this expert's weights are expanded."""
        parts = (self.weights, self.scales, self.zeros)
        own: Any = [None if x is None else x.reshape(len(self.weights), -1)[expert] for x in parts]
        one = self.coding._replace(matrices=1)
        weights = (one.by_column(own[0]) if self.scales is None else one.expanded(*own))[0]
        y: Array = x @ weights.astype(x.dtype, copy=False).T
        return y if self.biases is None else y + self.biases[expert].astype(x.dtype)


def _layer_of(
    bits: int,
    block: int,
    depth: int,
    weights: Any,
    scales: Any,
    zeros: Any,
    biases: Any,
) -> _Layer:
    """The weights' memory is [expert, column, depth], whatever older models say of their shape."""
    if weights.ndim != 3 or depth < 1:
        raise ShapeError(f"weights of {describe(weights.shape)} are no matrices of depth {depth}")
    experts, each = int(weights.shape[0]), int(math.prod(weights.shape[1:]))
    if scales is None:
        require_float(weights)
        coding = Coding(Codes.FLOATS, bits, depth, each // depth, depth, matrices=experts)
    else:
        require_float(scales)
        columns = each * 8 // bits // depth
        blocks = int(scales.size) // max(1, experts * columns)
        block = block if block > 0 and blocks > 1 else -(-depth // max(1, blocks))
        is_by_column = scales.ndim == 2 and blocks == 1
        coding = Coding(Codes.BYTES, bits, depth, columns, block, False, experts, is_by_column)
    coding.check(weights, scales, zeros)
    if biases is not None and tuple(biases.shape) != (experts, coding.columns):
        shapes = describe(biases.shape, weights.shape)
        raise ShapeError(f"biases and weights of {shapes} do not fit")
    return _Layer(coding, weights, scales, zeros, biases)


@dataclass(frozen=True, slots=True)
class _Experts:
    """A node of MoE or QMoE."""

    mixture: _Mixture
    x: Any
    scores: Any
    up: _Layer
    down: _Layer
    #: The shares of the experts, where they are not the softmax of the scores.
    shares: Any = None
    normalizes: bool = False

    def result(self) -> Spec:
        spec = self.mixture.result_of(self.x, self.scores, self.up.weights, self.down.weights)
        if self.down.coding.columns != self.x.shape[-1]:
            shapes = describe(self.x.shape, self.up.weights.shape, self.down.weights.shape)
            raise ShapeError(f"tokens and weights of {shapes} do not fit")
        if self.shares is not None and tuple(self.shares.shape) != tuple(self.scores.shape):
            raise ShapeError(f"router_weights must be of shape {describe(self.scores.shape)}")
        return spec

    def compute(self) -> Array:
        self.result()
        chosen, shares = self.mixture.routes(self.scores)
        if self.shares is not None:
            shares = np.take_along_axis(self.shares, chosen, 1).astype(np.float32)
        if self.normalizes:
            totals = shares.sum(1, keepdims=True)
            shares = shares / np.where(totals == 0, 1, totals)
        return self.mixture.mixed(self.x, chosen, shares, self.up, self.down)

    def suits_kernels(self) -> bool:
        return all(
            suits_kernels(layer.coding, layer.weights if layer.scales is None else layer.scales)
            for layer in (self.up, self.down)
        )

    def lower(self, ctx: LoweringContext, rounding: str | None) -> Tensor:
        mixture = self.mixture
        up, down = (
            (
                packed_weights(ctx, x.coding, x.weights, x.scales, x.zeros),
                x.coding.columns,
                x.biases,
            )
            for x in (self.up, self.down)
        )
        tokens = RoutedTokens(ctx, self.x, self.scores, self.shares, mixture.k, self.normalizes)
        tokens.multiply(*up, rounding, _ACTIVATIONS.get(mixture.activation_type, UNCHANGED))
        if mixture.activation_type == "swiglu":
            factors = mixture.activation_alpha, mixture.activation_beta, mixture.swiglu_limit
            tokens.swiglu(mixture.swiglu_fusion == 1, *factors)
        tokens.multiply(*down, rounding)
        return tokens.mixed()


def _register(
    op: Operator,
    experts_of: Callable[..., _Experts],
    packed: tuple[int, ...],
    weights: tuple[int, ...],
    may_round: Callable[..., bool] | None = None,
) -> None:
    def lower(rounding: str | None, ctx: LoweringContext, *inputs: Any, **options: Any) -> Tensor:
        return experts_of(*inputs, **options).lower(ctx, rounding)

    def suits(*inputs: Any, **attributes: Any) -> bool:
        return experts_of(*inputs, **attributes).suits_kernels()

    register_products(op, "experts", lower, packed, weights, suits, may_round)


def _float_experts(
    x: Any,
    router_probs: Any,
    fc1_weights: Any,
    fc1_bias: Any,
    fc2_weights: Any,
    fc2_bias: Any = None,
    fc3_weights: Any = None,
    fc3_bias: Any = None,
    **attributes: Any,
) -> _Experts:
    refuse_any(fc3_experts_weights=fc3_weights, fc3_experts_bias=fc3_bias)
    mixture, bits = _Mixture(**attributes), 8 * fc1_weights.dtype.itemsize
    mixture.result_of(x, router_probs, fc1_weights, fc2_weights)
    up = _layer_of(bits, 0, int(x.shape[-1]), fc1_weights, None, None, fc1_bias)
    down = _layer_of(bits, 0, mixture.width_after(up), fc2_weights, None, None, fc2_bias)
    normalizes = bool(mixture.normalize_routing_weights)
    return _Experts(mixture, x, router_probs, up, down, normalizes=normalizes)


def _moe_shape(*inputs: Any, **attributes: Any) -> Spec:
    return _float_experts(*inputs, **attributes).result()


@operator("com.microsoft::MoE", shape=_moe_shape, operands=(2, 4))
def mixture_of_experts(
    x: Array,
    router_probs: Array,
    fc1_weights: Array,
    fc1_bias: Array | None,
    fc2_weights: Array,
    fc2_bias: Array | None = None,
    *fc3: Array | None,
    **attributes: Any,
) -> Array:
    """Two layers for each of a token's experts, weighted by the softmax of `router_probs`."""
    layers = (fc1_weights, fc1_bias, fc2_weights, fc2_bias, *fc3)
    return _float_experts(x, router_probs, *layers, **attributes).compute()


_register(mixture_of_experts, _float_experts, (2, 4), (2, 4))

#: The inputs of QMoE, in order.
_QMOE_INPUTS = (
    *("input", "router_probs"),
    *(f"fc{n}_{part}" for n in (1, 2, 3) for part in ("experts_weights", "scales", "experts_bias")),
    *("fc1_zero_points", "fc2_zero_points", "fc3_zero_points", "router_weights"),
    *(f"fc{n}_{part}_scale" for part in ("global", "act", "act_block") for n in (1, 2)),
)
#: The weights, scales and zero points among them.
_QMOE_WEIGHTS = (2, 3, 5, 6, 11, 12)


@dataclass(frozen=True, kw_only=True, slots=True)
class _QuantizedMixture(_Mixture):
    """The attributes of QMoE."""

    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int = 0
    fc2_expert_weight_bits: int = 0
    fc3_expert_weight_bits: int = 0
    block_size: int = 0
    quant_type: str = "int"
    weights_prepacked: int = -1
    accuracy_level: int = 0

    def layer(self, name: str, depth: int, inputs: dict[str, Any]) -> _Layer:
        bits: int = getattr(self, f"{name}_expert_weight_bits") or self.expert_weight_bits
        if bits not in (2, 4, 8) or self.quant_type != "int":
            raise UnsupportedError(f"{self.quant_type!r} weights of {bits} bits are not supported")
        parts = ("experts_weights", "scales", "zero_points", "experts_bias")
        return _layer_of(bits, self.block_size, depth, *(inputs.get(f"{name}_{x}") for x in parts))


def _quantized_experts(*inputs: Any, **attributes: Any) -> _Experts:
    named = {name: x for name, x in zip(_QMOE_INPUTS, inputs, strict=False) if x is not None}
    mixture = _QuantizedMixture(**attributes)
    for layer in ("fc1", "fc2"):
        if not named.keys() >= {f"{layer}_experts_weights", f"{layer}_scales"}:
            raise ShapeError(f"{layer} needs weights and scales")
    refuse_any(**{n: x for n, x in named.items() if n.startswith("fc3") or n.endswith("_scale")})
    refuse_any(weights_prepacked=int(mixture.weights_prepacked == 1))
    x, scores, shares = named["input"], named["router_probs"], named.get("router_weights")
    mixture.result_of(x, scores, named["fc1_experts_weights"], named["fc2_experts_weights"])
    up = mixture.layer("fc1", int(x.shape[-1]), named)
    down = mixture.layer("fc2", mixture.width_after(up), named)
    # Unlike its MoE, onnxruntime's QMoE takes the softmax over the chosen experts alone.
    normalizes = bool(mixture.normalize_routing_weights) or shares is None
    return _Experts(mixture, x, scores, up, down, shares, normalizes)


def _qmoe_shape(*inputs: Any, **attributes: Any) -> Spec:
    return _quantized_experts(*inputs, **attributes).result()


@operator("com.microsoft::QMoE", shape=_qmoe_shape, operands=_QMOE_WEIGHTS)
def quantized_mixture_of_experts(*inputs: Array | None, **attributes: Any) -> Array:
    """As MoE, with integer weights that have a scale for each row, or for each of its blocks."""
    return _quantized_experts(*inputs, **attributes).compute()


def _may_round(*inputs: Any, accuracy_level: int = 0, **attributes: Any) -> bool:
    return accuracy_level == INT8_LEVEL


_register(quantized_mixture_of_experts, _quantized_experts, (2, 5), _QMOE_WEIGHTS, _may_round)
