"""The thread pool, concurrent runs, the GIL, and stopping a run."""

import math
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd
import ms_dispatch.ort as ort
from ms_dispatch import runtime
from ms_dispatch.runtime.threads import cpu_quota
from tests.support.models import assert_same, graph, model, node, open_session, random
from tests.support.processes import run_script
from tests.support.programs import function_of

MILLISECOND = 1_000_000


def sharing(threads, nap=0, macs=0):
    def write(sketch, x):
        return [sketch.probe("share", shape=x.shape, params=[nap], macs=macs)]

    return function_of(write, threads, guard_bytes=True)


def counting_loop(grows=False):
    """Makes `trips` trips. One that `grows` calls its body, as a carried shape changes."""
    step = node("Concat", "x x", "twice", axis=0) if grows else node("Identity", "x", "twice")
    nodes = [step, node("ReduceMax", "twice", "top", name="top"), node("Add", "top one", "next")]
    scalars = {"i": (np.int64, ()), "go": (bool, ()), "x": None}
    body = graph(nodes, scalars, {"one": np.float32(1)}, "go next")
    start = {"start": np.zeros(2 if grows else 1, np.float32)}
    return model([node("Loop", "trips _ start", "y", body=body)], {"trips": (np.int64, ())}, start)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_item_runs_on_one_of_the_threads_asked_for(threads):
    for items in (1, 2, 7, 1000):
        assert set(sharing(threads)(np.ones(items))[0]) <= set(range(threads))
    assert set(sharing(threads, nap=5 * MILLISECOND)(np.ones(40))[0]) == set(range(threads))


def test_a_negative_thread_count_is_refused():
    with pytest.raises(msd.Error, match="threads"):
        sharing(-1)


def test_workers_sleep_between_runs():
    spent = run_script("""
        import time, numpy as np
        from tests.runtime.test_threads import sharing
        function, spent = sharing(2), 0
        for _ in range(10):
            function(np.ones(100))
            time.sleep(0.005)
            start = time.process_time()
            time.sleep(0.02)
            spent += time.process_time() - start
        print(spent)
    """)
    assert float(spent) < 0.05


def test_the_default_follows_the_affinity_mask():
    assert run_script("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from ms_dispatch import runtime
        print(runtime.Function(None).threads)
    """).split() == ["1"]


@pytest.mark.parametrize(
    ("memberships", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/hidden/by/a/namespace", {"cpu.max": "50000 100000"}, 0.5),
        (
            "4:cpu,acct:/",
            {"cpu,acct/cpu.cfs_quota_us": "3\n", "cpu,acct/cpu.cfs_period_us": "1"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, math.inf),
        ("5:memory:/", {"memory/cpu.max": "1 1"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, memberships, files, quota):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(memberships, str(tmp_path)) == quota


def version_1(folder, cpus):
    return {f"{folder}/cpu.cfs_quota_us": f"{cpus}00\n", f"{folder}/cpu.cfs_period_us": "100\n"}


@pytest.mark.parametrize(
    ("memberships", "mount", "files", "quota"),
    [
        ("4:cpuacct,cpu:/a", None, version_1("cpu,cpuacct/a", 3), 3),
        ("4:cpuacct,cpu:/docker/1", None, version_1("cpu", 2), 2),
        ("4:cpuacct,cpu:/a", "/ @/both - cgroup x rw,cpuacct,cpu", version_1("both/a", 3), 3),
        ("4:cpu:/pod/1/a", "/pod/1 @/cpu s:1 - cgroup x rw,cpu", version_1("cpu/a", 4), 4),
        ("4:cpu:/a", "/a @/cpu - cgroup x rw,cpu", version_1("cpu/a", 4), math.inf),
        ("4:cpu:/", "/ @/set - cgroup x rw,cpuset", version_1("set", 4), math.inf),
        ("1:memory:/\n0::/a", None, {"unified/a/cpu.max": "2 1"}, 2),
        ("0::/a:b", r"/ @/my\040groups - cgroup2 x rw", {"my groups/a:b/cpu.max": "3 1"}, 3),
        ("0::/", "/../.. @/two - cgroup2 x rw", {"two/cpu.max": "5 1"}, 5),
        ("0::/../a", "/ @ - cgroup2 x rw", {"a/cpu.max": "5 1"}, math.inf),
    ],
)
def test_a_quota_is_found_wherever_it_is_mounted(tmp_path, memberships, mount, files, quota):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    mountinfo = f"1 0 8:1 / / rw - ext4 disk rw\n7 1 0:9 {mount}\n" if mount else ""
    assert cpu_quota(memberships, str(tmp_path), mountinfo.replace("@", str(tmp_path))) == quota


@pytest.mark.parametrize("threads", [1, 2])
def test_eight_threads_on_one_session_give_the_serial_answers(threads):
    nodes = [
        node("MatMul", "x w", "a"),
        node("Relu", "a", "b", name="in_python"),
        node("NonZero", "b", "where"),
        node("Neg", "where", "z"),
        node("Softmax", "b", "y"),
    ]
    net = model(nodes, {"x": (np.float32, ("n", 96))}, {"w": random(96, 96)}, "y z")
    kernels = {"in_python": lambda x: np.maximum(x, 0)}
    feeds = [{"x": random(1 + 13 * seed % 90, 96, seed=seed)} for seed in range(200)]
    serial, shared = (open_session(net, threads, kernels=kernels) for _ in range(2))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: shared.run(None, feed), feeds))
    assert_same(results, [serial.run(None, feed) for feed in feeds], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("macs", "is_released"), [(0, False), (10**9, True)])
@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="there is no GIL")
def test_the_gil_is_released_only_for_much_work(macs, is_released):
    output = run_script(f"""
        import sys, threading, time, numpy as np
        from tests.runtime.test_threads import sharing
        function, x, ticks = sharing(1, nap=100_000_000, macs={macs}), np.ones(1), []
        function(x)
        sys.setswitchinterval(10)
        def tick():
            while True:
                time.sleep(0.001)
                ticks.append(1)
        threading.Thread(target=tick, daemon=True).start()
        before = len(ticks)
        function(x)
        print(len(ticks) > before)
    """)
    assert output.strip() == str(is_released)


@pytest.mark.parametrize("grows", [False, True])
def test_terminate_stops_an_endless_loop_and_the_session_lives_on(grows):
    session, options = open_session(counting_loop(grows)), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for trips in (2**62, 1):
        with pytest.raises(msd.Error, match="terminate"):
            session.run(None, {"trips": np.array(trips)}, options)
    options.terminate = False
    assert session.run(None, {"trips": np.array(5)}, options)[0] == 5


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("op", "inputs", "shape"),
    [("Conv", "x w", (1, 64, 200_000)), ("Attention", "x x x", (1, 1, 300_000, 32))],
)
def test_terminate_stops_inside_one_long_kernel(op, inputs, shape, threads):
    # The work takes a minute or more, so only a kernel that is cut short ends in time.
    feed, weights = {"x": np.ones(shape, np.float32)}, {"w": np.ones((64, 64, 2000), np.float32)}
    session = open_session(model([node(op, inputs, "y")], feed, weights, opset=23), threads)
    options = ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    start = time.monotonic()
    with pytest.raises(msd.Error, match="terminate"):
        session.run(None, feed, options)
    assert time.monotonic() - start < 15


@pytest.mark.parametrize(
    "prelude",
    [
        "pass",
        "import gevent.monkey; gevent.monkey.patch_all()",
        "import concurrent.futures as f; "
        "f.ThreadPoolExecutor().submit(__import__, 'ms_dispatch.runtime').result()",
    ],
)
def test_ctrl_c_stops_an_endless_loop_and_the_session_lives_on(prelude):
    assert run_script(f"""
        {prelude}
        import signal, numpy as np
        from tests.runtime.test_threads import counting_loop, open_session
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for grows in (False, True):
            session = open_session(counting_loop(grows))
            session.run(None, dict(trips=np.array(5)))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                session.run(None, dict(trips=np.array(2**62)))
            except KeyboardInterrupt:
                print(session.run(None, dict(trips=np.array(5)))[0])
    """).split() == ["[5.]", "[5.]"]


def test_a_forked_child_has_threads_of_its_own_and_exits_cleanly():
    assert (
        run_script("""
        import os, sys, threading, numpy as np
        from tests.runtime.test_threads import sharing
        function = sharing(3, nap=3_000_000)
        def keep_busy():
            while True:
                function(np.ones(3))
        function(np.ones(3))
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(3):
            if (child := os.fork()) == 0:
                sys.exit(set(function(np.ones(60, "f4"))[0]) != {0, 1, 2})
            print(os.waitpid(child, 0)[1], flush=True)
    """).split()
        == ["0"] * 3
    )


def test_a_fork_while_another_thread_plans_does_not_hang_the_child():
    assert run_script("""
        import os, threading, numpy as np
        from tests.support.programs import function_of
        planning, parent = threading.Event(), os.getpid()
        def write(sketch, x):
            planning.set()
            if os.getpid() == parent:
                threading.Event().wait()
            return [sketch.map(np.negative, x, last=True)]
        function = function_of(write)
        threading.Thread(target=function, args=[np.ones(1)], daemon=True).start()
        planning.wait()
        if (child := os.fork()) == 0:
            print(function(np.ones(1))[0], flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """).split() == ["[-1.]"]


def test_a_control_must_be_a_run_control():
    with pytest.raises(TypeError, match="RunControl"):
        sharing(1).run([np.ones(1)], object())
    assert runtime.RunControl().terminate is False
