"""ONNX's own node tests, through InferenceSession. Every exception is listed by name."""

import re
import shutil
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


def run(case, source=None):
    session = open_session(source or case.model.SerializeToString())
    for inputs, expected in case.data_sets:
        names = (info.name for info in case.model.graph.input)
        feeds = dict(zip(names, plain(inputs), strict=False))
        assert_similar(session.run(None, feeds), plain(expected), case)
    return session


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


@pytest.mark.slow
def test_every_case_passes_from_the_plan_cache(cases, tmp_path, cache_folder):
    missed = {}
    for case in (case for case in cases if case.name not in REFUSED):
        (path := tmp_path / "case.onnx").write_bytes(case.model.SerializeToString())
        run(case, path)
        if (note := run(case, path).explain().cache) != "the plan came from the cache":
            missed[case.name] = note
        shutil.rmtree(cache_folder, ignore_errors=True)
    assert {name: note for name, note in missed.items() if "random numbers" not in note} == {}
