"""What users may rely on. A name here is never removed, and a name not here is private."""

import subprocess
import sys

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import model, node, random

EXPORTS = {
    "ms_dispatch": """
        DispatchError Error InferenceSession Kernel Op Packed Place Registry Spec capture check
        codegen compare conversions export_c fusion get_include install load_plugin lookup op ops
        ort pack register_target runtime set_default_places storage tune use
    """,
    "ms_dispatch.codegen": "Context OperatorCoder coders export_c register",
    "ms_dispatch.fusion": """
        CompilingBuilder GraphKernelBuilder Subgraph builder builders register use_compiler
    """,
    "ms_dispatch.runtime": "Profile RuntimeKernel RuntimeNode Stream create kernels register",
    "ms_dispatch.storage": """
        FormatInfo Packed StorageConfig config formats layouts pack register register_layout
    """,
}


def relu_session():
    return msd.InferenceSession(model([node("Relu", "x", "y")], {"x": random(2)}))


MEMBERS = {
    "an op": (
        lambda: msd.ops.relu,
        "domain explain kernels name reference register remove resolve",
    ),
    "a kernel": (
        lambda: msd.ops.relu.reference,
        "inputs name native next opsets outputs place priority remove source version",
    ),
    "a registry": (lambda: msd.Registry("r", ("k",)), "add clear create lookup name need"),
    "a place": (lambda: msd.Place("cpu"), "layout precision target"),
    "a spec": (lambda: msd.Spec("f4", (2,)), "dtype ndim shape size value"),
    "a packed array": (lambda: msd.pack(np.ones((1, 1, 1, 1)), "nhwc"), "data dtype layout shape"),
    "a session, beyond onnxruntime's API": (relu_session, "explain profile stream"),
    "a report": (lambda: relu_session().explain(), "fallbacks tasks"),
    "a task": (lambda: relu_session().explain().tasks[0], "kernel nodes op place reason source"),
    "a captured function": (lambda: msd.capture(abs), "explain"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_package_exports_what_is_listed_and_no_more(name):
    package = __import__(name, fromlist=["__all__"])
    assert sorted(package.__all__) == sorted(EXPORTS[name].split())
    assert all(getattr(package, each) is not None for each in package.__all__)


@pytest.mark.parametrize("kind", MEMBERS)
def test_an_object_has_its_listed_members(kind):
    make, names = MEMBERS[kind]
    instance = make()
    assert [name for name in names.split() if not hasattr(instance, name)] == []


def test_importing_the_package_loads_only_the_dispatcher():
    script = "import sys, ms_dispatch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("ms_dispatch.")}
    assert ours == {"dispatch", "errors"}
    assert not {"onnx", "google.protobuf", "rich"} & set(loaded)
