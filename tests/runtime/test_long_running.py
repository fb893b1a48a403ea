"""Memory over many runs, many shapes, and one huge input."""

import pytest

from tests.support.processes import run_script, without_sanitizers

pytestmark = without_sanitizers

SESSION = """
        import numpy as np
        import ms_dispatch as msd
        from tests.support.models import model, node, open_session, random
        from tests.support.processes import resident_bytes
        nodes = [
            node("Softmax", "x", "a", name="first"),
            node("MatMul", "a w", "b"),
            node("ReduceMax", "b", "y"),
        ]
        net = model(nodes, {"x": (np.float32, ("n", 8))}, {"w": random(8, 8)})
        session = open_session(net)
        def run(rows, session=session):
            return session.run(None, {"x": np.ones((rows, 8), np.float32)})
"""


def growth(script):
    return int(run_script(SESSION + script))


def test_memory_is_flat_over_a_million_runs_and_thousands_of_shapes():
    assert (
        growth("""
        feed = {"x": np.ones((1, 8), np.float32)}
        run(3000), run(1)
        before = resident_bytes()
        for _ in range(1_000_000):
            session.run(None, feed)
        for rows in range(3000):
            run(rows)
        print(resident_bytes() - before)
    """)
        < 2 << 20
    )


def test_memory_is_flat_over_callbacks_errors_and_deferred_tasks():
    assert (
        growth("""
        kept, turn = [None], 0
        def kernel(x):
            kept[0] = x
            if turn % 3 == 0:
                raise ValueError
            return x
        nodes = [node("Neg", "x", "a"), node("Relu", "a", "b"), node("NonZero", "b", "y")]
        other = open_session(model(nodes, {"x": (np.float32, ("n", 8))}), kernels={"Relu": kernel})
        for turn in range(61_000):
            if turn == 1000:
                before = resident_bytes()
            try:
                run(1 + turn % 5, other)
            except ValueError:
                pass
        print(resident_bytes() - before)
    """)
        < 1 << 20
    )


def test_one_huge_input_does_not_pin_its_arena():
    assert (
        growth("""
        run(1)
        before = resident_bytes()
        run(2_000_000)
        assert resident_bytes() - before > 50 << 20
        for _ in range(20):
            run(1)
        print(resident_bytes() - before)
    """)
        < 8 << 20
    )


def test_a_dropped_session_gives_its_arena_back():
    assert (
        growth("""
        import gc
        before = resident_bytes()
        for _ in range(3):
            run(1_100_000, open_session(net))
        gc.collect()
        print(resident_bytes() - before)
    """)
        < 8 << 20
    )


@pytest.mark.parametrize("outputs", ["y", "big"])
def test_a_failed_allocation_names_the_node_and_the_session_lives_on(outputs):
    printed = run_script(
        SESSION
        + f"""
        import resource
        nodes = [node("MatMul", "x z", "big", name="outer"), node("Softmax", "big", "s")]
        nodes.append(node("ReduceMax", "s", "y"))
        inputs = dict(x=(np.float32, ("n", 1)), z=(np.float32, (1, "n")))
        other = open_session(model(nodes, inputs, outputs={outputs!r}))
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        for n in (100_000, 1):
            try:
                x = np.ones((n, 1), np.float32)
                print(other.run(None, dict(x=x, z=x.T))[0].item())
            except msd.Error as error:
                print(error)
    """
    )
    failure, success = printed.splitlines()
    assert "'outer'" in failure and "cannot allocate" in failure
    assert success == "1.0"
