"""A test that takes `ort` runs on both engines, so it asserts only what onnxruntime does."""

import importlib

import pytest


@pytest.fixture(params=["ms_dispatch.ort", "onnxruntime"])
def ort(request):
    engine = importlib.import_module(request.param)
    engine.set_default_logger_severity(4)
    return engine


@pytest.fixture
def errors(ort):
    ours = ort.__name__.startswith("ms_dispatch")
    return importlib.import_module(
        "ms_dispatch.ort.errors" if ours else "onnxruntime.capi.onnxruntime_pybind11_state"
    )
