"""What each task of a stage reads and writes on its turn, and the C that runs it then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ms_dispatch.codegen.rows.stages import Stage, Turn
from ms_dispatch.codegen.spelling import indented
from ms_dispatch.program import Buffer, BufferKind, Operand, Task, Tensor


@dataclass(frozen=True, slots=True)
class BandTask:
    """A task as its coder prints it in a stage: for a band, or for one row if it is pointwise."""

    stage: Stage
    turn: Turn
    task: Task
    #: For each tensor that moves from turn to turn, C for how many elements further on it lies.
    moves: Mapping[Tensor, str]
    #: C for the row of its first input that a window's pointer stands at.
    x_row: str

    @property
    def result(self) -> Tensor:
        result = self.task.outputs[0]
        assert isinstance(result, Tensor)
        return result

    @property
    def slides(self) -> bool:
        """Whether it makes room in a queue before it writes."""
        home = self.turn.home
        return home.capacity > home.height and self.stage.first_writer(home) is self.turn


def band_tasks(stage: Stage) -> list[BandTask]:
    writers = {turn.cut.result: turn for turn in stage.turns if turn.cut.result}
    buffers = {
        turn: Buffer(BufferKind.ARENA, turn.capacity * turn.row_bytes) if turn.capacity else result
        for result, turn in writers.items()
    }
    places = {result: (turn.home, buffers[turn.home]) for result, turn in writers.items()}
    return [_band_task(stage, turn, places) for turn in stage.turns]


def _band_task(stage: Stage, turn: Turn, places: Mapping[Buffer, tuple[Turn, Buffer]]) -> BandTask:
    """`places` gives the turn in whose buffer each result of the stage is made, and that buffer."""
    cut, moves, x_row = turn.cut, {}, "0"
    axis, window = cut.axis, cut.window

    def placed(x: Operand) -> Operand:
        nonlocal x_row
        if not isinstance(x, Tensor):
            return x
        step, row = 0, ""
        if axis is not None and x.size > 1:
            length = int(x.shape[axis]) // window.rows
            x, step, row = x.sliced(axis, 0, length), length * int(x.strides[axis]), "band_row"
        elif x.buffer is cut.result:
            step, row = int(x.size) // window.rows, "band_first"
        home, buffer = places.get(x.buffer, (None, x.buffer))
        x = replace(x, buffer=buffer)
        if home and home.capacity:
            start = home.capacity - (home.height if home is turn.home else home.reach_of(turn))
            x = replace(x, offset=start * step)
            if not row:
                x_row = f"band_first * {window.stride} - {window.pad + start}"
            row = "" if axis is None else "(band_row - band_first)"
        if step and row:
            moves[x] = f"{row} * {step}"
        return x

    inputs, outputs = tuple(map(placed, cut.task.inputs)), tuple(map(placed, cut.task.outputs))
    return BandTask(stage, turn, replace(cut.task, inputs=inputs, outputs=outputs), moves, x_row)


def on_its_turn(
    band: BandTask, statements: Sequence[str], offsets: Mapping[Buffer, int], hook: str
) -> list[str]:
    """A coder's statements, as they stand in the loop of trips.

    `hook` starts the call that shows each finished band to the self-test.
    """
    turn, rows, start = band.turn, band.turn.cut.window.rows, offsets[band.result.buffer]
    height, row_bytes = turn.height, turn.row_bytes
    count = f"{rows} - band_first < {height} ? {rows} - band_first : {height}"
    work = [f"const int32_t band_count = {count if rows % height else height};"]
    if turn.cut.axis is None:
        work += statements
    else:
        head = "for (int32_t band_row = band_first; band_row < band_first + band_count; band_row++)"
        work += [f"{head} {{", *indented(statements), "}"]
    if turn.cut.result:
        kept, first = (turn.home.capacity - height) * row_bytes, f"band_first * {row_bytes}"
        place = start + kept if turn.home.capacity else f"{start} + {first}"
        work.append(f"{hook}, {place}, {first}, band_count * {row_bytes});")
    since = f"(trip - {turn.delay})" if turn.delay else "trip"
    number = f"{since} / {turn.period}" if turn.period > 1 else since
    lines = [f"const int32_t band_first = {number}{f' * {height}' if height > 1 else ''};"]
    if band.slides:  # Also past the last row, so that the readers' windows stay where they are.
        lines.append(f"slide_rows(AT(uint8_t, {start}), {height * row_bytes}, {kept});")
    lines += [f"if (band_first < {rows}) {{", *indented(work), "}"]
    tests = [f"trip >= {turn.delay}"] if turn.delay else []
    tests += [f"{since} % {turn.period} == 0"] if turn.period > 1 else []
    return [f"if ({' && '.join(tests)}) {{" if tests else "{", *indented(lines), "}"]
