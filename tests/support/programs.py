"""Programs written by hand, out of Python functions and the kernels of probe_kernels.c."""

import functools
import os
import subprocess
import tempfile

import numpy as np

from ms_dispatch import native, runtime
from ms_dispatch.lowering.context import ProgramBuilder
from ms_dispatch.program import BufferKind, KernelRef, NativeCall, Provenance, Provider, Task
from ms_dispatch.program.inputs import Inputs
from tests.support.needs import ROOT


def build_probes(folder, *flags):
    library = os.path.join(folder, "probes.so")
    source, headers = ROOT / "tests/runtime/probe_kernels.c", native.csrc_folder() / "include"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{headers}", *flags, source, "-o", library], check=True
    )
    return library


@functools.cache
def probe_library():
    """The path that the probes were loaded from. Its file is gone."""
    with tempfile.TemporaryDirectory() as folder:
        library = build_probes(folder)
        native.load_library(library)
    return library


def probes():
    return {kernel.name: kernel for kernel in native.load_library(probe_library())}


class Sketch:
    """A Program being written for some arguments. Every size of theirs is a symbol."""

    def __init__(self, arguments):
        self.inputs = Inputs()
        self.specs = [self.inputs.add(argument) for argument in arguments]
        self.builder = ProgramBuilder(self.inputs)
        self.externals = self.builder.externals
        self.temporary = self.builder.allocate

    def output(self, dtype, shape):
        tensor = self.temporary(dtype, shape)
        tensor.buffer.kind = BufferKind.OUTPUT
        return tensor

    def add(self, action, inputs=(), outputs=(), macs=0):
        """Adds a task whose node is called "n0", "n1" and so on. Gives its first output."""
        name = f"n{len(self.builder.tasks)}"
        provenance = Provenance("sketched", None, "Sketch", (name,), "")
        self.builder.tasks.append(Task(action, (*inputs,), (*outputs,), provenance, macs=macs))
        return outputs[0] if outputs else None

    def probe(self, name, inputs=(), shape=(1,), params=(), macs=0, **attributes):
        kernel = KernelRef(Provider.PLUGIN, name, library=probe_library())
        call = NativeCall(kernel, tuple(params), attributes)
        return self.add(call, inputs, [self.output(np.int64, shape)], macs)

    def map(self, function, x, last=False):
        """A Python task whose result is like `x`: an output if it is the `last`."""
        result = (self.output if last else self.temporary)(x.dtype, x.shape)
        return self.add(self.externals.python(function), [x], [result])


def planner(write):
    """`write(sketch, *inputs)` adds the tasks, and returns the outputs."""

    def plan(arguments):
        plan.calls += 1
        sketch = Sketch(arguments)
        return sketch.builder.finish(write(sketch, *sketch.inputs.operands))

    plan.calls = 0
    return plan


def function_of(write, threads=1, **options):
    return runtime.Function(planner(write), threads, **options)
