"""Gives a CPU with AVX2 the kernels for AVX-512, VNNI and AMX, built on a C model of those.

With MSD_TEST_AVX512 set, tests run as on a machine that has them all. The sources keep their
64-byte vectors, which the compiler splits. Only intrinsics and assembly are replaced.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

from ms_dispatch.native import _native, tables
from tests.support.kernel_tables import kernels_in
from tests.support.needs import ROOT

FOLDER = ROOT / "build/avx512"
FLAGS = ["-std=c11", "-O1", "-march=x86-64-v3", "-ffp-contract=off", "-fno-math-errno", "-fPIC"]
FLAGS += ["-Wno-psabi", "-Werror=implicit-function-declaration"]
# A wider vector needs a stricter alignment, and may overrun an array that suits narrower ones.
FLAGS += ["-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover"]
FLAGS += [f"-I{FOLDER / 'csrc'}", f"-I{FOLDER / 'csrc/include'}"]
FLAGS += ["-include", str(ROOT / "tests/avx512/model.h")]
BUILD_FLAGS = {
    "avx512": [],
    "avx512vnni": ["-DMODEL_VNNI"],
    "avx512amx": ["-DMODEL_VNNI", "-DMSD_AMX=1", "-DMSD_AMX_MODEL"],
}
VECTOR_ASSEMBLY = re.compile(r'__asm__ volatile\("(\w*)[^"]*" : ("\+v".*)\)')
SUBSTITUTIONS = {
    r"\b_mm(512_|_(?=maskz?_))": "model_",
    r"vector_size\(VECTOR_BYTES\)\)": "vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES))",
    # Inlined and unrolled, the split vectors would take many minutes to compile.
    r"always_inline": "unused",
    r"GCC unroll \d+": "GCC unroll 1",
}


def _modelled_instruction(match):
    instruction, operands = match[1], re.findall(r'v"\((\w+)\)', match[2])
    return f"model_{instruction}({', '.join(operands)})" if instruction else "(void)0"


def translated(source):
    text = VECTOR_ASSEMBLY.sub(_modelled_instruction, source.read_text())
    for pattern, replacement in SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    return text


def _translate_sources():
    for source in ROOT.glob("csrc/**/*.[ch]"):
        target = FOLDER / source.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(translated(source))


def _table_name(source, build):
    return f"table_{source.partition('/')[2]}_{build}"


def _object_of(source, build):
    """It is kept for as long as all that it includes stays the same."""
    table = _table_name(source, build)
    command = ["cc", *FLAGS, *BUILD_FLAGS[build], f"-DMSD_TABLE={table}"]
    command.append(FOLDER / f"csrc/kernels/{source}.c")
    listed = subprocess.check_output([*command, "-MM"], text=True).split()[1:]
    contents = [(ROOT / word).read_bytes() for word in listed if word != "\\"]
    digest = hashlib.sha256(repr((command, contents)).encode()).hexdigest()[:16]
    target = FOLDER / f"{table}-{digest}.o"
    if not target.exists():
        subprocess.run([*command, "-c", "-o", target], check=True)
    return target


def _library_of(builds):
    FOLDER.mkdir(parents=True, exist_ok=True)
    library = FOLDER / "kernels.so"
    with open(FOLDER / "lock", "w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _translate_sources()
        objects = pool.map(lambda each: _object_of(*each), builds)
        subprocess.run(["cc", *FLAGS, "-shared", "-o", library, *objects, "-lm"], check=True)
        return ctypes.CDLL(str(library))


class Machine:
    """Stands in for the native module, and so for the CPU and the system."""

    def __init__(self):
        kernels = _native.builtin_kernels()
        self._kernels = [each for each in kernels if each[2] not in BUILD_FLAGS]
        builds = sorted(
            {(source, build) for _, source, build, _ in kernels if build in BUILD_FLAGS}
        )
        self._library = _library_of(builds)
        for source, build in builds:
            listed = kernels_in(self._library, _table_name(source, build))
            self._kernels += [(name, source, build, address) for name, address in listed]

    def isa_levels(self):
        return [(level, True) for level, _ in _native.isa_levels()]

    def has_separate_adders(self):
        return False

    def builtin_kernels(self):
        return self._kernels

    def request_amx(self):
        ctypes.c_int.in_dll(self._library, "msd_amx_model_is_permitted").value = True
        return True


def install():
    """Must come before anything has asked for the ISA levels."""
    tables._native = Machine()
    from ms_dispatch.fusion import compiler

    # What is compiled at run time must run on this CPU.
    compiler._FLAGS_OF_LEVEL["avx512"] = compiler._FLAGS_OF_LEVEL["avx2"]
