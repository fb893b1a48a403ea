"""A child forked while another thread loads something can use it."""

import pytest

from tests.support.processes import needs_posix, run_script

pytestmark = needs_posix

FORK_AT_IMPORTS = """
    import os, queue, signal, sys, threading
    import numpy as np
    import ms_dispatch as msd
    from tests.support.models import model, node

    x, requests, children = np.float32([-1, 2]), queue.Queue(), []
    net = model([node("Relu", "x", "y")], dict(x=x))

    def dawdle(event, _):
        if event == "exec" and threading.current_thread() is loader and len(children) < 4:
            requests.put(forked := threading.Event())
            forked.wait(0.002)

    loader = threading.Thread(target=lambda: ({use}, requests.put(None)))
    sys.addaudithook(dawdle)
    loader.start()
    while (forked := requests.get()) and len(children) < 4:
        children.append(os.fork())
        if not children[-1]:
            signal.alarm(60)
            os._exit(({use}).tolist() != [0, 2])
        forked.set()
    print(set(os.waitpid(child, 0)[1] for child in children))
"""


@pytest.mark.parametrize(
    "use",
    [
        "msd.InferenceSession(net).run(None, dict(x=x))[0]",
        "msd.ops.relu(x)",
        "msd.capture(lambda x: np.maximum(x, 0))(x)",
    ],
)
def test_a_fork_during_a_first_use(use):
    assert run_script(FORK_AT_IMPORTS.format(use=use)).strip() == "{0}"


def test_a_pool_of_forks_waits_for_a_stalled_import_only_once():
    assert run_script("""
        import os, signal, sys, threading
        import numpy as np
        import ms_dispatch as msd
        from ms_dispatch.dispatch import forks

        def stall(event, arguments):
            is_inner = event == "exec" and arguments[0].co_filename.endswith("specialize.py")
            if is_inner and threading.current_thread() is loader:
                stalled.set(), threading.Event().wait()

        def fork():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(msd.ops.softmax(x).tolist() != [1])
            print(os.waitpid(child, 0)[1])

        x, stalled = np.ones(1, "f4"), threading.Event()
        loader = threading.Thread(target=lambda: msd.ops.softmax(x), daemon=True)
        sys.addaudithook(stall), loader.start(), stalled.wait()
        forks._PATIENCE_SECONDS = 0.05
        fork()
        forks._PATIENCE_SECONDS = 1000
        fork()
        sys.stdout.flush(), os._exit(0)
    """).split() == ["0", "0"]


def test_a_fork_waits_for_a_compiled_module_though_its_importer_was_given_up():
    assert run_script("""
        import os, signal, sys, threading, time
        from importlib.machinery import ExtensionFileLoader
        import numpy as np
        import ms_dispatch as msd
        from ms_dispatch.dispatch import forks

        def is_in_a_compiled_module():
            specs = [getattr(module, "__spec__", None) for module in list(sys.modules.values())]
            busy = [spec for spec in specs if getattr(spec, "_initializing", False)]
            return any(isinstance(spec.loader, ExtensionFileLoader) for spec in busy)

        def stall(event, arguments):
            if event not in ("exec", "import") or threading.current_thread() is not loader:
                return
            if event == "import":
                # Else it might enter the next compiled module just as the fork stops waiting.
                if in_compiled.is_set() and not is_in_a_compiled_module():
                    threading.Event().wait()
                return
            spec = getattr(sys.modules.get("ms_dispatch.graph.spec"), "__spec__", None)
            if getattr(spec, "_initializing", False):
                in_compiled.set(), time.sleep(0.5)
            elif "ms_dispatch.graph" in sys.modules:
                in_python.set(), forked.wait()

        def fork():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(msd.ops.softmax(x).tolist() != [1])
            print(os.waitpid(child, 0)[1])

        x = np.ones(1, "f4")
        in_python, in_compiled, forked = (threading.Event() for _ in range(3))
        loader = threading.Thread(target=lambda: msd.ops.softmax(x), daemon=True)
        sys.addaudithook(stall), loader.start(), in_python.wait()
        forks._PATIENCE_SECONDS = 0.05
        fork()
        forked.set()
        assert in_compiled.wait(60)
        forks._PATIENCE_SECONDS = 1000
        fork()
        sys.stdout.flush(), os._exit(0)
    """).split() == ["0", "0"]


PLUGIN = """
import os, __main__
import ms_dispatch as msd

__main__.loads.append(os.getpid())
if os.getpid() == __main__.parent:
    __main__.loading.set()
    __main__.forked.wait(__main__.stall)
msd.ops.relu.register()(lambda x: "plugin")
"""


@pytest.mark.parametrize(("stall", "patience", "loads"), [(0.2, 60, 1), (None, 0.1, 2)])
def test_a_fork_waits_for_a_plugin_unless_that_waits_for_the_fork(tmp_path, stall, patience, loads):
    (tmp_path / "slow_plugin.py").write_text(PLUGIN)
    info = tmp_path / "slow-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: slow\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ms_dispatch.plugins]\nslow = slow_plugin\n")
    assert run_script(f"""
        import os, signal, sys, threading
        import numpy as np
        import ms_dispatch as msd

        sys.path.append({str(tmp_path)!r})
        msd.dispatch.forks._PATIENCE_SECONDS = {patience}
        parent, stall, loads = os.getpid(), {stall}, []
        loading, forked = threading.Event(), threading.Event()
        threading.Thread(target=lambda: msd.ops.relu(np.ones(1))).start()
        loading.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            print(msd.ops.relu(np.ones(1)), len(loads), flush=True)
            os._exit(0)
        forked.set()
        os.waitpid(child, 0)
    """).split() == ["plugin", str(loads)]


def test_a_fork_neither_waits_for_nor_undoes_the_programs_own_imports(tmp_path):
    (tmp_path / "server.py").write_text("import __main__ as m; m.serving.set(); m.forked.wait()")
    assert run_script(f"""
        import os, sys, threading
        import ms_dispatch as msd

        sys.path.append({str(tmp_path)!r})
        msd.dispatch.forks._PATIENCE_SECONDS = 1000
        serving, forked = threading.Event(), threading.Event()
        threading.Thread(target=__import__, args=["server"]).start()
        serving.wait()
        if (child := os.fork()) == 0:
            os._exit("server" not in sys.modules)
        forked.set()
        print(os.waitpid(child, 0)[1])
    """).split() == ["0"]
