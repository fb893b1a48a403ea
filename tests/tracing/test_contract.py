"""Each story is told twice, with `capture` and without, and must come out the same."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import types
import typing

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.captures import assert_alike, assert_compiled, outcome

pytestmark = pytest.mark.usefixtures("without_machine_code")
STORIES = []
story = STORIES.append


def vector():
    return np.array([1.0, -2.0, 3.0, 0.5])


@story
def state_of_every_kind(capture):
    model = types.SimpleNamespace(t=0, w=np.ones(4), log=[], stats={"peak": 0.0}, last=None)
    calls = 0

    def step(x):
        nonlocal calls
        calls, model.t = calls + 1, model.t + 2
        model.w *= 0.5
        model.log.append(x.sum())
        model.stats["peak"] = max(model.stats["peak"], x[0])
        before, model.last = model.last, x * model.t
        return before

    step = capture(step)
    return [step(vector() * n) for n in range(4)], model, calls


@story
def changes_between_calls(capture):
    settings = {"gain": 1.0, "w": np.ones(4), "layers": [np.abs], "on": True}

    def step(x):
        for layer in settings["layers"]:
            x = layer(x)
        return x * settings["w"] * settings["gain"] if settings["on"] else x

    step, results = capture(step), []
    for change in (
        lambda: settings["w"].fill(2),
        lambda: settings.update(gain=3),
        lambda: settings.update(gain=-0.0),
        lambda: settings.update(gain=2.0, w=np.ones((2, 1), np.float32)),
        lambda: settings["layers"].append(np.negative),
        lambda: settings.update(on=False),
    ):
        results.append(step(vector()))
        change()
    return results, step(vector())


@story
def results_share_memory_as_they_would(capture):
    def step(x, image):
        state = x * 2
        return (
            x,
            image[0, 1:],
            state,
            state[::2],
            x * 2,
            np.asarray(x),
            np.broadcast_to(x + 1, (2, 4)),
        )

    x, image = vector(), np.ones((2, 3))
    results = capture(step)(x, image)
    for at, result in enumerate(results[:-1]):
        result += at + 1
    return results, x, image, results[0] is x, results[-1].flags.writeable


@story
def one_array_given_twice(capture):
    def step(a, b):
        a += 1
        return a * b, a is b

    step, x = capture(step), vector()
    return step(x, vector()), step(x, x), step(x, vector()), x


@story
def buffers_swapped_in_a_loop(capture):
    def relax(u, steps):
        old, new = u.copy(), u.copy()
        for _ in range(steps):
            new[1:-1] = (old[2:] + old[:-2]) / 2
            old, new = new, old
        return old

    relax = capture(relax)
    return [relax(vector(), steps) for steps in (3, 4, 0, 1)]


@story
def buffers_swapped_until_a_return(capture):
    def relax(u):
        old, new = u.copy(), u.copy()
        while True:
            new[1:-1] = (old[2:] + old[:-2]) / 2
            change = abs(new - old).max()
            old, new = new, old
            if change < 1e-3:
                return old

    relax = capture(relax)
    return [relax(np.tile(vector(), n)) for n in (1, 2)]


@story
def two_states_that_start_as_one(capture):
    def cell(xs):
        h = c = np.zeros(2)
        for x in xs:
            c = c * 0.5 + x
            h = np.tanh(c)
        return h, c

    cell = capture(cell)
    results = [cell(np.ones((n, 2))) for n in (9, 10, 0, 1)]
    return results, [h is c for h, c in results]


@story
def a_vector_that_grows_beside_a_slice(capture):
    def levinson(r):
        a = np.array([1.0])
        for m in range(1, len(r)):
            k = -np.dot(a, r[m:0:-1]) / 9
            a = np.append(a, 0)
            a = a + k * a[::-1]
        return a

    levinson = capture(levinson)
    return [levinson(np.tile(vector(), n)) for n in (3, 4)]


@story
def a_write_after_a_loop_that_began_with_an_argument(capture):
    def peak(h, xs):
        for x in xs:
            h = np.maximum(h, x)
        h /= 2
        return h

    peak, h = capture(peak), vector()
    return [peak(h, np.ones((n, 4))) for n in (9, 10, 1)], h


@story
def the_callers_buffers_take_turns(capture):
    plate = types.SimpleNamespace(before=np.zeros(4), spare=np.zeros(4))

    def wave(now, steps):
        before, after = plate.before, plate.spare
        for _ in range(steps):
            after[1:-1] = now[2:] + now[:-2] - before[1:-1]
            before, now, after = now, after, before
        plate.before, plate.spare = before, after
        return now

    wave, now, results = capture(wave), vector(), []
    for steps in (3, 4, 0, 8, 1):
        given, now = now, wave(now, steps)
        results.append((now.copy(), now is given, plate.before is given))
    return results, plate


@story
def lists_and_dicts_as_items(capture):
    def step(x):
        found, rows = [], []
        for at, value in enumerate(x):
            if value > 0:
                found.append({"at": at, "span": (value, len(found))})
            rows.append([at, value * 2])
        return found, np.array(rows), [[value, -value] for value in x]

    step = capture(step)
    return [step(np.tile(vector(), n)) for n in (3, 4, 5)]


@story
def ints_and_floats_in_one_list(capture):
    def step(x):
        clipped, best = [max(0, value) for value in x], [0] * len(x)
        for at in range(1, len(x)):
            best[at] = max(best[at - 1], clipped[at])
        return clipped, best, np.array(best), sorted(clipped)

    step = capture(step)
    return [step(np.tile(vector(), n)) for n in (3, 4, 5)]


@story
def blocks_of_differing_lengths(capture):
    def step(x):
        blocks = []
        for start in range(0, len(x), 5):
            blocks.append(x[start : start + 5] * 2)
        return np.concatenate(blocks), blocks[-1].sum(), [block + 1 for block in blocks]

    step = capture(step)
    return [step(np.tile(vector(), n)) for n in range(3, 24)]


@story
def an_exception_leaves_what_was_done_before_it(capture):
    model = types.SimpleNamespace(count=0, seen=np.zeros(4))

    def step(at, divisor):
        model.count += 1
        model.seen[0] += 1
        model.seen[at] += 1
        if at == 2:
            raise KeyError(at)
        return 1 / divisor + math.sqrt(at)

    step = capture(step)
    calls = [(1, 1.0), (9, 1.0), (2, 1.0), (3, 0.0), (-1, 1.0), (0, 2.0)]
    return [outcome(step, *call) for call in calls], model


@story
def bad_shapes_between_good_ones(capture):
    step = capture(lambda a, b: (a + b).max())
    sizes = [(3, 2), (3, 3), (4, 4), (4, 1), (1, 4), (0, 0), (2, 5), (5, 5)]
    return [outcome(step, np.ones(m), np.ones(n)) for m, n in sizes]


@story
def exact_integers(capture):
    step = capture(lambda x, n: (x + n, x**n, x // n, n // 3, -n % 5, n**2, x > n * 100))
    return [outcome(step, np.arange(4, dtype=np.uint8), n) for n in (2, 7, 300, -1, 0, 3)]


@story
def logarithms_at_powers(capture):
    return capture(lambda n: (np.log10(10.0**n) == n, np.log2(2.0**n) == n))(np.arange(16))


@story
def jumps(capture):
    def first_rise(x, limit):
        total = 0
        for at, value in enumerate(x):
            if value < 0:
                continue
            while total < limit:
                total += 1
                if total == 3:
                    break
            else:
                return at, total
        return None

    step = capture(first_rise)
    return [step(np.tile(vector(), n), limit) for n in (3, 4) for limit in (0, 2, 3, 9)]


@story
def objects_made_anew_on_each_trip(capture):
    @dataclasses.dataclass
    class State:
        total: float
        count: int = 0

    def step(x, limit):
        state = State(0.0)
        for value in x:
            if state.total > limit:
                break
            if value > 0:
                state = State(state.total + value, state.count + 1)
            state.count += 10
        return state

    step = capture(step)
    return [step(np.tile(vector(), n), limit) for n in (3, 4) for limit in (-1.0, 5.0, 99.0)]


@story
def lazy_iterators(capture):
    def step(x, limit):
        y = x.copy()
        for value in (y[at] for at in range(len(y))):
            y[-1] += value
        sums = list(itertools.accumulate(map(abs, x)))
        return y, sums, any(v > limit for v in x), [*filter(lambda v: v > limit, x)]

    step = capture(step)
    return [step(np.tile(vector(), n), n - 1.5) for n in (1, 3, 5)]


@story
def sorting_lists(capture):
    def step(x):
        ranked = sorted(enumerate(x), key=lambda pair: pair[1], reverse=True)
        return (
            ranked[:3],
            sorted((int(v), -at) for at, v in enumerate(x)),
            max(zip(x, range(99), strict=False)),
        )

    step = capture(step)
    return [step(np.tile(vector(), n)) for n in (1, 3, 4)]


@story
def a_list_that_grows_from_call_to_call(capture):
    history = []

    def step(x):
        history.append(float(x.sum()))
        return sum(history[-3:]) / len(history), np.array(history).max()

    step = capture(step)
    return [step(vector() * n) for n in range(40)], history


@story
def classes(capture):
    class Mode(enum.Enum):
        ADD, SCALE = 1, 2

    @dataclasses.dataclass
    class Point:
        x: float
        y: float = 0.0

        def __add__(self, other):
            return Point(self.x + other.x, self.y + other.y)

    class Base:
        def step(self, x):
            return Point(x[0], x[1])

    class Derived(Base):
        __offset = 2.0

        def step(self, x, mode):
            match mode:
                case Mode.ADD:
                    return super().step(x) + Point(self.__offset)
                case _:
                    return functools.reduce(lambda a, b: a * b, x)

    step = capture(Derived().step)
    return [step(vector(), mode) for mode in Mode]


@story
def zeros_keep_their_signs(capture):
    a, b = np.array([0.0, -0.0, 4.0, -4.0, 1.0]), np.array([[2.0], [-2.0], [np.inf]])
    return [np.signbit(x) for x in capture(lambda a, b: (a % b, a // b))(a, b)]


@story
def runs_of_equal_values(capture):
    def encode(x):
        runs, previous, count = [], None, 0
        for value in x > 0:
            if value == previous:
                count += 1
            else:
                if previous is not None:
                    runs.append((previous, count))
                previous, count = value, 1
        return runs, previous

    encode = capture(encode)
    return [encode(np.tile(vector(), n)) for n in (3, 4, 0)]


@story
def sums_of_logarithms(capture):
    step = capture(lambda x: (np.logaddexp.reduce(x), np.logaddexp.reduce(x, axis=1)))
    return step(np.array([[-np.inf, 1, 900], [-np.inf, 2, -900]])), step(np.ones((0, 2)))


class Vector(typing.NamedTuple):
    x: float
    y: float = 0.5

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)

    def __neg__(self):
        return Vector(-self.x, -self.y)


@story
def a_named_tuple_with_operators(capture):
    def step(position, x):
        position += 2 * Vector(x[0], x[1])
        return -position + Vector(x[2]), position == position, position * 2

    step = capture(step)
    return [step(Vector(1.0, y), vector()) for y in (2.0, 3.0)]


@story
def the_mutable_default_of_a_named_tuple(capture):
    Layer = collections.namedtuple("Layer", "x weights skipped", defaults=(np.ones(4), []))
    step = capture(lambda x: x if Layer(x).skipped else Layer(x).weights * x)
    results = [step(vector())]
    Layer._field_defaults["weights"][:] = 2
    return results, step(vector())


@story
def callables_that_take_no_self(capture):
    class Layer:
        scaled = capture(np.multiply)
        doubled = capture(staticmethod(lambda x: x * 2))

    step = capture(lambda layer, x: layer.scaled(x, 3.0))
    return Layer().scaled(vector(), 2.0), step(Layer(), vector()), Layer().doubled(vector())


@story
def ranges_that_are_equal(capture):
    step = capture(lambda steps, x: x * steps.stop)
    return [step(range(0, stop, 3), vector()) for stop in (10, 12)]


@story
def one_array_in_both_places_of_a_result(capture):
    def step(x):
        rows, columns = np.diag_indices(2)
        rows += 1
        return x[columns]

    return capture(step)(vector())


@story
def a_root_in_place(capture):
    def step(x):
        x **= 0.5
        return x

    return outcome(capture(step), np.array([-np.inf, 4.0]))


@story
def a_root_as_a_power(capture):
    return outcome(capture(lambda x: np.power(x, 0.5)), np.array([-np.inf, 4.0]))


@pytest.mark.parametrize("story", STORIES)
def test_it_compiles_whole(story):
    made = []

    def capture(function):
        made.append(msd.capture(function, strict=True))
        return made[-1]

    assert_alike(story(capture), story(lambda function: function))
    assert_compiled(made[0])
