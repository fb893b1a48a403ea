import pickle
import random
import sys
import threading

import pytest

import ms_dispatch as msd
from ms_dispatch.dispatch import snapshot_of
from ms_dispatch.errors import InputError, RegistrationError


@pytest.fixture
def builders():
    return msd.Registry("builders", ("device", "dynamic"))


def test_the_newest_wins_and_removal_uncovers_the_older(builders):
    builders.add(("cpu", True), list)
    newer = builders.add(("cpu", True), dict)
    assert builders.lookup("cpu", True) == (dict, list)
    assert builders.create("cpu", True, a=1) == {"a": 1}
    newer.remove()
    newer.remove()
    assert builders.create("cpu", True, "ab") == ["a", "b"]


def test_a_registration_remembers_its_line(builders):
    handle, line = builders.add(("cpu", True), list), sys._getframe().f_lineno
    assert (handle.value, handle.source) == (list, f"{__file__}:{line}")


def test_a_miss_gives_nothing_or_names_the_nearest_keys(builders):
    for device in ("cpu", "npu", "tensix", "vulkan", "metal", "hexagon"):
        builders.add((device, False), list)
    assert builders.lookup("cpu", True) == ()
    with pytest.raises(msd.DispatchError, match=r"device='vulcan'.*are \('vulkan', False\)"):
        builders.create("vulcan", False)


def test_keys_are_compared_by_value(builders):
    builders.add(("".join(["c", "pu"]), 1000), "found")
    assert builders.lookup("cpu", 1000.0) == ("found",)


def test_malformed_keys_are_refused(builders):
    with pytest.raises(RegistrationError, match="device, dynamic"):
        builders.add(("cpu",), list)
    with pytest.raises(RegistrationError, match="unhashable"):
        builders.add(("cpu", []), list)
    with pytest.raises(InputError, match="device, dynamic"):
        builders.lookup("cpu")


def test_restore_keeps_the_order_and_what_was_removed_stays_out(builders):
    key = ("cpu", True)
    _, gone = builders.add(key, "old"), builders.add(key, "gone")
    cleared = builders.clear()
    assert builders.lookup(*key) == ()
    gone.remove()
    builders.add(key, "new")
    cleared.restore()
    cleared.restore()
    assert builders.lookup(*key) == ("new", "old")


def test_later_changes_do_not_reach_a_snapshot(builders):
    handle = builders.add(("cpu", True), list)
    snapshot = snapshot_of(builders)
    handle.remove()
    builders.add(("npu", True), dict)
    for copy in (snapshot, pickle.loads(pickle.dumps(snapshot))):
        assert (copy.need("cpu", True), copy.lookup("npu", True)) == (list, ())


class Colliding(int):
    def __hash__(self):
        return int(self) % 7


@pytest.mark.parametrize("part", [int, str, Colliding])
def test_random_edits_agree_with_a_dict(part):
    rng, registry = random.Random(0), msd.Registry("numbers", ("a", "b"))
    keys = [(part(a), b) for a in range(60) for b in range(3)]
    model, handles = {key: [] for key in keys}, []
    for step in range(4000):
        if handles and rng.random() < (0.3 if step // 500 % 2 == 0 else 0.8):
            handle = handles.pop(rng.randrange(len(handles)))
            handle.remove()
            model[handle.key].remove(handle.value)
        else:
            key = rng.choice(keys)
            handles.append(registry.add(key, step))
            model[key].insert(0, step)
        if step % 50 == 0:
            assert all(registry.lookup(*key) == tuple(model[key]) for key in keys)
            assert len(registry) == sum(map(bool, model.values()))


def test_threads_lose_no_registration(builders):
    def work(index):
        for count in range(300):
            builders.add(("cpu", True), (index, count))
            builders.add(("cpu", True), None).remove()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(builders.lookup("cpu", True))) == len(builders.lookup("cpu", True)) == 1200
