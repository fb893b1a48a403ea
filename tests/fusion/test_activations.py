"""Activations that were written out become one op, and their look-alikes do not."""

import math

import numpy as np
import pytest

from tests.support.fusing import kernels_of


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("x * (Erf(x / 1.4142135) + 1) * 0.5", "gelu"),
        ("x * 0.5 * (1 + Erf(x * 0.70710678))", "gelu"),
        ("x * (0.5 + 0.5 * Erf(x / 1.4142135))", "gelu"),
        ("x * (0.5 * (1 + Tanh(0.7978846 * (x + x * (x * (0.044715 * x))))))", "gelu"),
        ("0.5 * x * (1 + Tanh(0.7978845608 * (x + 0.044715 * x ** 3)))", "gelu"),
        ("0.5 * x * (1 + Tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))", "gelu"),
        ("x * Sigmoid(x)", "swish"),
        ("Sigmoid(x * 1.702) * x", "swish"),
        ("x / (1 + Exp(-x))", "swish"),
        ("x * (1 / (1 + Exp(-x)))", "swish"),
        ("Reciprocal(Exp(x * -1) + 1)", "sigmoid"),
        ("x * Clip(x + 3, 0, 6) / 6", "hard_swish"),
        ("x * (Min(Relu(x + 3), 6) * 0.16666667)", "hard_swish"),
        ("x * HardSigmoid(x, alpha=0.16666667, beta=0.5)", "hard_swish"),
        ("Clip(x + 3, 0, 6) / 6", "hard_sigmoid"),
        ("Max(Min(0.2 * x + 0.5, 1), 0)", "hard_sigmoid"),
        ("Min(6, Max(x, 0))", "clip"),
    ],
)
def test_written_out_activations_are_named(text, kernel):
    assert kernels_of(text) == [kernel]


@pytest.mark.parametrize(
    "text",
    [
        "x * (Erf(x / 1.414) + 1) * 0.5",
        "x * (Erf(Abs(z) / 1.4142135) + 1) * 0.5",
        "x * (Erf(x / 1.4142135) + 2) * 0.5",
        "x * (Erf(x / 1.4142135) + 1) * -0.5",
        "0.5 * x * (1 + Tanh(0.7978845608 * (x + 0.04 * x * x * x)))",
        "z * Sigmoid(x)",
        "x * Sigmoid(x + 1)",
        "x * Sigmoid(x + -x + x)",
        "x / (2 + Exp(-x))",
        "2 / (1 + Exp(-x))",
        "x * Clip(x + 3, 0, 5) / 6",
        "x * HardSigmoid(x)",
        "6 / Clip(x + 3, 0, 6)",
        "Max(Min(x, 1), 2)",
    ],
)
def test_look_alikes_are_left_to_clustering(text):
    assert kernels_of(text) == ["fused"]


def test_double_precision_needs_constants_of_double_precision():
    gelu = "0.5 * x * (1 + Erf(x / {}))"
    assert kernels_of(gelu.format(math.sqrt(2)), np.float64) == ["gelu"]
    assert kernels_of(gelu.format(1.4142135), np.float64) == ["fused"]


def test_a_constant_that_adds_axes_keeps_them():
    assert kernels_of("x * Sigmoid(x * wide)", wide=np.full((1, 1), 2, np.float32)) == ["fused"]
