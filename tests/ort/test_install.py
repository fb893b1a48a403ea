"""`install()`, in processes of its own, and the `onnx.backend` Backend."""

import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch.ort import backend
from tests.support.models import assert_same, model_proto, node, random
from tests.support.processes import needs_posix, run_script

X, W = random(2, 3), random(3, 4)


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
        assert onnxruntime.backend.InferenceSession is InferenceSession
        if sys.platform == "linux":
            assert "/onnxruntime/capi/" not in open("/proc/self/maps").read()

        assert importlib.reload(onnxruntime).InferenceSession is ms_dispatch.InferenceSession
        del sys.modules["onnxruntime"]
        assert importlib.import_module("onnxruntime") is ms_dispatch.ort
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="making a link takes a privilege there")
def test_metadata_is_there_without_the_package(tmp_path):
    installed = Path(importlib.util.find_spec("onnxruntime").origin).parents[1]
    for item in installed.iterdir():
        if not item.name.startswith("onnxruntime"):
            (tmp_path / item.name).symlink_to(item)
    (tmp_path / "onnxruntime").mkdir()
    run_script(f"""
        from importlib import metadata, util
        import pytest
        sys.path[sys.path.index({str(installed)!r})] = {str(tmp_path)!r}
        with pytest.raises(metadata.PackageNotFoundError):
            metadata.version("onnxruntime")
        import ms_dispatch
        ms_dispatch.install()
        import onnxruntime

        assert metadata.version("ONNXRuntime") == onnxruntime.__version__
        assert [each.name for each in metadata.distributions()].count("onnxruntime") == 1
        assert not list(metadata.distributions(name="onnxruntime", path=[{str(tmp_path)!r}]))
        assert metadata.packages_distributions()["onnxruntime"] == ["onnxruntime"]
        assert metadata.entry_points(group="console_scripts")
        assert util.find_spec("onnxruntime").name == "onnxruntime"
        assert util.find_spec("onnxruntime.quantization") is None
        with pytest.raises(metadata.PackageNotFoundError):
            metadata.version("onnxruntime-gpu")
    """)


def test_the_c_library_is_found_where_it_was():
    run_script("""
        import importlib.metadata, importlib.resources, importlib.util, ms_dispatch
        from pathlib import Path
        ms_dispatch.install()
        import onnxruntime.capi

        for folder in (
            importlib.util.find_spec("onnxruntime").submodule_search_locations[0],
            Path(importlib.util.find_spec("onnxruntime").origin).parent,
            importlib.resources.files("onnxruntime"),
            onnxruntime.__path__[0],
            Path(onnxruntime.__file__).parent,
            Path(onnxruntime.capi.__path__[0]).parent,
        ):
            assert list(Path(folder).glob("capi/*onnxruntime.*")), folder
        assert len(list(importlib.metadata.distributions(name="onnxruntime"))) == 1
        import ms_dispatch.ort.backend
        assert ms_dispatch.ort.backend.InferenceSession is ms_dispatch.InferenceSession
    """)


def test_onnxruntimes_quantiser_calibrates_on_our_sessions(tmp_path):
    proto = model_proto([node("MatMul", "x w", "y")], {"x": X}, {"w": W}, opset=21)
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [2, 4]))
    onnx.save(proto, tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", X)
    run_script(f"""
        import os, numpy as np, ms_dispatch
        os.chdir({str(tmp_path)!r})
        ms_dispatch.install()
        from onnxruntime import quantization, tools
        assert (quantization.__name__, tools.__name__) == (
            "onnxruntime.quantization", "onnxruntime.tools"
        )

        class Reader(quantization.CalibrationDataReader):
            feeds = [{{"x": np.load("x.npy")}}]

            def get_next(self):
                return self.feeds.pop() if self.feeds else None

        products = []

        def product(a, b):
            products.append(a @ b)
            return products[-1]

        with ms_dispatch.ops.matmul.register("cpu", "float32")(product):
            quantization.quantize_static("net.onnx", "static.onnx", Reader())
        assert products
        quantization.quantize_dynamic("net.onnx", "dynamic.onnx")
    """)
    for name in ("static.onnx", "dynamic.onnx"):
        (y,) = msd.InferenceSession(tmp_path / name).run(None, {"x": X})
        assert 0 < np.abs(y - X @ W).max() < 0.1


@pytest.mark.parametrize("before", ["", "import onnxruntime"])
def test_the_tools_get_their_weight_packers(before):
    run_script(f"""
        {before}
        import numpy as np, ms_dispatch
        ms_dispatch.install()
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits
        from onnxruntime.capi.onnxruntime_pybind11_state import InferenceSession

        assert InferenceSession is ms_dispatch.InferenceSession
        codes, scales = np.zeros((1, 1, 16), np.uint8), np.zeros(1, np.float32)
        weights = np.full((32, 1), -4, np.float32)
        quantize_matmul_4bits(codes, weights, scales, np.zeros(1, np.uint8), 32, 1, 32, True)
        assert scales[0] == 0.5
    """)


WORKERS = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import preloaded

class Engine(NamedTuple):
    name: str

def engine():
    return Engine(preloaded.onnxruntime.InferenceSession.__module__.partition(".")[0])

def in_a_worker(method, function, *arguments):
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["preloaded"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
"""


def output_of(folder, *arguments):
    (folder / "preloaded.py").write_text("import onnxruntime")
    line = [sys.executable, "-W", "error::UserWarning", *arguments]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=needs_posix)])
def test_workers_and_their_workers_keep_the_swap(tmp_path, method):
    call = f"in_a_worker({method!r}, in_a_worker, 'spawn', engine), in_a_worker({method!r}, engine)"
    (tmp_path / "app.py").write_text(f"{WORKERS}\nif __name__ == '__main__': print(*{call})")
    found = output_of(tmp_path, "-m", "ms_dispatch", "exec", "app.py")
    assert found == ["ms_dispatch", "Engine(name='ms_dispatch')"]


def test_pools_imported_earlier_keep_the_swap_and_other_programs_do_not_get_it(tmp_path):
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            import multiprocessing, subprocess, sys, joblib

            def engine():
                import onnxruntime
                return onnxruntime.__name__

            if __name__ == "__main__":
                import ms_dispatch
                ms_dispatch.install()
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.apply(engine))
                print(*joblib.Parallel(2)([joblib.delayed(engine)()]), flush=True)
                subprocess.run([sys.executable, "-c", "import app; print(app.engine())"])
        """)
    )
    assert output_of(tmp_path, "app.py") == ["ms_dispatch.ort", "ms_dispatch.ort", "onnxruntime"]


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
