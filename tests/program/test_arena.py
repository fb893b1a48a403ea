import random

import numpy as np
import pytest

from ms_dispatch.program import Buffer, BufferKind, KernelRef, Provider, PythonCall, Task, Tensor
from ms_dispatch.program.arena import Lead, fixed_offsets, lay_out
from ms_dispatch.program.tasks import ActivateStreams, Jump, Label


def tensor(size=64):
    return Tensor(Buffer(BufferKind.ARENA, size), np.dtype(np.uint8), (size,), (1,))


def step(inputs, output, in_place=()):
    return Task(
        PythonCall(KernelRef(Provider.PYTHON, "step")), tuple(inputs), (output,), None, in_place
    )


def control(action):
    return Task(action, (), (), None)


def ranges(arena, size_of=lambda buffer: buffer.size):
    """Where each buffer lies, worked out as the executor does."""
    placed = {}
    for buffer in arena:
        ends = [placed[lower].stop for lower in buffer.below]
        start = placed[buffer.overwrites].start if buffer.overwrites else max(ends, default=0)
        placed[buffer] = range(start, start + size_of(buffer))
    return placed


def overlap(placed, x, y):
    a, b = placed[x.buffer], placed[y.buffer]
    return a.start < b.stop and b.start < a.stop


def test_a_chain_needs_two_buffers_or_one_in_place():
    for in_place, total in (((), 128), ((0,), 64)):
        chain = [tensor() for _ in range(9)]
        tasks = [step(chain[at - 1 : at], x, in_place if at else ()) for at, x in enumerate(chain)]
        assert max(span.stop for span in ranges(lay_out(tasks)).values()) == total


@pytest.mark.parametrize("reach", [3, 400])
def test_buffers_that_are_live_together_never_overlap_at_any_sizes(reach):
    rng, made, tasks, last_read = random.Random(reach), [], [], {}
    for index in range(400):
        inputs = rng.choices(made[-reach:], k=2) if made else []
        made.append(tensor(64 * rng.randint(0, 20)))
        tasks.append(step(inputs, made[-1]))
        last_read.update(dict.fromkeys(inputs, index))
    arena = lay_out(tasks)
    for placed in (ranges(arena), ranges(arena, lambda _: 64 * rng.randint(1, 99))):
        for index, x in enumerate(made):
            live_with_it = made[index + 1 : last_read.get(x, index) + 1]
            assert not any(overlap(placed, x, y) for y in live_with_it if x.size and y.size)


def test_a_wide_graph_has_a_linear_description_and_still_reuses_memory():
    parts = [tensor() for _ in range(3000)]
    tasks = []
    for part in parts:
        scratch = tensor(6400)
        tasks += [step([], scratch), step([scratch], part)]
    arena = lay_out([*tasks, step(parts, tensor())])
    assert sum(len(buffer.below) for buffer in arena) < 50 * len(arena)
    assert max(span.stop for span in ranges(arena).values()) < 1.1 * 64 * len(parts)


def test_what_enters_or_leaves_a_loop_is_live_throughout():
    outer, early, middle, table, late = (tensor() for _ in range(5))
    head = Label()
    body = [
        step([outer], early, (0,)),
        step([early], middle),
        step([middle], table),
        step([], late),
    ]
    tasks = [step([], outer), control(head), *body, control(Jump(head)), step([table], tensor())]
    placed = ranges(lay_out(tasks))
    assert not any(
        overlap(placed, kept, x) for kept in (outer, table) for x in (early, middle, late)
    )
    assert overlap(placed, late, early) or overlap(placed, late, middle)


def test_nothing_is_reused_while_streams_are_active():
    a, b, c, after = (tensor() for _ in range(4))
    region = [step([], a), step([a], b, (0,)), step([], c)]
    tasks = [control(ActivateStreams(2)), *region, control(ActivateStreams(1)), step([], after)]
    placed = ranges(lay_out(tasks))
    assert sorted(placed[x.buffer].start for x in (a, b, c)) == [0, 64, 128]
    assert placed[after.buffer].start == 0


def test_a_search_is_safe_never_higher_and_sometimes_lower():
    def height(seed, search):
        rng, made, tasks = random.Random(seed), [], []
        for _ in range(30):
            reads = rng.sample(made[-5:], min(len(made), 2))
            made.append(tensor(64 * rng.randrange(1, 40)))
            tasks.append(step(reads, made[-1]))
        if search:
            placed = {x: range(at, at + x.size) for x, at in fixed_offsets(tasks).items()}
        else:
            placed = ranges(lay_out(tasks))
        for at, task in enumerate(tasks):
            live = {x for later in tasks[at:] for x in later.inputs if x in made[:at]}
            assert not any(overlap(placed, x, task.outputs[0]) for x in live)
        return max(span.stop for span in placed.values())

    savings = [height(seed, False) - height(seed, True) for seed in range(20)]
    assert min(savings) >= 0 and max(savings) > 0


def test_a_result_overlaps_an_input_that_dies_with_its_lead():
    x, y = tensor(1024), tensor(1024)
    tasks, lead = [step([], x), step([], y), step([x], y)], Lead(y.buffer, x.buffer, 100, (1, 2))
    assert fixed_offsets(tasks, [lead]) == {y.buffer: 0, x.buffer: 128}
    offsets = fixed_offsets([*tasks, step([x], y)], [lead])
    assert abs(offsets[x.buffer] - offsets[y.buffer]) == x.buffer.size, "x is read again"
