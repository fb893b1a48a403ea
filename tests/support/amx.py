"""Gives any CPU the kernels for AMX, built from their own sources on a C model of the instructions.

They extend this CPU's best level, as in `matmul_bfloat16[avx2+amx]`. A test asks for them with
the fixture `amx`, and a fresh process with `install`. Real tiles are used where there are any.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
from unittest import mock

from filelock import FileLock

from ms_dispatch import native, operators
from ms_dispatch.dispatch.registry import restoring
from ms_dispatch.native import _native, processor, tables
from ms_dispatch.opdef import definition
from tests.support.kernel_tables import kernels_in
from tests.support.needs import ROOT

IS_REAL = "amx" in native.cpu_features()
FLAGS = ["-std=c11", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-Wall", "-Werror"]
FLAGS += [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'csrc/include'}", "-DMSD_AMX=1"]
FLAGS += [] if IS_REAL else ["-DMSD_AMX_MODEL"]
FLAGS += {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}.get(native.levels()[-1], [])


def library_of(source, mode=ctypes.RTLD_LOCAL):
    """It is kept under build/ for as long as all that it includes stays the same."""
    command = ["cc", *FLAGS, "-O1", f"-DMSD_TABLE=table_{source.stem}", source]
    listed = subprocess.check_output([*command, "-MM"], text=True).split()[1:]
    contents = [(ROOT / word).read_bytes() for word in listed if word != "\\"]
    digest = hashlib.sha256(repr((command, contents)).encode()).hexdigest()[:16]
    library = ROOT / f"build/amx/{source.stem}-{digest}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.parent / "lock"):
        if not library.exists():
            partial = library.with_suffix(".part")
            subprocess.run([*command, "-shared", "-o", partial, "-lm"], check=True)
            os.replace(partial, library)
    return ctypes.CDLL(str(library), mode)


def permit(library, is_permitted=True):
    ctypes.c_int.in_dll(library, "msd_amx_model_is_permitted").value = is_permitted


@functools.cache
def _libraries():
    # It defines the functions that kernels share, which the native module keeps hidden.
    library_of(ROOT / "csrc/kernels/linalg/gemm.c", ctypes.RTLD_GLOBAL)
    return {
        f"{source.parent.name}/{source.stem}": library_of(source)
        for source in sorted(ROOT.glob("csrc/kernels/*/*.c"))
        if re.search(r"#define MSD_EXTENSIONS .*amx", source.read_text())
    }


class Machine:
    """Stands in for the native module, and so for the CPU and the system."""

    def __init__(self, grants):
        self.grants, self.requests = grants, 0
        self._levels = [(level, True) for level in (*tables._allowed_builds(), "model")]
        for library in _libraries().values():
            permit(library, False)

    def isa_levels(self):
        return self._levels

    def has_separate_adders(self):
        return False

    def builtin_kernels(self):
        found = [each for each in _native.builtin_kernels() if each[2] != "avx512amx"]
        for source, library in _libraries().items():
            listed = kernels_in(library, f"table_{source.partition('/')[2]}")
            found += [(name, source, "model", address) for name, address in listed]
        return found

    def request_amx(self):
        self.requests += 1
        for library in _libraries().values():
            permit(library, self.grants)
        return self.grants


def _forget_the_machine():
    for each in (*vars(tables).values(), processor.cpu_name):
        if hasattr(each, "cache_clear"):
            each.cache_clear()


def install(grants=True):
    """For the ops that are loaded from here on. Gives the Machine, unless the tiles are real."""
    if IS_REAL:
        return None
    tables._EXTENDED = tables._EXTENDED | {"model": (native.levels()[-1], "amx")}
    tables._native = Machine(grants)
    os.environ.pop("MS_DISPATCH_ISA", None)
    _forget_the_machine()
    return tables._native


@contextlib.contextmanager
def modelled(grants=True):
    """As `install`, for all ops, but only within the block."""
    if IS_REAL:
        yield None
        return
    loaded = operators.load_all()
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_the_machine)
        stack.enter_context(restoring())
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(
            mock.patch.multiple(tables, _native=_native, _EXTENDED=tables._EXTENDED)
        )
        machine = install(grants)
        # What ms_dispatch registers itself is never undone.
        with mock.patch.object(definition, "definition_source", lambda _: f"{__file__}:1"):
            for operator in loaded:
                for variants in operator._variants:
                    if variants.extension == "amx":
                        operator._register(operator.publish(), variants)
        yield machine
