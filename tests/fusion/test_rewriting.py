"""The registry of rewrites decides which of them run, and in which order."""

import pkgutil
import subprocess
import sys

import pytest

import ms_dispatch as msd
from ms_dispatch import operators
from ms_dispatch.fusion import patterns
from ms_dispatch.fusion.rewriting import Rewrite
from tests.support.fusing import kernels, model_of
from tests.support.models import open_session, random

FEEDS = {"x": random(4, 8)}
LOGISTIC = model_of("1 / (1 + Exp(-x))", FEEDS)


def test_a_removed_entry_no_longer_rewrites():
    rewrites = msd.fusion.rewrites
    entries = [(handle.key, handle.value) for handle in rewrites.handles()]
    with rewrites.clear():
        handles = [rewrites.add(*entry) for entry in entries]
        fused = kernels(open_session(LOGISTIC))
        (logistic,) = (h for h in rewrites.handles("named", "Div") if "logistic" in h.value.name)
        logistic.remove()
        written_out = kernels(open_session(LOGISTIC))
        for handle in handles:
            handle.remove()
    assert (fused, written_out) == (["sigmoid"], ["fused"])


def test_a_session_keeps_the_entries_that_it_was_made_with():
    open_sizes = model_of("1 / (1 + Exp(-x))", {"x": ("float32", None)})
    before = open_session(open_sizes)
    with msd.fusion.rewrites.clear():
        meanwhile = open_session(open_sizes)
        assert kernels(before, FEEDS) == ["sigmoid"]
    assert kernels(meanwhile, FEEDS) == ["fused"]


def test_a_session_keeps_the_entries_that_were_not_loaded_yet(tmp_path):
    path = tmp_path / "logistic.onnx"
    path.write_bytes(model_of("1 / (1 + Exp(-x))", {"x": ("float32", None)}))
    script = """if True:
        import sys, numpy, ms_dispatch as msd
        session = msd.InferenceSession(sys.argv[1])
        assert "ms_dispatch.fusion.patterns.activations" not in sys.modules
        msd.fusion.rewrites.clear()
        print(session.explain({"x": numpy.ones(4, "f4")}).tasks[0].op)
    """
    assert subprocess.check_output([sys.executable, "-c", script, path]).strip() == b"Sigmoid"


@pytest.mark.parametrize(("priority", "is_first"), [(100, True), (-100, False)])
def test_priority_decides_and_not_age(priority, is_first):
    negation = Rewrite(lambda g, node: g.add("Neg", node.inputs[1]), priority, ())
    with msd.fusion.rewrites.add(("named", "Div"), negation):
        (task,) = open_session(LOGISTIC).explain().tasks
    assert (task.op != "Sigmoid") == is_first


def test_no_order_is_left_to_the_order_of_loading():
    for key in msd.fusion.rewrites:
        entries = msd.fusion.rewrites.lookup(*key)
        assert len({entry.priority for entry in entries}) == len(entries), (key, entries)


def test_the_modules_of_the_first_stages_are_listed_as_early():
    first = [
        x.value for x in msd.fusion.rewrites.handles() if x.key[0] in ("simplify", "quantized")
    ]
    assert {each.function.__module__.rpartition(".")[2] for each in first} == set(patterns.EARLY)


def test_every_module_is_listed_with_ops_that_exist():
    found = {module.name for module in pkgutil.iter_modules(patterns.__path__)}
    assert {name for name in found if name[0] != "_"} == patterns.MODULES.keys()
    needed = {op for ops in patterns.MODULES.values() for op in ops}
    assert needed | {op for _, op in msd.fusion.rewrites} <= {*operators.MODULES, "graph"}
