"""The instructions of AMX, or their model where the CPU lacks them."""

import ctypes
import functools
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ms_dispatch import native
from ms_dispatch.native import _native
from tests.support import amx
from tests.support.models import random
from tests.support.needs import ROOT

PROBE = Path(__file__).with_name("amx_probe.c")
SHAPES = [(16, 16, 16), (3, 5, 7)]


@functools.cache
def probe():
    library = amx.library_of(PROBE)
    if amx.IS_REAL:
        assert native.is_permitted("amx")
    else:
        amx.permit(library)
    return library


def multiplied(instruction, sums, left, right):
    """The last axis of `left` and `right` has the parts of one element."""
    result = sums.copy()
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (result, left, right)]
    probe().multiply(instruction, *pointers, *left.shape[:2], right.shape[1])
    return result


def upper_halves(x):
    return (x.view(np.uint32) >> 16).astype(np.uint16)


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
@pytest.mark.parametrize(("instruction", "dtype"), [(1, np.uint8), (2, np.int8)])
def test_products_of_bytes_are_exact_and_wrap(instruction, dtype, rows, depth, columns):
    rng = np.random.default_rng(0)
    left = rng.integers(0, 256, (rows, depth, 4)).astype(dtype)
    right = rng.integers(-128, 128, (depth, columns, 4)).astype(np.int8)
    sums = np.full((rows, columns), 2**31 - 5, np.int32)
    want = sums + np.einsum("mkp,knp->mn", left.astype(np.int64), right)
    assert (multiplied(instruction, sums, left, right) == want.astype(np.int32)).all()


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_even_and_odd_terms_of_bfloat16_are_summed_apart(rows, depth, columns):
    left, right = upper_halves(random(rows, depth, 2)), upper_halves(random(depth, columns, 2))
    a, b = ((x.astype(np.uint32) << 16).view(np.float32) for x in (left, right))
    sums, chains = random(rows, columns), np.zeros((rows, columns, 2), np.float32)
    for k in range(depth):
        chains += a[:, k, None] * b[k]
    assert (multiplied(0, sums, left, right) == sums + chains.sum(-1)).all()


def test_subnormal_operands_and_sums_are_zeros():
    left = upper_halves(np.float32([[[1e-39, 1e-30]]]))
    right = upper_halves(np.float32([[[1e30, 1e-10]]]))
    assert multiplied(0, np.float32([[1e-40]]), left, right) == 0


def test_a_released_tile_faults():
    script = "from tests.native.test_amx import probe; probe().zero_after_release()"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode < 0
    assert amx.IS_REAL or "must configure the tile" in done.stderr


if platform.machine() == "x86_64" and sys.platform == "linux":

    def test_the_wrappers_assemble_to_what_the_manual_names(tmp_path):
        """Intel's syntax has the operands in the manual's order."""
        command = ["cc", "-O2", f"-I{ROOT / 'csrc'}", "-c", PROBE, "-o", tmp_path / "probe.o"]
        subprocess.run(command, check=True)
        code = subprocess.check_output(["objdump", "-dMintel", tmp_path / "probe.o"], text=True)
        for product in ("tdpbf16ps", "tdpbusd", "tdpbssd"):
            assert re.search(rf"{product} +tmm7,tmm0,tmm3", code)
        assert re.search(r"tileloaddt1 +tmm0,\[", code) and re.search(r"tilestored .*,tmm7", code)

    def test_detection_agrees_with_linux():
        flags = set(Path("/proc/cpuinfo").read_text().split())
        has_tiles = {"amx_tile", "amx_int8", "amx_bf16", "avx512_vnni"} <= flags
        is_built = any(build == "avx512amx" for _, _, build, _ in _native.builtin_kernels())
        assert dict(_native.isa_levels())["avx512amx"] == (has_tiles and is_built)
