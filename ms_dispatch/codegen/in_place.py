"""Lets a captured function's stores write in place, wherever the array that they change dies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ms_dispatch.codegen.backend import Step
from ms_dispatch.graph.traced import STORE
from ms_dispatch.program import Program
from ms_dispatch.program.coalescing import Coalescer


def with_stores_in_place(program: Program, steps: Sequence[Step]) -> tuple[Program, list[Step]]:
    """Every task keeps its position, so some copies are left with nothing to move."""
    if not any(step.node.op == STORE for step in steps):
        return program, list(steps)
    renamed = Coalescer(program.tasks, program.outputs, {}).renamed
    tasks = {
        task: replace(
            task, inputs=(*map(renamed, task.inputs),), outputs=(*map(renamed, task.outputs),)
        )
        for task in program.tasks
    }
    moved = [
        replace(
            step,
            tasks=[tasks[task] for task in step.tasks],
            inputs=[*map(renamed, step.inputs)],
            outputs=[*map(renamed, step.outputs)],
        )
        for step in steps
    ]
    return replace(
        program, tasks=[*tasks.values()], outputs=(*map(renamed, program.outputs),)
    ), moved
