"""`explain` as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from ms_dispatch.cli.output import Row
from ms_dispatch.graph import hint
from ms_dispatch.plan.report import explained
from ms_dispatch.program import Buffer, BufferKind, Program, Task, Tensor
from ms_dispatch.program.arena import ALIGNMENT
from ms_dispatch.text import printable

_MAX_NODES_SHOWN = 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6778; --paper: #fff;
  --rule: #e1e5ec; --panel: #f5f7fa; --tuned: #3572d4; --slow: #c8501a; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa4b5; --paper: #14181f;
  --rule: #2b323e; --panel: #1c222c; --tuned: #6ea1f2; --slow: #f08a54; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 90rem; margin: 0 auto; padding: 1.5rem; }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin: 2rem 0 .25rem; }
p, small, th, dt, .axis { color: var(--faint); }
p { margin: .25rem 0 .75rem; }
dl { display: flex; flex-wrap: wrap; gap: .75rem; margin: 1rem 0 0; }
dl div { background: var(--panel); border-radius: 6px; padding: .6rem 1rem; min-width: 8rem; }
dd { margin: 0; font-size: 1.35rem; font-weight: 600; }
svg { display: block; width: 100%; height: 16rem; background: var(--panel); }
rect { fill: var(--tuned); fill-opacity: .6; stroke: var(--paper); stroke-width: .75;
  vector-effect: non-scaling-stroke; }
a:hover rect { fill-opacity: 1; }
.axis { display: flex; justify-content: space-between; font-size: .85rem; }
table { border-collapse: collapse; width: 100%; }
th { position: sticky; top: 0; background: var(--paper); text-align: left; font-weight: 500; }
th, td { padding: .35rem .6rem; border-bottom: 1px solid var(--rule); vertical-align: top; }
td { overflow-wrap: break-word; }
td.nodes, small { overflow-wrap: anywhere; }
td.nodes { width: 26%; }
small { display: block; }
tr { scroll-margin-top: 3rem; }
tr:target { background: var(--panel); }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.time { width: 14%; min-width: 5rem; }
.bar { height: .8rem; margin-top: .25rem; background: var(--tuned); border-radius: 0 3px 3px 0; }
.slow .bar { background: var(--slow); }
.slow .kernel { color: var(--slow); }
summary { cursor: pointer; color: var(--faint); }
"""


@dataclass(frozen=True)
class Step:
    """A task, the Program that it belongs to, and its time."""

    program: Program
    task: Task
    microseconds: float

    def row(self, index: int) -> Row:
        origin = explained(self.task)
        return {
            "task": index,
            "op": origin.op,
            "kernel": origin.kernel,
            "place": str(origin.place),
            "us": round(self.microseconds, 2),
            "nodes": list(origin.nodes),
            "reason": origin.reason,
            "source": origin.source,
        }


@dataclass
class _Block:
    """An arena buffer: its bytes, and the first and last steps that use it."""

    start: int
    size: int
    first: int
    last: int


def render(title: str, steps: Sequence[Step], fallbacks: Sequence[str]) -> str:
    blocks = _blocks(steps)
    arena = max((block.start + block.size for block in blocks), default=0)
    figures = {
        "Tasks": f"{len(steps):,}",
        "Time in tasks": f"{sum(step.microseconds for step in steps):,.1f} µs",
        "Arena": _bytes(arena),
        "Nodes on NumPy": f"{len(fallbacks):,}",
    }
    longest = max((step.microseconds for step in steps), default=0) or 1
    return "\n".join(
        [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{_text(title)}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{_text(title)}</h1><dl>",
            *(f"<div><dt>{name}</dt><dd>{figure}</dd></div>" for name, figure in figures.items()),
            "</dl><h2>Arena</h2>",
            *_picture(blocks, steps, arena),
            "<h2>Tasks</h2><table><thead><tr>",
            '<th class="number">#</th><th>Op</th><th>Kernel</th><th class="number">µs</th>',
            '<th class="time">Time</th><th>Nodes</th><th>Why</th></tr></thead><tbody>',
            *(_table_row(index, step, longest) for index, step in enumerate(steps)),
            "</tbody></table></body></html>",
        ]
    )


def _blocks(steps: Sequence[Step]) -> list[_Block]:
    """A Program that is reached from another has an arena of its own, drawn on top."""
    starts: dict[Buffer, int] = {}
    top = 0
    for program in dict.fromkeys(step.program for step in steps):
        base = top
        for buffer in program.arena:
            end = max((starts[below] + hint(below.size) for below in buffer.below), default=base)
            aligned = -(-end // ALIGNMENT) * ALIGNMENT
            starts[buffer] = starts[buffer.overwrites] if buffer.overwrites else aligned
            top = max(top, starts[buffer] + hint(buffer.size))
    blocks: dict[Buffer, _Block] = {}
    for index, step in enumerate(steps):
        for operand in (*step.task.inputs, *step.task.outputs):
            if isinstance(operand, Tensor) and operand.buffer.kind is BufferKind.ARENA:
                buffer = operand.buffer
                block = _Block(starts[buffer], hint(buffer.size), index, index)
                blocks.setdefault(buffer, block).last = index
    return list(blocks.values())


def _picture(blocks: Sequence[_Block], steps: Sequence[Step], arena: int) -> Iterator[str]:
    if not arena:
        yield "<p>This plan needs no memory beyond its inputs and outputs.</p>"
        return
    yield (
        "<p>Each block is a buffer: across, the tasks that need it; upwards, where it lies, "
        f"from 0 to {_bytes(arena)}. Click one to go to the task that writes it.</p>"
    )
    yield f'<svg viewBox="0 0 {len(steps)} 100" preserveAspectRatio="none" aria-label="The arena">'
    for block in blocks:
        top, height = 100 * (1 - (block.start + block.size) / arena), 100 * block.size / arena
        writer = _text(steps[block.first].task.provenance.op)
        yield (
            f'<a href="#task-{block.first}"><rect x="{block.first}" y="{top:.3f}" '
            f'width="{block.last + 1 - block.first}" height="{height:.3f}"><title>'
            f"{_bytes(block.size)} from {writer}, tasks {block.first} to {block.last}"
            "</title></rect></a>"
        )
    yield f'</svg><div class="axis"><span>task 0</span><span>task {len(steps) - 1}</span></div>'


def _table_row(index: int, step: Step, longest: float) -> str:
    origin = explained(step.task)
    shown, rest = origin.nodes[:_MAX_NODES_SHOWN], origin.nodes[_MAX_NODES_SHOWN:]
    nodes = _text(", ".join(shown))
    if rest:
        nodes += f"<details><summary>{len(rest)} more</summary>{_text(', '.join(rest))}</details>"
    kind = "slow" if origin.place and origin.place.target == "reference" else "tuned"
    source = "/".join(origin.source.split("/")[-2:])
    return (
        f'<tr id="task-{index}" class="{kind}"><td class="number">{index}</td>'
        f"<td>{_text(origin.op)}</td>"
        f'<td class="kernel">{_text(origin.kernel)}<small>{_text(str(origin.place))}</small></td>'
        f'<td class="number">{step.microseconds:,.2f}</td>'
        f'<td><div class="bar" style="width: {step.microseconds / longest:.1%}"></div></td>'
        f'<td class="nodes">{nodes}</td>'
        f"<td>{_text(origin.reason)}<small>{_text(source)}</small></td></tr>"
    )


def _text(name: str) -> str:
    return escape(printable(name))


def _bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"
