"""Mixtures of experts. Each token goes through its `k` best experts, and no other is read."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import Spec, describe
from ms_dispatch.opdef.definition import Array, operator
from ms_dispatch.opdef.widening import require_float
from ms_dispatch.operators.contrib._composite import refuse_any
from ms_dispatch.records import record

#: One layer of the experts: from an expert's number and its tokens to their results.
Layer = Callable[[int, Array], Array]


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array) -> Array:
    """With tanh, as onnxruntime has it for experts."""
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "silu": lambda x: x * _sigmoid(x),
}


@record(kw_only=True)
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

    def result_of(self, x: Spec | Array, router: Spec | Array, *weights: Spec | Array) -> Spec:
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

    def routes(self, scores: Array) -> tuple[Array, Array]:
        """Each token's experts, of equals the last, and their shares of the softmax."""
        scores = scores.astype(np.float32)
        chosen = np.argsort(scores, axis=1, kind="stable")[:, -self.k :]
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return chosen, np.take_along_axis(powers, chosen, 1) / powers.sum(1, keepdims=True)

    def activated(self, x: Array) -> Array:
        if self.activation_type != "swiglu":
            return _ACTIVATIONS[self.activation_type](x)
        gate, linear = (x[:, ::2], x[:, 1::2]) if self.swiglu_fusion == 1 else np.split(x, 2, 1)
        gate = np.minimum(gate, self.swiglu_limit)
        linear = linear.clip(-self.swiglu_limit, self.swiglu_limit) + self.activation_beta
        return np.asarray(gate * _sigmoid(self.activation_alpha * gate) * linear)

    def mixed(self, x: Array, chosen: Array, shares: Array, up: Layer, down: Layer) -> Array:
        if self.normalize_routing_weights:
            totals = shares.sum(1, keepdims=True)
            shares = shares / np.where(totals == 0, 1, totals)
        tokens = x.reshape(len(chosen), x.shape[-1]).astype(np.promote_types(x.dtype, np.float32))
        y = np.zeros_like(tokens)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            hidden = self.activated(up(expert, tokens[rows]))
            y[rows] += shares[rows, ranks, None] * down(expert, hidden)
        return y.reshape(x.shape).astype(x.dtype)


def _layer(matrix_of: Callable[[int], Array], biases: Array | None) -> Layer:
    def apply(expert: int, x: Array) -> Array:
        y: Array = x @ matrix_of(expert).reshape(-1, x.shape[1]).astype(x.dtype, copy=False).T
        return y if biases is None else y + biases[expert].astype(x.dtype)

    return apply


def _moe_shape(
    x: Any,
    router_probs: Any,
    fc1_weights: Any,
    fc1_bias: Any,
    fc2_weights: Any,
    fc2_bias: Any = None,
    fc3_weights: Any = None,
    fc3_bias: Any = None,
    **attributes: Any,
) -> Spec:
    refuse_any(fc3_experts_weights=fc3_weights, fc3_experts_bias=fc3_bias)
    return _Mixture(**attributes).result_of(x, router_probs, fc1_weights, fc2_weights)


@operator("com.microsoft::MoE", shape=_moe_shape)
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
    _moe_shape(x, router_probs, fc1_weights, fc1_bias, fc2_weights, fc2_bias, *fc3, **attributes)
    mixture = _Mixture(**attributes)
    up, down = _layer(fc1_weights.__getitem__, fc1_bias), _layer(fc2_weights.__getitem__, fc2_bias)
    return mixture.mixed(x, *mixture.routes(router_probs), up, down)


#: The inputs of QMoE, in order.
_QMOE_INPUTS = (
    *("input", "router_probs"),
    *(f"fc{n}_{part}" for n in (1, 2, 3) for part in ("experts_weights", "scales", "experts_bias")),
    *("fc1_zero_points", "fc2_zero_points", "fc3_zero_points", "router_weights"),
    *(f"fc{n}_{part}_scale" for part in ("global", "act", "act_block") for n in (1, 2)),
)


@record(kw_only=True)
class _QuantizedMixture(_Mixture):
    """The attributes of QMoE. Activations stay in floats, whatever `accuracy_level` allows."""

    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int = 0
    fc2_expert_weight_bits: int = 0
    fc3_expert_weight_bits: int = 0
    block_size: int = 0
    quant_type: str = "int"
    weights_prepacked: int = -1
    accuracy_level: int = 0

    def bits_of(self, layer: str) -> int:
        bits: int = getattr(self, f"{layer}_expert_weight_bits") or self.expert_weight_bits
        if bits not in (2, 4, 8) or self.quant_type != "int":
            raise UnsupportedError(f"{self.quant_type!r} weights of {bits} bits are not supported")
        return bits

    def layer(self, name: str, inputs: dict[str, Any]) -> Layer:
        """A layer that dequantises an expert's weights each time it is used."""
        bits, zero_points = self.bits_of(name), inputs.get(f"{name}_zero_points")

        def matrix_of(expert: int) -> Array:
            scales = inputs[f"{name}_scales"][expert].astype(np.float32)
            levels = _unpacked(inputs[f"{name}_experts_weights"][expert], bits)
            zeros: Array | int = 2 ** (bits - 1)
            if zero_points is not None:
                zeros = _unpacked(zero_points[expert], bits)[..., : scales.shape[-1], None]
            return np.asarray((levels.reshape(*scales.shape, -1) - zeros) * scales[..., None])

        return _layer(matrix_of, inputs.get(f"{name}_experts_bias"))


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers along the last axis as floats. A byte has the first in its lowest bits."""
    numbers = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(numbers.reshape(*packed.shape[:-1], -1), np.float32)


def _qmoe_shape(*inputs: Any, **attributes: Any) -> Spec:
    named = {name: x for name, x in zip(_QMOE_INPUTS, inputs, strict=False) if x is not None}
    mixture, weights = _QuantizedMixture(**attributes), []
    for layer in ("fc1", "fc2"):
        mixture.bits_of(layer)
        if not named.keys() >= {f"{layer}_experts_weights", f"{layer}_scales"}:
            raise ShapeError(f"{layer} needs weights and scales")
        weights.append(named[f"{layer}_experts_weights"])
    refuse_any(**{n: x for n, x in named.items() if n.startswith("fc3") or n.endswith("_scale")})
    refuse_any(weights_prepacked=int(mixture.weights_prepacked == 1))
    return mixture.result_of(named["input"], named["router_probs"], *weights)


@operator("com.microsoft::QMoE", shape=_qmoe_shape)
def quantized_mixture_of_experts(*inputs: Array | None, **attributes: Any) -> Array:
    """As MoE, with integer weights that have a scale for each row, or for each of its blocks."""
    _qmoe_shape(*inputs, **attributes)
    named: dict[str, Any] = dict(zip(_QMOE_INPUTS, inputs, strict=False))
    mixture = _QuantizedMixture(**attributes)
    chosen, shares = mixture.routes(named["router_probs"])
    if named.get("router_weights") is None:
        # Unlike its MoE, onnxruntime's QMoE takes the softmax over the chosen experts alone.
        shares /= shares.sum(1, keepdims=True)
    else:
        shares = np.take_along_axis(named["router_weights"], chosen, 1).astype(np.float32)
    up, down = mixture.layer("fc1", named), mixture.layer("fc2", named)
    return mixture.mixed(named["input"], chosen, shares, up, down)
