"""`export_c`: from a model to a folder of C."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ms_dispatch.codegen.backend import CoderBackend
from ms_dispatch.codegen.example import example_files
from ms_dispatch.codegen.fallbacks import widens_weights
from ms_dispatch.codegen.folder import write_files
from ms_dispatch.codegen.in_place import with_stores_in_place
from ms_dispatch.codegen.interface import Interface, check_state, interface_of, stand_ins
from ms_dispatch.codegen.known_answers import known_answers
from ms_dispatch.codegen.layers import Layer, layers_of, print_layers
from ms_dispatch.codegen.left_out import warn_of_kernels_left_out
from ms_dispatch.codegen.project import Project
from ms_dispatch.codegen.registry import find_target
from ms_dispatch.codegen.report import LayerFigures, Report
from ms_dispatch.codegen.selftest import selftest_files
from ms_dispatch.codegen.sources import function_source, is_captured, model_source
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Graph
from ms_dispatch.plan import Planner
from ms_dispatch.plan.segment import Segment
from ms_dispatch.program import Task, Tensor
from ms_dispatch.program.inputs import Inputs
from ms_dispatch.runtime import Plan
from ms_dispatch.runtime.kernel import TaskMaker

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from onnx import ModelProto

#: A header of one of these names would hide the C library's or the compiler's.
_RESERVED_NAMES = (
    *("alloca", "arm_acle", "arm_neon", "assert", "complex", "ctype", "endian", "errno"),
    *("features", "fenv", "float", "immintrin", "inttypes", "limits", "locale", "malloc", "math"),
    *("memory", "newlib", "pthread", "sched", "setjmp", "signal", "stdalign", "stdarg"),
    *("stdatomic", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "strings"),
    *("threads", "time", "unistd", "wchar"),
)
_MAX_THREADS = 256
_SERIAL_TARGETS = ("portable", "cortex-m")
_NO_LAYERS = ("Copy", "DequantizeLinear")


def export_c(
    model: str | os.PathLike[str] | bytes | ModelProto | Callable[..., object],
    folder: str | os.PathLike[str],
    name: str = "net",
    target: str = "portable",
    shapes: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    threads: int = 1,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    example: tuple[object, ...] | None = None,
) -> Report:
    """Writes an ONNX model (a path, bytes or a ModelProto) or a captured function as C.

    `target` is "portable", "host", "cortex-m", or one that a user has registered. `shapes`
    fixes the shapes of a model's inputs, and `constants` their values. `state` maps outputs to the
    inputs that they become in the next run. A function needs only an `example` of its arguments.
    Reports what the C needs, or raises ExportError with the folder as it was.
    """
    load_plugins()
    by_name = {"shapes": shapes, "state": state, "constants": constants}
    _check_arguments(name, by_name, threads)
    writer = CWriter(name, find_target(target, ExportError), threads)
    if threads > 1 and target in _SERIAL_TARGETS:
        ignored = f"the built-in coders of {target!r} ignore threads={threads}; 'host' has threads"
        warnings.warn(ignored, stacklevel=2)
    if is_captured(model):
        if given := [argument for argument, mapping in by_name.items() if mapping]:
            raise ExportError(f"{given[0]}= is for models; a function needs only example=")
        source = function_source(model, example)
    elif example is not None and not callable(model):
        raise ExportError("example= is for captured functions; a model takes shapes=")
    else:
        if both := [
            each for each in (*(shapes or ()), *(state or {}).values()) if each in (constants or ())
        ]:
            raise ExportError(f"the input {both[0]!r} is a constant, so it takes no shape or state")
        source = model_source(model, state or {}, constants or {})
    graph = source.graph
    check_state(graph, source.state)
    backend = CoderBackend(graph, writer.target)
    program, externals = plan_program(graph, backend, shapes or {})
    program, steps = with_stores_in_place(program, backend.steps)
    interface = interface_of(source, program)

    make = TaskMaker(backend.snapshot.runtime_kernels, externals, "Assign")
    layers = layers_of([*program.tasks, *_state_updates(interface, make)], steps, writer)
    memory = print_layers(layers, interface, writer)
    starts = {
        x.name: layers[-1].context.constant(x.content)
        for x, _ in interface.states
        if x.content is not None and any(x.content.tobytes())
    }
    figures = map(partial(_figures, backend.in_float), layers, memory.live_bytes)
    report = Report(name, target, memory.size, tuple(figures))
    project = Project(graph, steps, writer, interface, layers, memory.size, starts)
    texts = project.files() | _companion_files(project)
    texts[f"{name}_report.txt"] = f"{report}\n"
    arguments, _ = stand_ins(graph, shapes or {})
    warn_of_kernels_left_out(graph, arguments, [step.node for step in steps])
    return replace(report, files=write_files(Path(folder), name, texts))


def plan_program(graph: Graph, backend: CoderBackend, shapes: Mapping[str, Sequence[int]]) -> Plan:
    """The one Program that serves all inputs of these shapes."""
    arguments, unfit_inputs = stand_ins(graph, shapes)
    backend.refusals.check_plannable(unfit_inputs)
    planner = Planner(graph, backend.snapshot, lazy_branches=False, backend=backend)
    whole = Segment(graph, [x.shape for x in arguments])
    return planner.plan_segment(whole, arguments, Inputs(opaque=True))


def _check_arguments(name: object, by_name: Mapping[str, object], threads: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise ExportError(f"name must be a C identifier that starts with a letter, not {name!r}")
    if name.lower() in _RESERVED_NAMES:
        raise ExportError(f"the name {name!r} is that of a header of the C library")
    for argument, given in by_name.items():
        if given is not None and not isinstance(given, Mapping):
            raise ExportError(f"{argument}= must be a mapping by name, not {given!r}")
    if not isinstance(threads, int) or not 1 <= threads <= _MAX_THREADS:
        raise ExportError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")


def _state_updates(interface: Interface, make: TaskMaker) -> list[Task]:
    """These come last, so a run that fails leaves the state as it was."""
    inputs, outputs = ([pair[side].tensor for pair in interface.states] for side in (0, 1))
    return make("assign", "keeps the state for the next run", outputs, inputs) if inputs else []


def _companion_files(project: Project) -> dict[str, str]:
    tasks = [layer.task for layer in project.layers]
    answers = known_answers(project.graph, tasks, project.steps, project.interface)
    if answers is None:
        warnings.warn("the model runs on no made-up input, so it gets no self-test", stacklevel=3)
        return example_files(project, None)
    return example_files(project, answers) | selftest_files(project, answers)


def _figures(in_float: Set[str], layer: Layer, ram_bytes: int) -> LayerFigures:
    task, coder = layer.task, type(layer.coder).__name__
    flash_bytes = layer.block.flash_bytes
    is_float = any(isinstance(y, Tensor) and y.dtype.kind == "f" for y in task.outputs)
    is_named = not in_float.isdisjoint(task.provenance.nodes) and layer.op not in _NO_LAYERS
    fell_back = (is_float and is_named) or widens_weights(layer.node, task)
    figures = ram_bytes, flash_bytes, int(task.macs)
    return LayerFigures(layer.op, task.provenance.nodes, coder, *figures, fell_back)
