"""`export_c`: from a model to a folder of C."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ms_dispatch import importer
from ms_dispatch.codegen.context import Context, Printout
from ms_dispatch.codegen.folder import write_files
from ms_dispatch.codegen.interface import Interface, check_state, interface_of, stand_ins
from ms_dispatch.codegen.memory import Memory, plan_memory
from ms_dispatch.codegen.planning import Step, TargetPlanner
from ms_dispatch.codegen.project import Block, Project
from ms_dispatch.codegen.refusals import refusal
from ms_dispatch.codegen.registry import (
    HOST,
    OperatorCoder,
    candidates,
    coders,
    onnx_name,
    precision_of,
)
from ms_dispatch.codegen.report import Layer, Report
from ms_dispatch.codegen.selftest import companion_files
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Node
from ms_dispatch.program import NativeCall, Provenance, Task, Tensor

#: A header of one of these names would hide the C library's.
_RESERVED_NAMES = (
    *("assert", "ctype", "endian", "errno", "features", "float", "limits", "math", "pthread"),
    *("sched", "stdarg", "stdatomic", "stddef", "stdint", "stdio", "stdlib", "string", "strings"),
    "time",
)
_MOST_THREADS = 256
#: The embedded kernels index with 32 bits.
_MOST_BYTES = 2**31 - 1


def export_c(
    model: Any,
    folder: str | os.PathLike[str],
    name: str = "net",
    target: str = "portable",
    shapes: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    threads: int = 1,
) -> Report:
    """Writes an ONNX model (a path, bytes or a ModelProto) as C, and reports what that needs.

    `target` is "portable", "host", "cortex-m", or one that a user's coder names. `shapes` fixes
    the shapes of inputs. `state` maps outputs to the inputs that they become in the next run.
    Raises ExportError, with the folder as it was, if the model cannot be exported.
    """
    _check_arguments(name, target, shapes, state, threads)
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    graph = importer.load(source).graph
    check_state(graph, state or {})
    arguments = stand_ins(graph, shapes or {}, target)
    planner = TargetPlanner(graph, target)
    program = planner.plan(arguments)
    interface = interface_of(graph, program, state or {})

    printout = Printout(name, target, threads)
    tasks = [*program.tasks, *_state_updates(interface)]
    blocks, memory = _print(_coders_of(tasks, planner.steps, target), interface, printout)
    report = Report(name, target, memory.size, tuple(map(_layer, blocks, memory.live_bytes)))
    project = Project(printout, interface, blocks, memory.size)
    texts = project.files(graph, planner.steps) | companion_files(project, graph, planner.steps)
    texts[f"{name}_report.txt"] = f"{report}\n"
    return replace(report, files=write_files(Path(folder), name, texts))


def _check_arguments(name: Any, target: Any, shapes: Any, state: Any, threads: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise ExportError(f"name must be a C identifier that starts with a letter, not {name!r}")
    if name.lower() in _RESERVED_NAMES:
        raise ExportError(f"the name {name!r} is that of a header of the C library")
    targets = sorted({str(key[0]) for key in coders})
    if target not in targets:
        raise ExportError(f"there is no target {target!r}; the targets are {', '.join(targets)}")
    for argument, given in (("shapes", shapes), ("state", state)):
        if given is not None and not isinstance(given, Mapping):
            raise ExportError(f"{argument}= must be a mapping by name, not {given!r}")
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise ExportError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}")


def _state_updates(interface: Interface) -> list[Task]:
    """These come last, so a run that fails leaves the state as it was."""
    return [
        Task(
            NativeCall("copy_memory", 0),
            (y.tensor,),
            (x.tensor,),
            Provenance("assign", None, "Assign", (), f"keeps {y.name} as the next {x.name}"),
        )
        for x, y in interface.states
    ]


def _coders_of(tasks: Sequence[Task], steps: Sequence[Step], target: str) -> list[OperatorCoder]:
    nodes = {task: step.node for step in steps for task in step.tasks}
    made: list[OperatorCoder] = []
    writers: dict[object, list[OperatorCoder]] = defaultdict(list)
    for task in tasks:
        node = nodes.get(task) or Node(task.provenance.op, [], [], names=task.provenance.nodes)
        coder = _coder_class(task, node, target)(task, node)
        read = (x.buffer for x in task.inputs if isinstance(x, Tensor))
        coder.producers = list(dict.fromkeys(each for buffer in read for each in writers[buffer]))
        for producer in coder.producers:
            producer.consumers.append(coder)
        for y in task.outputs:
            if isinstance(y, Tensor):
                writers[y.buffer].append(coder)
        made.append(coder)
    return made


def _coder_class(task: Task, node: Node, target: str) -> type[OperatorCoder]:
    chosen: type[OperatorCoder] | None = getattr(task.action, "attributes", {}).get("coder")
    found = candidates(target, precision_of(node), task.provenance.op)
    chosen = chosen or next((c for c in found if c.prints_lowered_tasks and c.accepts(node)), None)
    if chosen is None:
        raise refusal(target, [f"{node}: no coder is registered for its tasks"])
    return chosen


def _print(
    made: Sequence[OperatorCoder], interface: Interface, printout: Printout
) -> tuple[list[Block], Memory]:
    blocks = [Block(coder, Context(printout)) for coder in made]
    _for_each(blocks, "prepare", printout.target)
    scratch = [block.context.scratch for block in blocks]
    memory = plan_memory([coder.task for coder in made], scratch, interface)
    if memory.size > _MOST_BYTES and printout.target != HOST:
        raise refusal(printout.target, [f"it needs an arena of {memory.size:,} bytes"])
    printout.offsets = memory.offsets
    _for_each(blocks, "emit", printout.target)
    return blocks, memory


def _for_each(blocks: Sequence[Block], method: str, target: str) -> None:
    """Calls a method of each coder, and raises for all that refuse."""
    obstacles: dict[str, None] = {}
    for coder, context in blocks:
        outputs = coder.task.outputs
        if outputs and all(isinstance(y, Tensor) and y.size == 0 for y in outputs):
            continue
        try:
            getattr(coder, method)(context)
        except ExportError as error:
            obstacles[f"{coder.node}: {error}"] = None
        except Exception as error:
            error.add_note(f"in {type(coder).__name__}.{method}, for {coder.node}")
            raise
    if obstacles:
        raise refusal(target, obstacles)


def _layer(block: Block, ram_bytes: int) -> Layer:
    task = block.coder.task
    op, coder = onnx_name(task.provenance.op), type(block.coder).__name__
    return Layer(
        op, task.provenance.nodes, coder, ram_bytes, block.context.flash_bytes, int(task.macs)
    )
