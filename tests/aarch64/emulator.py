"""Runs a Program's kernels as built for aarch64, under qemu-user.

Lowerings and packed formats do not depend on the ISA, so a Program planned here runs there.
"""

import atexit
import functools
import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from filelock import FileLock

from ms_dispatch import native
from ms_dispatch.graph import Expr, hint
from ms_dispatch.program import BufferKind, NativeCall
from tests.support.needs import ROOT, require

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Werror"]
FLAGS += [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'csrc/include'}"]
LEVELS = {"neon": [], "neondot": ["-march=armv8.2-a+dotprod"]}


def require_tools():
    require(shutil.which(COMPILER) and shutil.which(EMULATOR), f"{COMPILER} and {EMULATOR}")


def _has_dot_products(source):
    return bool(re.search(r"#define MSD_EXTENSIONS .*dotprod", source.read_text()))


def _compile(folder, source, level):
    target = folder / f"{source.stem}_{level}.o"
    flags = [*FLAGS, *LEVELS[level], f"-DMSD_TABLE=msd_{target.stem}"]
    subprocess.run([COMPILER, *flags, "-c", source, "-o", target], check=True)
    return target


def _build():
    """The server's executable, kept under build/ for as long as the sources stay the same."""
    main = ROOT / "tests/aarch64/serve.c"
    sources = sorted([main, *ROOT.glob("csrc/[ksi]*/**/*.[ch]")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = ROOT / "build/aarch64"
    folder.mkdir(parents=True, exist_ok=True)
    server = folder / f"serve-{digest}"
    builds = [
        (source, level)
        for source in sorted(ROOT.glob("csrc/kernels/*/*.c"))
        if "#define MSD_EXTENSIONS_ONLY" not in source.read_text()
        for level in (LEVELS if _has_dot_products(source) else ["neon"])
    ]
    with FileLock(folder / "lock"):
        if not server.exists():
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = list(pool.map(lambda build: _compile(folder, *build), builds))
            tables = " ".join(f"X({c.parent.name},{c.stem},{level})" for c, level in builds)
            command = [COMPILER, *FLAGS, "-static", f"-DMSD_TABLES(X)={tables}", main, *objects]
            subprocess.run([*command, "-lm", "-o", server], check=True)
    return server


@functools.cache
def _server():
    require_tools()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([EMULATOR, "-cpu", "max", _build()], **pipes)
    atexit.register(process.communicate)
    return process


def _words(*numbers):
    return np.array(numbers, np.int64).tobytes()


def _describe(tensor, buffers):
    if tensor is None:
        return _words(-1)
    width = tensor.dtype.itemsize
    place = (buffers.index(tensor.buffer), hint(tensor.offset) * width)
    geometry = map(hint, (*tensor.shape, *tensor.strides))
    return _words(tensor.ndim, *place, native.type_code(tensor.dtype), width * 8, *geometry)


def _run_task(task, memory, level):
    tensors = [*task.inputs, *task.outputs]
    buffers = list(dict.fromkeys(tensor.buffer for tensor in tensors if tensor))
    params = [native.param_bits(hint(p) if isinstance(p, Expr) else p) for p in task.action.params]
    message = [task.action.name.encode().ljust(64, b"\0"), level.encode().ljust(64, b"\0")]
    message.append(_words(len(buffers)))
    for buffer in buffers:
        message += [_words(len(memory(buffer))), memory(buffer)]
    message.append(_words(len(task.inputs), len(task.outputs)))
    message += [_describe(tensor, buffers) for tensor in tensors]
    message.append(_words(8 * len(params), *params))
    server = _server()
    server.stdin.write(b"".join(message))
    server.stdin.flush()
    status = server.stdout.read(8)
    if not status:
        _server.cache_clear()
        raise AssertionError(f"{task.action.name} died on {level}")
    for buffer in buffers:
        memory(buffer)[:] = server.stdout.read(len(memory(buffer)))
    assert status == _words(0), f"{task.action.name} failed on {level}"


def levels_for(program):
    """The levels whose builds differ for this Program; none if it has other tasks than kernels."""
    actions = [task.action for task in program.tasks]
    if not all(isinstance(action, NativeCall) for action in actions):
        return []
    sources = {ROOT / f"csrc/kernels/{native.kernel_source(action.name)}.c" for action in actions}
    return list(LEVELS) if any(map(_has_dot_products, sources)) else ["neon"]


def run(plan, arrays, level):
    """The outputs for the very arrays that `plan` was made for."""
    program, externals = plan
    given = {x.buffer: array for x, array in zip(program.inputs, arrays, strict=True)}

    @functools.cache
    def memory(buffer):
        if buffer.weight is not None:
            return bytearray(externals.weights[buffer.weight].array.tobytes())
        if buffer.kind is BufferKind.INPUT:
            return bytearray(given[buffer].tobytes())
        return bytearray(b"\xff" * hint(buffer.size))

    for task in program.tasks:
        if any(x and hint(x.size) for x in task.outputs):
            _run_task(task, memory, level)
    return [
        np.frombuffer(memory(x.buffer), x.dtype).reshape([hint(dim) for dim in x.shape])
        for x in program.outputs
    ]
