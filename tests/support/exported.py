"""Compiles exported C and runs it: on this machine under the sanitizers, or under QEMU."""

import os
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import onnx

from tests.support.needs import ROOT, require

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
STRICT = ["-std=c99", "-pedantic-errors", *WARNINGS]
SANITIZED = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_BOARD = ROOT / "examples" / "firmware"
_GCC = [
    *["arm-none-eabi-gcc", "-mthumb", "-mfloat-abi=hard", "-O2", "-nostartfiles"],
    *["--specs=nano.specs", "--specs=rdimon.specs", "-Wl,--gc-sections", _BOARD / "startup.c"],
]
_QEMU = [
    *["qemu-system-arm", "-nographic", "-monitor", "none", "-serial", "none", "-nic", "none"],
    *["-semihosting-config", "enable=on,target=native", "-icount", "shift=0"],
]


class Core(NamedTuple):
    board: str
    flags: list[str]
    #: Under `-icount shift=0` an instruction takes a nanosecond.
    instructions_per_tick: float


CORES = {
    "m4": Core("mps2-an386", ["-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16"], 1000 / 25),
    "m55": Core("mps3-an547", ["-mcpu=cortex-m55"], 1000 / 32),
}

_COUNTER = r"""
#include <stdio.h>
#include "net.h"

static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(64)));

int main(void) {
  enum { CONTROL, RELOAD, VALUE };
  volatile uint32_t *const systick = (volatile uint32_t *)0xE000E010;
  systick[RELOAD] = 0xFFFFFF;
  systick[CONTROL] = 5;
  while (!systick[VALUE]) {}
  const uint32_t before = systick[VALUE];
  const int status = net_run(arena);
  printf("%lu\n", (unsigned long)(before - systick[VALUE]));
  return status;
}
"""

_DRIVER = """\
#include <stdio.h>
#include <string.h>
#include "net.h"

static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(64)));

static void show(int index, int size) {{
  const unsigned char *bytes = net_output(arena, index);
  for (int i = 0; i < size; i++) printf("%02x", bytes[i]);
  puts("");
}}

int main(void) {{
  memset(arena, 0xFF, sizeof arena);
  net_reset(arena);
{runs}
  return 0;
}}
"""


def shell(*words, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["ASAN_OPTIONS"] = "detect_leaks=0"
    command = [str(word) for word in words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert not check or done.returncode == 0, (done.stdout[-1000:] + done.stderr[:3000]) or "failed"
    return done


def run_program(folder, sources, flags=(*STRICT, *SANITIZED), core=None, check=True):
    program = folder / "program"
    if core:
        require(shutil.which(_GCC[0]) and shutil.which(_QEMU[0]), "no Arm GCC or QEMU")
        board, own_flags, _ = CORES[core]
        options = [*own_flags, *WARNINGS, "-T", _BOARD / f"{board}.ld", f"-I{folder}"]
        shell(*_GCC, *options, "-o", program, *sources, "-lm")
        return shell(*_QEMU, "-M", board, "-kernel", program, check=check)
    shell("cc", *flags, f"-I{folder}", "-o", program, *sources, "-lm", "-pthread")
    return shell(program, check=check)


def run_exported(folder, feeds, like, **how):
    """The outputs of "net" for each feed in turn; None where the run failed."""
    lines = []
    for run, feed in enumerate(feeds):
        for at, x in enumerate(feed.values()):
            data = ",".join(map(str, np.ascontiguousarray(x).tobytes())) or "0"
            lines += [f"static const unsigned char x{run}_{at}[] = {{{data}}};"]
            lines += [f"memcpy(net_input(arena, {at}), x{run}_{at}, {x.nbytes});"]
        lines += ['printf("%d\\n", net_run(arena));']
        lines += [f"show({at}, NET_OUTPUT_{at}_BYTES);" for at in range(len(like))]
    driver = folder / "driver" / "main.c"
    driver.parent.mkdir(exist_ok=True)
    driver.write_text(_DRIVER.format(runs="\n".join(lines)))
    printed = iter(run_program(folder, [driver, *folder.glob("*.c")], **how).stdout.splitlines())
    results = []
    for _ in feeds:
        status = next(printed)
        outputs = [
            np.frombuffer(bytes.fromhex(next(printed)), y.dtype).reshape(y.shape) for y in like
        ]
        results.append(outputs if status == "0" else None)
    return results


def run_selftest(folder, **how):
    kernels = [path for path in folder.glob("*.c") if path.name != "net.c"]
    return run_program(folder, [folder / "net_selftest" / "selftest.c", *kernels], **how)


def instructions(folder, core):
    """How many one run takes. Under QEMU the count is exact."""
    counter = folder / "driver" / "counter.c"
    counter.parent.mkdir(exist_ok=True)
    counter.write_text(_COUNTER)
    ticks = int(run_program(folder, [counter, *folder.glob("*.c")], core=core).stdout)
    return round(ticks * CORES[core].instructions_per_tick)


def side_by_side(cases):
    """One model of several, so that they are compiled once. Each case is (bytes, feed)."""
    whole, feeds = None, {}
    for label, (source, feed) in cases.items():
        part = onnx.compose.add_prefix(onnx.load_from_string(source), f"{label}/")
        feeds |= {f"{label}/{name}": x for name, x in feed.items()}
        if whole is None:
            whole = part
        else:
            whole.graph.MergeFrom(part.graph)
    return whole.SerializeToString(), feeds
