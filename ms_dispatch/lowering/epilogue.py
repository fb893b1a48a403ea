"""What a matrix product or a convolution does to its sums. kernels/common/epilogue.h is its C."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array


class Activation(enum.IntEnum):
    """Numbered as in C, where `alpha` and `beta` are explained."""

    NONE = 0
    CLIP = 1
    LEAKY_RELU = 2
    SIGMOID = 3
    TANH = 4
    GELU = 5
    GELU_TANH = 6
    SILU = 7
    HARD_SIGMOID = 8
    HARD_SWISH = 9


class Epilogue(NamedTuple):
    """`activation(sums * scale + bias + residual) * gain + offset`, less its three tensors.

    A fused op takes those as its last inputs, and this as its attribute `epilogue`.
    """

    activation: Activation = Activation.NONE
    alpha: float = 0.0
    beta: float = 0.0
    gain: float = 1.0
    offset: float = 0.0

    @property
    def params(self) -> tuple[int | float, ...]:
        """As `read_epilogue` takes them."""
        return int(self.activation), *map(float, (self.alpha, self.beta, self.gain, self.offset))

    def apply(
        self,
        sums: Array,
        scale: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        axis: int = -1,
    ) -> Array:
        """The reference. `scale` and `bias` are vectors along `axis`."""
        along_axis = (-1,) + (1,) * (sums.ndim - 1 - axis % sums.ndim)
        y = sums
        with np.errstate(all="ignore"):
            if scale is not None:
                y = y * scale.reshape(along_axis)
            if bias is not None:
                y = y + bias.reshape(along_axis)
            if residual is not None:
                y = y + residual
            y = self._activate(y)
            if (self.gain, self.offset) != (1, 0):
                y = y * self.gain + self.offset
        return y.astype(sums.dtype, copy=False)

    def _activate(self, x: Array) -> Array:
        y = x
        match self.activation:
            case Activation.CLIP:
                y = np.minimum(np.maximum(x, self.alpha), self.beta)
            case Activation.LEAKY_RELU:
                y = np.where(x < 0, x * self.alpha, x)
            case Activation.SIGMOID:
                y = 1 / (1 + np.exp(-x))
            case Activation.TANH:
                y = np.tanh(x)
            case Activation.GELU:
                y = x / 2 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2)))
            case Activation.GELU_TANH:
                y = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
            case Activation.SILU:
                y = x / (1 + np.exp(-self.alpha * x))
            case Activation.HARD_SIGMOID:
                y = np.clip(self.alpha * x + self.beta, 0, 1)
            case Activation.HARD_SWISH:
                y = x * np.clip(self.alpha * x + self.beta, 0, 1)
        return y


#: The epilogue that leaves its sums as they are.
UNCHANGED = Epilogue()
RELU = Epilogue(Activation.CLIP, 0.0, math.inf)
