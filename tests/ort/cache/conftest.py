"""What every test of the plan cache starts from."""

import onnx
import pytest

from ms_dispatch import plan
from ms_dispatch.dispatch import departures
from tests.support.caching import layer


@pytest.fixture(autouse=True)
def as_shipped():
    """Hides what the modules of other tests have registered for good."""
    hidden = [
        (each, dict(each._handles), each._departures()[0]) for each in departures.registries()
    ]
    for registry, handles, added in hidden:
        if added:
            registry._update(
                {k: [x for x in kept if x not in added] for k, kept in handles.items()}
            )
    yield
    for registry, handles, added in hidden:
        if added:
            registry._update({each.key: handles[each.key] for each in added})


@pytest.fixture
def plannings(monkeypatch):
    """Has an item for each Program that is planned."""
    made, plan_segment = [], plan.Planner.plan_segment
    monkeypatch.setattr(plan.Planner, "plan_segment", lambda *x: made.append(1) or plan_segment(*x))
    return made


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"
