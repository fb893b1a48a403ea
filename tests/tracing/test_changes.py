"""A captured function sees what is changed between its calls, however that is done."""

import abc
import contextvars
import dataclasses
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.tracing.float_errors import raising_warnings
from tests.support.captures import assert_alike

pytestmark = pytest.mark.filterwarnings("ignore:the captured function")
X = np.array([1.0, -2.0, 3.0, 0.5])


def tripling_property():
    return property(lambda self: self.hidden, lambda self, x: vars(self).update(hidden=x * 3))


def with_more_gain(self):
    self.gain = 4.0


def classes():
    class Marker(abc.ABC):  # noqa: B024
        pass

    class Base:
        gain = 2.0

        def count(*arguments):
            return len(arguments)

        def scaled(self, x):
            return x * 2

        def __add__(self, x):
            return x

    class Middle(Base):
        pass

    class Model(Middle):
        def scaled(self, x):
            return super().scaled(x) + 1

    @dataclasses.dataclass
    class Options:
        gain: float = 1.0

    return types.SimpleNamespace(**locals())


def stored_and_read(world, model, x):
    model.last = x * 2
    return model.last + 1


def added_to(world, model, x):
    model += x
    return model * 2


#: A step, and the class, the name and the member that are then set.
PATCHES = [
    (stored_and_read, "Base", "last", tripling_property()),
    (added_to, "Base", "__iadd__", lambda self, x: -x),
    (lambda _, model, x: x * model.gain, "Middle", "__getattribute__", lambda self, name: 7.0),
    (lambda _, model, x: x * getattr(model, "bias", 1), "Model", "__getattr__", lambda *_: 7.0),
    (lambda _, model, x: x * 2 if model else x * 3, "Base", "__len__", lambda self: 0),
    (lambda _, model, x: model.scaled(x), "Middle", "scaled", lambda self, x: x * 9),
    (lambda world, _, x: x * world.Model().gain, "Base", "__init__", with_more_gain),
    (lambda world, _, x: x * world.Options().gain, "Options", "__init__", with_more_gain),
]


def check_change(step, change):
    world, fast = classes(), msd.capture(step)
    before = fast(world, world.Model(), X)
    assert not fast.explain().python_lines
    change(world)
    wanted = step(world, world.Model(), X)
    assert not np.array_equal(before, wanted)
    assert_alike(fast(world, world.Model(), X), wanted)


@pytest.mark.parametrize(("step", "owner", "name", "member"), PATCHES)
def test_a_class_gains_a_member(step, owner, name, member):
    check_change(step, lambda world: setattr(getattr(world, owner), name, member))


def test_a_method_becomes_static():
    check_change(
        lambda world, _, x: x * world.Model().count(1),
        lambda world: setattr(world.Base, "count", staticmethod(world.Base.count)),
    )


def test_a_class_is_registered_as_a_subclass():
    check_change(
        lambda world, model, x: x * 2 if isinstance(model, world.Marker) else x * 3,
        lambda world: world.Marker.register(world.Base),
    )


def test_a_dataclass_gets_another_default():
    check_change(
        lambda world, _, x: x * world.Options().gain,
        lambda world: setattr(world.Options.__init__, "__defaults__", (4.0,)),
    )


def test_a_split_function_gets_other_defaults():
    def step(x, gain=2.0, *, bias=1):
        y = np.tanh(x * gain) + bias
        return y + len(repr(x))

    fast = msd.capture(step)
    for gain, bias in [(2.0, 1), (3.0, 1), (4.0, 1), (5.0, 8), (5.0, 9)]:
        step.__defaults__, step.__kwdefaults__ = (gain,), {"bias": bias}
        assert_alike(fast(X), step(X))


def test_a_dict_turns_out_to_hold_an_objects_attributes():
    def step(model, table, x):
        table["gain"] = x[0]
        return x * model.gain

    fast, model = msd.capture(step), types.SimpleNamespace(gain=np.float64(5))
    assert_alike(fast(model, {}, X), X * 5)
    assert_alike(fast(model, vars(model), X), X)


def test_two_objects_come_to_share_their_attributes():
    def step(first, second, x):
        first.gain = x[0]
        return x * second.gain

    fast, world = msd.capture(step), classes()
    first, second = world.Base(), world.Model()
    assert_alike(fast(first, second, X), X * 2)
    second.__dict__ = first.__dict__
    for scale in (3, 4):
        assert_alike(fast(first, second, X * scale), X * scale**2)


@pytest.mark.parametrize("message", ["", "invalid value", ".*in log", ".*"])
def test_numpys_warnings_become_errors(message):
    fast = msd.capture(lambda x: 1 / (1 + np.fmax(np.log(x), 0)))
    fast(X)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message, RuntimeWarning)
        with pytest.raises(RuntimeWarning, match="invalid value"):
            fast(X)
        assert "warnings filters" in str(fast.explain())
        with np.errstate(all="ignore"):
            assert fast.explain(X).tasks
        warnings.simplefilter("ignore", RuntimeWarning)
        assert fast.explain(X).tasks


def test_an_inner_errstate_may_turn_a_warning_into_an_error():
    def step(x):
        with np.errstate(divide="warn"):
            return x / 0 + 1

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("error", "divide by zero")
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            msd.capture(step)(X)


def test_the_mean_of_nothing_may_be_made_an_error():
    fast = msd.capture(lambda x: x[x > 99].mean())
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match="empty"):
        warnings.filterwarnings("error", "Mean of empty")
        fast(X)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: x[x > 99].mean(),
        lambda x: x[:0].mean(),
        lambda x: np.average(x[x > 99]),
        lambda x: x[:1].std(ddof=1),
        lambda x: np.nanmean(x * np.nan),
        lambda x: np.median(x[x > 99]),
    ],
)
def test_no_errstate_ends_the_warnings_about_too_few_elements(statistic):
    fast = msd.capture(statistic)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        assert np.isnan(fast(X))
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(RuntimeWarning, match=r"empty slice|Degrees of freedom"):
                fast(X)


def test_a_mean_of_enough_elements_stays_compiled_where_warnings_are_errors():
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
        assert msd.capture(lambda x: x.mean() / x.std(ddof=1)).explain(X).tasks


def test_a_constant_that_warns_does_so_on_every_call():
    fast = msd.capture(lambda x: x * 2 + np.mean([]))
    for _ in range(2):
        with pytest.warns(RuntimeWarning) as caught:
            fast(X)
        assert any("empty" in str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore:harmless")
def test_compiling_makes_no_error_of_another_threads_warning():
    with raising_warnings(), ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.Context().run, warnings.warn, "harmless").result()
        with pytest.raises(UserWarning):
            warnings.warn("harmless", stacklevel=1)


def test_the_time_of_day_is_no_constant():
    report = msd.capture(lambda x: (x * 2 + 1, np.datetime64("now"))).explain(X)
    assert "datetime64" in report.python_lines[0].reason


def test_other_warnings_become_errors():
    fast = msd.capture(lambda x: np.log(x) + 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the captured function")
        warnings.simplefilter("error", DeprecationWarning)
        assert fast.explain(X).tasks


def test_errstate_is_heeded_where_all_is_constant():
    fast = msd.capture(lambda: np.float64(1) / 0)
    assert fast() == np.inf
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        fast()
