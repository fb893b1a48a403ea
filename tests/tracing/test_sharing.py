"""A run leaves alone the elements that its function does not write: others may be writing there."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.tracing.test_machine_code import compiled, kernels

#: What happens in the middle of a run, as if on another thread.
meanwhile = []


@msd.op(name="interlude", domain="tracing_test", shape=lambda x: msd.Spec(x.dtype, x.shape))
def interlude(x):
    if meanwhile:
        meanwhile.pop()()
    return x.copy()


# None of these writes to the last element of the table.


def rows(table, value, n):
    for at in range(n):
        table[at] = value


def elements(table, value, n):
    for at in range(n * table.shape[1]):
        table[at % n, at // n] += value


def masked(table, value, n):
    table[table.real < n] = value


def masked_in_a_window(table, value, n):
    lower = table[1:]
    np.copyto(lower, value, where=lower.real < n)


def scattered(table, value, n):
    table[np.arange(n)[:, None], [0, 2]] = value


def through_a_transpose(table, value, n):
    table[1:].T[0] = value


def through_a_reshape(table, value, n):
    table[1:][None][0, 0] = value


def beside_its_copy(table, value, n):
    old = table.copy()
    table[0] = value
    table[1] = (old * table).sum(0) * 0


def wholly_on_other_runs(table, value, n):
    table[0, 0] = value
    if value.real < 0:
        table[:] = value


def wholly_in_no_trip(table, value, n):
    for _ in range(-int(value.real)):
        table += value


WRITERS = [
    rows,
    elements,
    masked,
    masked_in_a_window,
    scattered,
    through_a_transpose,
    through_a_reshape,
    beside_its_copy,
    wholly_on_other_runs,
    wholly_in_no_trip,
]


def new_table(kind):
    table = np.arange(8.0).repeat(40).reshape(8, 40)
    if kind == "strided":
        return table.astype(np.float32, order="F")
    return table.astype(np.complex128) if kind == "complex" else table


def step_of(write):
    def step(table, value, picks):
        # The loop makes it machine code, and the op lies between the writes and their end.
        for _ in range(picks[0]):
            value = value + 1
        write(table, value, 4)
        return interlude(table[0].real * 1)[picks[1]]

    return step


CASES = [(write, "dense") for write in WRITERS] + [(rows, "strided"), (masked, "complex")]


@pytest.mark.parametrize("runs_as", ["tasks", "machine code"])
@pytest.mark.parametrize(("write", "kind"), CASES)
def test_a_write_to_another_element_survives_a_run_and_its_undoing(write, kind, runs_as, request):
    if runs_as == "tasks":
        request.getfixturevalue("without_machine_code")
    step, table = step_of(write), new_table(kind)
    fast = compiled(step, table, table.dtype.type(5), np.array([2, 0]))
    assert kernels(fast)[0] == runs_as
    for pick in (0, 99):
        ours, theirs = (outcome(each, kind, pick) for each in (fast, step))
        np.testing.assert_array_equal(ours, theirs)
        assert ours[-1, -1] == 100


def outcome(step, kind, pick):
    table = new_table(kind)
    meanwhile.append(lambda: table.__setitem__((-1, -1), 100))
    try:
        step(table, table.dtype.type(5), np.array([2, pick]))
    except IndexError:
        assert pick == 99
    assert not meanwhile
    return table


def test_real_parts_are_written_without_the_imaginary_ones():
    def step(z):
        z.real[:] = interlude(z.real + 1)

    z = np.zeros(300, np.complex64)
    meanwhile.append(lambda: z.imag.fill(7))
    msd.capture(step, strict=True)(z)
    np.testing.assert_array_equal(z, np.full(300, 1 + 7j))
