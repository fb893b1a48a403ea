import os
import sys

import pytest

# onnxruntime reports usage to its makers unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Nothing that runs outside a test, as modules are collected say, may reach the user's cache.
os.environ["MS_DISPATCH_CACHE"] = "off"

if os.environ.get("MSD_TEST_AVX512"):
    from tests.avx512 import machine

    machine.install()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test, with the processes that it starts, has a cache of its own, which starts empty."""
    folder = tmp_path_factory.getbasetemp() / "caches" / os.urandom(8).hex()
    monkeypatch.setenv("MS_DISPATCH_CACHE", str(folder))
    yield folder
    # A compiler that ran on would write to the next test's cache, and hold up that test's own.
    if background := sys.modules.get("ms_dispatch.fusion.background"):
        background.cancel_all()


@pytest.fixture
def amx():
    """The kernels for AMX, on any CPU. It gives the stand-in for the system, if there is one."""
    from tests.support.amx import modelled

    with modelled() as machine:
        yield machine
