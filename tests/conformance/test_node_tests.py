"""ONNX's own node tests, through InferenceSession. Every exception is listed by name."""

import re
import warnings

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import ms_dispatch as msd
from tests.support.models import open_session

#: Their expected values depend on NumPy's random stream, or on rounding that ONNX leaves open.
UNDEFINED = re.compile(r"bernoulli|training_dropout(_default)?(_mask)?$|small_log_prob.*expanded")

#: Exactly these are refused.
REFUSED = {
    "test_adagrad",
    "test_adagrad_multiple",
    "test_adam",
    "test_adam_multiple",
    "test_momentum",
    "test_momentum_multiple",
    "test_nesterov_momentum",
    "test_image_decoder_decode_bmp_rgb",
    "test_image_decoder_decode_jpeg2k_rgb",
    "test_image_decoder_decode_jpeg_bgr",
    "test_image_decoder_decode_jpeg_grayscale",
    "test_image_decoder_decode_jpeg_rgb",
    "test_image_decoder_decode_png_rgb",
    "test_image_decoder_decode_pnm_rgb",
    "test_image_decoder_decode_tiff_rgb",
    "test_image_decoder_decode_webp_rgb",
}


@pytest.fixture(scope="module")
def cases():
    """Making them takes seconds, which is why they are not the parameters of a test."""
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if not UNDEFINED.search(case.name)]


def plain(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.array(value) if isinstance(value, np.generic) else value


def assert_similar(got, want, case):
    if isinstance(want, list):
        assert isinstance(got, list)
        for got_item, want_item in zip(got, want, strict=True):
            assert_similar(got_item, want_item, case)
    elif want is None:
        assert got is None
    else:
        Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)


def run(case):
    source = case.model.SerializeToString()
    session = open_session(source)
    for inputs, expected in case.data_sets:
        names = (info.name for info in case.model.graph.input)
        feeds = dict(zip(names, plain(inputs), strict=False))
        assert_similar(session.run(None, feeds), plain(expected), case)


@pytest.mark.parametrize("places", [("cpu", "reference"), ("reference",)], ids="-".join)
def test_every_case_passes_or_is_a_known_refusal(cases, places):
    refused, failures = set(), []
    for case in cases:
        try:
            with msd.use(*places):
                run(case)
        except Exception as error:
            if case.name in REFUSED and isinstance(error, msd.errors.UnsupportedError):
                refused.add(case.name)
            else:
                failures.append(f"{case.name}: {type(error).__name__}: {error}"[:400])
    assert not failures, "\n".join(failures)
    assert refused == REFUSED
    assert len(cases) > 2000
