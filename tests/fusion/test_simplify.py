"""No-ops and repeated work go, and nothing that could change a bit does."""

import numpy as np
import pytest

from tests.support.fusing import kernels_of


@pytest.mark.parametrize(
    "text", ["Exp(x * 1) / 1", "Exp(- -x - 0)", "Max(Exp(x ** 1), lowest)", "Exp(Cast(x, to=1))"]
)
def test_exact_no_ops_go(text):
    assert kernels_of(text, lowest=np.float32(-np.inf)) == ["exp"]


@pytest.mark.parametrize("text", ["1 / (-x + 0)", "Exp(1 / x)", "Exp(0 - x)", "Exp(x * 0)"])
def test_what_changes_a_zero_or_an_infinity_stays(text):
    assert kernels_of(text) == ["fused"]


def test_a_common_subexpression_is_computed_once():
    assert kernels_of("Softmax(Exp(x / 50)) - Softmax(Exp(x / 50), axis=0)").count("fused") == 1


def test_an_op_is_done_before_its_input_is_expanded():
    shape = np.array([1000, 66])
    assert kernels_of("Exp(Expand(x, shape))", shape=shape) == ["exp", "copy"]
