import os
import subprocess
import sys

GOOD = """
import ms_dispatch as msd

def register():
    msd.ops.relu.register(name="from_plugin")(lambda x: x)
"""
BROKEN = """
import ms_dispatch as msd

msd.ops.relu.register(name="half_loaded", priority=9)(lambda x: x)
raise ImportError("no driver")
"""
SCRIPT = """
import sys
import numpy as np
import ms_dispatch as msd

assert "good_plugin" not in sys.modules and "importlib.metadata" not in sys.modules
x = np.float32([-1])
print(msd.ops.relu(x), msd.ops.relu.resolve(x).name)
"""


def test_plugins_load_on_first_use_and_a_broken_one_is_skipped(tmp_path):
    (tmp_path / "good_plugin.py").write_text(GOOD)
    (tmp_path / "broken_plugin.py").write_text(BROKEN)
    info = tmp_path / "plugins-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[ms_dispatch.plugins]\nbroken = broken_plugin\ngood = good_plugin:register\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.stdout == "[-1.] from_plugin\n", done.stderr
    assert "plugin 'broken'" in done.stderr and "no driver" in done.stderr
