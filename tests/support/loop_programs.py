"""Functions with loops, each with a maker of arguments for a size. They reach every coder."""

import math

import numpy as np

PROGRAMS = {}


def program(make):
    def register(function):
        PROGRAMS[function.__name__] = function, make
        return function

    return register


def floats(*shapes, dtype=np.float64):
    """A dim of None is the size."""

    def make(rng, size):
        dims = ([size if dim is None else dim for dim in shape] for shape in shapes)
        return [rng.standard_normal(each).astype(dtype) for each in dims]

    return make


@program(floats([None]))
def scalar_recurrence(x):
    out, state, peaks = np.zeros_like(x), 0.0, []
    for i in range(len(x)):
        state = 0.5 * state + math.sin(x[i])
        if state > 0.4:
            peaks.append(state)
        elif state < -1.5:
            break
        out[-1 - i] = state
    return out, peaks


@program(floats([None, 7], [7]))
def overlapping_windows(u, row):
    for step in range(len(u)):
        u[1:, 1:] = u[:-1, :-1] + 0.1 * u[1:, 1:]
        u[step, ::-1] = u[step] + row
        row[:3], row[4:] = row[4:].copy(), row[:3].copy()
        u[0] = u[-1]
    return u.T[::2] * 2


@program(floats([None, 5], [5]))
def exchanged_arrays(xs, a):
    b, before = np.ones(5), a.copy()
    for x in xs:
        old = a
        a, b = b + x, a
        if x[0] > 0:
            a = a * old[::-1]
        else:
            b = np.tanh(old)
    return a.copy(), b.copy(), before


@program(floats([None, 19], [19, 37], [37, 19], dtype=np.float32))
def products(xs, up, down):
    total = np.zeros((37, 37), np.float32)
    for i in range(len(xs)):
        hidden = np.tanh(xs[i] @ up / 4)
        total += np.exp(-abs(up.T @ down.T)) * (down @ xs[i]) + hidden @ hidden
        total[0, :19] += (xs[: i + 1] @ xs[i]) @ xs[: i + 1] / 100
    return total


@program(floats([None, 4, 6]))
def reductions(xs):
    found = []
    for x in xs:
        x = np.where(x > 2.2, np.nan, x)
        ends = x.max(0).sum() + x.min(1).prod() + np.cumsum(x, 1).mean(0)[-1]
        found.append((ends, x.argmax(0).sum() + x.argmin(1)[0], (x > 0).any(0).all()))
    return found


@program(floats([None]))
def shrinking(x):
    rest, kept = np.arange(len(x)), []
    counts = np.zeros(4, np.int64)
    while rest.size:
        best = rest[np.argmax(x[rest])]
        kept.append(best)
        counts[rest % 4] = best // 3
        rest = rest[np.abs(x[rest] - x[best]) > 0.3]
    return x[kept], counts


@program(floats([None, 3, 3], [3]))
def linear_systems(matrices, x):
    for a in matrices:
        square = a @ a.T + np.eye(3)
        x = np.linalg.solve(square, x) + np.sort(np.linalg.cholesky(square)[-1])
    return x.copy()


@program(lambda rng, size: [rng.integers(3, size=n).astype(np.uint8) for n in (size, size + 2)])
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            changed = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(changed, table[i - 1, j] + 1, table[i, j - 1] + 1)
    return table


@program(floats([None, 8]))
def growing(xs):
    history, rows = np.zeros(1), []
    for x in xs:
        history = np.concatenate([history, x[x > 0]])
        rows.append(np.abs(np.fft.rfft(x)) + len(rows))
    return history, np.array(rows)


@program(floats([None, 21]))
def stencil(u):
    for _ in range(len(u)):
        u[1:-1, 1:-1] = (u[:-2, :-2] + u[2:, 2:] + u[1:-1, :-2]) / 3
        u[2:, 1:] = u[:-2, 1:] - u[2:, :-1] / 2
    return u.mean()


@program(floats([None], [None]))
def element_by_element(x, y):
    dot, edges = 0.0, np.sort(y)
    for i in range(len(x)):
        dot += x[i] * y[len(x) - 1 - i]
    for i in range(1, len(x)):
        y[i] = y[i - 1] / 2 + x[i]
    for i in range(len(x)):
        x[i] = x[i - 2] + np.searchsorted(edges, x[i]) - np.searchsorted(edges, edges[i], "right")
    return dot


@program(floats([None, 150], dtype=np.float32))
def long_lines(xs):
    found = []
    for x in xs:
        x = np.where(x > 2.7, np.nan, x.round(1))
        found.append((x.argmax(), x[::-1].argmin(), (x > 2).argmax(), x[: len(xs)].argmin()))
    return found
