import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.dispatch import find_op
from ms_dispatch.program.padding import MARK_TYPES
from tests.support.cases import check_op
from tests.support.models import random

MARKS = np.array([[1, 1, 0, 0], [0, 0, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]])
WIDTH = np.array([70])
SPANS = np.array([[0, 70, 0], [5, 3, 70], [9, 0, 73], [69, 1, 73], [2, 33, 74]])


@pytest.mark.parametrize("dtype", MARK_TYPES)
def test_only_one_run_of_real_tokens_is_trimmed(dtype):
    def spans(marks, **padding):
        return check_op("ms_dispatch::TokenSpans", marks.astype(dtype), **padding).tolist()

    trimmed = [[0, 2, 0], [2, 1, 2], [0, 4, 3], [0, 4, 7], [0, 4, 11]]
    assert spans(MARKS) == spans(1 - MARKS, mark=1) == trimmed
    assert spans(MARKS, is_anchored=True)[1] == [0, 4, 2]
    if dtype != "bool":
        assert spans(2 * MARKS)[0] == [0, 4, 0]
        assert spans(2 * MARKS, is_binary=False) == trimmed


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_tokens_are_packed_and_unpacked(dtype):
    x = (random(5, 70, 3, 5) ** 2 + 1).astype(dtype)
    packed = check_op("ms_dispatch::PackTokens", x, SPANS, np.array([107]))
    padded = check_op("ms_dispatch::UnpackTokens", packed, SPANS, WIDTH)
    offsets = np.arange(70) - SPANS[:, :1]
    is_kept = (offsets >= 0) & (offsets < SPANS[:, 1:2])
    assert (packed[0] == x[is_kept]).all() and (padded == x * is_kept[..., None, None]).all()


@pytest.mark.parametrize(("heads", "shared"), [(1, 1), (6, 2)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_ragged_attention(heads, shared, is_causal):
    operands = random(1, heads, 107, 19), random(1, shared, 107, 19), random(1, shared, 107, 35)
    masks = random(5, 1, 1, 70) > -0.5, random(heads, 70, 70)
    options = {"scale": 0.25, "is_causal": is_causal, "undefined": 1, "atol": 1e-5}
    check_op("ms_dispatch::RaggedAttention", *operands, SPANS, WIDTH, *masks, **options)


@pytest.mark.parametrize("wrong", [(0, 0, 1), (0, 0, -1), (1, 2, 1), (4, 1, 1)])
def test_spans_that_do_not_fit_are_refused(wrong):
    spans, x = SPANS.copy(), random(1, 1, 107, 3)
    spans[wrong[:2]] += wrong[2]
    calls = {
        "PackTokens": (random(5, 70, 3), spans, np.array([107])),
        "UnpackTokens": (x[0], spans, WIDTH),
        "RaggedAttention": (x, x, x, spans, WIDTH),
    }
    for name, inputs in calls.items():
        op = find_op(f"ms_dispatch::{name}").public
        for kernel in op.kernels:
            with pytest.raises(msd.Error, match="spans do not fit"):
                kernel(*inputs)
