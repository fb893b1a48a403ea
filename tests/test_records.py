import copy
import dataclasses
import pickle

import pytest

from ms_dispatch.records import record


@record
class Point:
    x: int
    y: int = 2


@record(eq=False, frozen=False)
class Bag:
    items: list = dataclasses.field(default_factory=list)


def test_a_record_is_a_dataclass_that_is_compared_by_its_fields():
    point = Point(1)
    assert point == Point(y=2, x=1) and hash(point) == hash(Point(1, 2))
    assert point != Point(1, 3) and point != (1, 2)
    assert dataclasses.replace(point, y=5) == Point(1, 5)
    assert repr(point) == "Point(x=1, y=2)"
    assert pickle.loads(pickle.dumps(point)) == copy.copy(point) == point


def test_without_eq_records_are_told_apart_by_identity():
    first, second = Bag(), Bag()
    assert len({first, second}) == 2 and first.items == [] and first.items is not second.items
    assert Bag([1]).items == [1]


def test_wrong_arguments_are_refused_from_the_first_call():
    @record(kw_only=True)
    class Options:
        size: int = 1
        name: str

    for _ in range(2):
        with pytest.raises(TypeError, match="positional"):
            Options(1, "a")
    assert Options(name="a").size == 1
