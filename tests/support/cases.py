"""Checks a built-in op's native kernels against its reference, on every ISA level."""

import contextlib
import os

import numpy as np

from ms_dispatch import native, operators, runtime
from ms_dispatch.dispatch import Place, entry_of, rank_kernels
from ms_dispatch.dispatch.registry import restoring
from ms_dispatch.graph import Constant, constant_spec
from ms_dispatch.opdef.rules import as_tuple
from tests.aarch64 import emulator


def assert_close(got, want, rtol=1e-5, atol=1e-6, label=""):
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    if want.dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol, atol, err_msg=label)
    else:
        np.testing.assert_array_equal(got, want, err_msg=label)


def fitting_kernels(key, inputs, attributes, constants=()):
    """Every native kernel that can run on these inputs, best first.

    `constants` are the positions of the inputs that are weights.
    """
    op = operators.load(key).publish()
    specs = [None if x is None else constant_spec(x) for x in inputs]
    verdicts = rank_kernels(op, op.kernels, (Place("cpu"),), specs, attributes, planning=True)
    fed = {at for at, x in enumerate(inputs) if x is not None and at not in constants}
    kernels = {
        kernel.function: None
        for kernel, accepted, *_ in verdicts
        if accepted and kernel.native and fed.isdisjoint(kernel.declared.weights)
    }
    levels = {kernel.level for kernel in kernels}
    assert levels == set(native.levels()), f"{key} has native kernels for {levels} only"
    return list(kernels)


@contextlib.contextmanager
def removed(op, which):
    """Takes out the kernels whose names `which` picks, of an op or of a built-in one's key."""
    entry = operators.load(op).publish() if isinstance(op, str) else entry_of(op)
    gone = [
        kernel for kernel in entry.kernels if kernel is not entry.reference and which(kernel.name)
    ]
    assert gone
    with restoring():
        for kernel in gone:
            kernel.public.remove()
        yield


def native_kernels(key, inputs, attributes, constants=()):
    """The best native kernel of each ISA level for these inputs."""
    best = {}
    for kernel in fitting_kernels(key, inputs, attributes, constants):
        best.setdefault(kernel.level, kernel)
    return list(best.values())


def check_op(
    key, *inputs, constants=(), rtol=1e-5, atol=1e-6, threads=(1, 2), runs=None, **attributes
):
    """Runs every kernel that fits with guard bytes, and returns the reference's answer.

    `constants` are the positions of the inputs that the kernel sees as weights. A kernel
    whose name starts with `runs` must be among them.
    """
    definition = operators.load(key)
    inputs, attributes = definition.signature.normalized(inputs, attributes)
    with np.errstate(all="ignore"):
        want = definition.reference(*inputs, **attributes)
    before = [None if x is None else x.copy() for x in inputs]
    slots = [
        Constant(x.copy()) if at in constants and x is not None else x is not None
        for at, x in enumerate(inputs)
    ]
    arrays = [x for x, slot in zip(inputs, slots, strict=True) if slot is True]
    kernels = fitting_kernels(key, inputs, attributes, constants)
    assert runs is None or any(kernel.name.startswith(runs) for kernel in kernels)
    for kernel in kernels:
        plan = kernel.runner.plan(slots, attributes, arrays)
        for route, got in runs_of(plan, arrays, kernel.level, threads):
            assert got, f"{key} gave no output"
            for result, expected in zip(got, as_tuple(want), strict=False):
                assert_close(result, expected, rtol, atol, f"{kernel.name} on {route}")
    for x, copy in zip(inputs, before, strict=True):
        assert x is None or x.tobytes() == copy.tobytes(), f"{key} modified an input"
    return want


def runs_of(plan, arrays, level, threads=(1, 2)):
    """Each way to run a Program, with its outputs.

    MSD_TEST_AARCH64 and MSD_TEST_AVX512 ask for the emulated ones alone.
    """
    if os.environ.get("MSD_TEST_AVX512") and level != "avx512":
        return
    if not os.environ.get("MSD_TEST_AARCH64"):
        for count in threads:
            function = runtime.Function(lambda _: plan, threads=count, guard_bytes=True)
            yield f"{level}, {count} threads", function(*arrays)
    elif level == native.levels()[0]:
        for emulated in emulator.levels_for(plan.program):
            yield emulated, emulator.run(plan, arrays, emulated)
