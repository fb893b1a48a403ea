import pytest

import ms_dispatch as msd


@pytest.fixture
def forget_registrations():
    """Removes the coders and graph builders that a test has added."""
    registries = (msd.codegen.coders, msd.fusion.builders)
    before = {handle for registry in registries for handle in registry.handles()}
    yield
    for handle in {handle for registry in registries for handle in registry.handles()} - before:
        handle.remove()
