"""Stories that cannot be compiled whole come out the same with `capture` as without."""

import collections
import enum
import math
import types
import typing

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.captures import assert_alike, outcome

pytestmark = pytest.mark.usefixtures("without_machine_code")
STORIES = []
story = STORIES.append


def vector():
    return np.array([1.0, -2.0, 3.0, 0.5])


@story
def overlapping_arguments(capture):
    def step(a, b):
        a *= 2
        return a + b

    step, x = capture(step), vector()
    return step(x[:2], x[2:]), step(x[:3], x[1:]), step(x[::2], x[1::2]), x


@story
def a_loop_that_makes_no_trip_for_once(capture):
    def peak(h, xs):
        for x in xs:
            h = np.maximum(h, x)
        h /= 2

    peak, h = capture(peak), vector()
    return [peak(h, np.ones((n, 4))) for n in (9, 10, 0, 3, 0, 0, 0, 2)], h


@story
def an_item_that_is_changed_later(capture):
    def step(x):
        rows, last = [], [0.0]
        for value in x:
            last[0] += 1
            rows.append([value])
            last = rows[-1]
        return rows

    step = capture(step)
    return [step(np.tile(vector(), n)) for n in (3, 4, 70)]


@story
def a_read_only_argument(capture):
    def step(x):
        x[0] = 1

    return outcome(capture(step), np.broadcast_to(0.0, 3))


@story
def errors_asked_for(capture):
    step = capture(lambda x: np.sqrt(x) + 1)
    quiet = outcome(step, vector())
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        step(vector())
    return quiet


@story
def integers_of_any_size(capture):
    def factorial(n):
        return math.prod(range(1, n + 1))

    step = capture(factorial)
    return [step(n) for n in (5, 30, 6, 40, 50, 7)]


@story
def a_handled_exception(capture):
    def step(a):
        scale = 1
        try:
            scale = 2
            return np.linalg.inv(a) * scale
        except np.linalg.LinAlgError:
            return a * scale

    step = capture(step)
    return [step(np.eye(2) * n) for n in (1, 0, 0, 0, 2)]


@story
def a_reshape_that_may_be_a_view(capture):
    def step(x):
        y = x + 1
        flat = y.reshape(-1)
        flat += 1
        return y * 2

    step, x = capture(step), np.ones((2, 3))
    return step(x), step(x.T)


@story
def keys_that_keep_changing(capture):
    counts = collections.Counter()
    table = {n: vector() * n for n in range(50)}

    def step(key):
        counts[key % 3] += 1
        return np.tanh(table[key]) * 2

    step = capture(step)
    return [step(key) for key in range(50)], dict(counts)


@story
def keys_that_are_added_in_either_order(capture):
    def step(x, table):
        if x[0] > 0:
            table["a"] = 1
        table["b"], table["a"] = 2, 3
        return table

    step = capture(step)
    return [step(vector() * sign, table) for sign in (1, -1) for table in ({}, {"b": 0})]


@story
def frequencies_of_a_negative_count(capture):
    step = capture(lambda n: np.fft.fftfreq(n))
    return [outcome(step, n) for n in (4, -4, 0)]


@story
def a_nan_is_found_by_its_identity(capture):
    step = capture(lambda a, b: (a in [b], [a] == [b], (a, 1) < (b, 2)))
    return [step(a, b) for a, b in [(1.0, 1.0), (math.nan, math.nan), (math.nan, float("nan"))]]


@story
def a_named_tuple_with_items_of_its_own(capture):
    class Backwards(typing.NamedTuple):
        first: float
        second: float

        def __getitem__(self, at):
            return tuple(self)[1 - at]

    return capture(lambda x: Backwards(x, 2 * x)[0] + 1)(vector())


@story
def constants_that_can_change(capture):
    class Name(str):
        gain = 1.0

    class Module(types.ModuleType):
        gain = 3.0

    record, name, module = np.ones(1, [("gain", float)])[0], Name("a"), Module("m")
    readers = (
        lambda x: x * record["gain"],
        lambda x: x * name.gain,
        lambda x: x * getattr(module, "gain", 1),
    )
    steps = [*map(capture, readers)]
    before = [step(vector()) for step in steps]
    record["gain"] = name.gain = Module.gain = 2.0
    return before, [step(vector()) for step in steps]


@story
def views_and_iterators_of_what_grows_later(capture):
    def keys(x):
        table = {"a": x}
        view = table.keys()
        table["b"] = x * 2
        return len(view), list(view)

    def numbered(x):
        items = []
        pairs = enumerate(items)
        items.append(x * 2)
        return list(pairs)

    return capture(keys)(vector()), capture(numbered)(vector())


@story
def equal_constants_share_no_memory(capture):
    def step(x):
        ramp = np.arange(4.0)
        return x + ramp, np.shares_memory(ramp, ramp.copy())

    return capture(step)(vector())


@story
def casts_to_what_is_no_plain_number(capture):
    steps = [capture(lambda x, to=to: x.astype(to)) for to in (str, object, ">f8", "U3")]
    return [(each.dtype, each.tolist()) for each in (step(vector()) for step in steps)]


@story
def a_key_that_may_move_to_the_end(capture):
    def step(x, table):
        if x[0] > 0:
            del table["a"]
        table["a"] = 3
        return table

    step = capture(step)
    return [step(vector() * sign, {"a": 1, "b": 2}) for sign in (1, -1)]


@story
def an_array_of_an_empty_range(capture):
    step = capture(lambda n: np.array(range(n)) * 2)
    return [step(n) for n in (3, 0, 4)]


@story
def operations_that_python_refuses(capture):
    def write_to_a_broadcast(x):
        ones = np.broadcast_to(1.0, 4)
        ones += x

    steps = (write_to_a_broadcast, lambda x: -[x[0]], lambda x: x[0] * [1, 2])
    return [outcome(capture(step), vector()) for step in steps]


@story
def arguments_that_make_it_raise(capture):
    join = capture(lambda x: np.concatenate([x, x], dtype=int))
    pairs = capture(lambda x: list(zip(x, x[:2], strict=bool(x[0] > 0))))
    return outcome(join, vector()), outcome(pairs, vector()), outcome(pairs, -vector())


@story
def an_enum_with_operators_of_its_own(capture):
    switches = {1: True}

    class Feature(enum.Enum):
        GAIN = 1

        def __bool__(self):
            return switches[self.value]

    step = capture(lambda x: x * 2 if Feature.GAIN else x * 3)
    before = step(np.ones(2))
    switches[1] = False
    return before, step(np.ones(2))


@story
def containers_as_text(capture):
    def step(x):
        return x * 2, str(collections.deque([1, 2])), repr([collections.deque([3])])

    return capture(step)(np.ones(2))


@pytest.mark.filterwarnings("ignore:the captured function")
@pytest.mark.parametrize("story", STORIES)
def test_python_takes_over(story):
    assert_alike(story(msd.capture), story(lambda function: function))
