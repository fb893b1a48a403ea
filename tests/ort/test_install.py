"""`install()`, in processes of its own, and the `onnx.backend` Backend."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.ort import backend
from tests.support.models import assert_same, model_proto, node, random
from tests.support.processes import run_script

X = random(2, 3)


@pytest.mark.parametrize("is_installed", [True, False])
def test_imports_of_onnxruntime_give_ours(is_installed):
    run_script(f"""
        import importlib.util, sys, warnings
        warnings.simplefilter("error")
        if not {is_installed}:
            sys.modules["onnxruntime"] = None
        import ms_dispatch
        ms_dispatch.install()
        ms_dispatch.install()

        import onnxruntime
        import onnxruntime.capi.onnxruntime_pybind11_state as state
        from onnxruntime import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
        from onnxruntime.capi import _pybind_state

        assert onnxruntime is ms_dispatch.ort and InferenceSession is ms_dispatch.InferenceSession
        assert importlib.util.find_spec("onnxruntime") is not None
        assert issubclass(InvalidArgument, ms_dispatch.Error) and Fail.__name__ == "Fail"
        assert _pybind_state.get_device() == "CPU"
        try:
            InferenceSession("nothing.onnx")
            sys.exit("a missing file was loaded")
        except state.NoSuchFile:
            pass
        import onnxruntime.backend
        assert onnxruntime.backend.supports_device("CPU")
        files = [str(getattr(module, "__file__", "")) for module in sys.modules.values()]
        assert not any("/onnxruntime/" in file for file in files)
    """)


def test_installing_too_late_warns():
    run_script("""
        import warnings, onnxruntime as real, ms_dispatch
        with warnings.catch_warnings(record=True) as caught:
            ms_dispatch.install()
        import onnxruntime
        assert onnxruntime is not real and "imported before" in str(caught[0].message)
    """)


def test_the_backend_runs_models_and_nodes():
    proto = model_proto([node("Sub", "a b", "y")], {"a": X, "b": X})
    prepared = backend.prepare(proto, "CPU")
    assert_same(prepared.run([X, 2 * X]), [-X])
    assert_same(prepared.run({"b": X, "a": 2 * X})["y"], X)
    assert_same(backend.run_node(node("Relu", "x", "y"), [X]), [np.maximum(X, 0)])
    with pytest.raises(msd.Error, match="1 inputs"):
        prepared.run(X)
    assert not backend.supports_device("CUDA:0")
    with pytest.raises(msd.Error, match="CUDA"):
        backend.run_model(proto, [X, X], "CUDA")
