"""Ops and kernels that a worker cannot import travel by value, where functions would."""

import pickle

import cloudpickle
import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.processes import run_script

F32 = np.ones(2, np.float32)
renamed = msd.op(name="Renamed", domain="test")(lambda x: x)

SCRIPT = """
    import joblib, numpy as np
    import ms_dispatch as msd
    from joblib.externals.loky import ProcessPoolExecutor
    from tests.support.models import model, node

    F32, F64, calls, label = np.ones(2, "f4"), np.ones(2), [], "first"
    worker = ProcessPoolExecutor(1)

    def send(function, *arguments):
        return worker.submit(function, *arguments).result()

    @msd.op
    def which(x, depth=0):
        return which(x, depth - 1) if depth else "reference"

    @which.register(precision="float32", when=lambda x, depth: x.size < 9)
    def narrow(x, depth):
        return label

    @which.register(precision="float32")
    def counted(x, depth):
        calls.append(x)
        return counted.next(x, depth)

    def job():
        return which(F32), which(F64, 2), which(np.ones(9, "f4")), len(calls), len(which.kernels)

    for _ in range(2):
        assert send(job) == ("first", "reference", "reference", 2, 3)
    label = "second"
    with which.register(precision="float64")(lambda x, depth: "wide"):
        assert send(job) == ("second", "wide", "reference", 2, 4)
    assert send(which, F64) == "reference"
    assert send(narrow, F32, 0) == send(counted, F32, 0) == "second"
    assert send(lambda: (counted in which.kernels, which.resolve(F64) is which.reference)) == (1, 1)
    assert send(lambda: (which, narrow, which.reference)) == (which, narrow, which.reference)
    assert send(lambda: msd.lookup("__main__::which", "cpu", "float32") == (counted, narrow))
    assert len(which.kernels) == 3 and not calls

    @msd.ops.relu.register()
    def doubled(x):
        return 2 * doubled.next(x)

    assert send(lambda: (doubled(F32)[0], msd.ops.relu(F32)[0])) == (2, 1)

    @msd.op(name="Shift", domain="script", shape=lambda x: x)
    def shift(x):
        return x

    @shift.register(precision="float32")
    class Shift:
        def __call__(self, x):
            return x + 4

    nodes = [node("script::Shift", "x", "s"), node("Relu", "s", "y")]
    session = msd.InferenceSession(model(nodes, dict(x=F32)))
    assert send(session.run, None, dict(x=F32))[0].tolist() == [10, 10]

    def main():
        local = msd.op(lambda x: 0)
        local.register(precision="float32")(lambda x: 1)
        return joblib.Parallel(2)(joblib.delayed(local)(x) for x in (F32, F64) * 2)

    print(main())
"""


def test_a_scripts_ops_reach_a_worker_as_they_are_at_each_sending():
    assert run_script(SCRIPT).strip() == "[1, 0, 1, 0]"


def test_at_home_they_unpickle_as_themselves_and_change_nothing():
    op = msd.op(lambda x: "reference")
    with op.register()(lambda x: "kernel") as kernel:
        pickled = cloudpickle.dumps((op, kernel))
    assert pickle.loads(pickled) == (op, kernel)
    assert op(F32) == "reference"


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_an_op_that_can_be_imported_goes_by_name(dumps):
    assert run_script(f"""
        import pickle
        op = pickle.loads({dumps(renamed)!r})
        print(op is sys.modules[{__name__!r}].renamed)
    """).split() == ["True"]


def test_pickle_says_why_a_local_op_does_not_arrive():
    op = msd.op(lambda x: x)
    assert "send it with cloudpickle" in run_script(f"""
        import pickle, ms_dispatch as msd
        try:
            pickle.loads({pickle.dumps(op)!r})
        except msd.Error as error:
            print(error)
    """)
