"""The pytest plugin of ms_dispatch.

pytest loads it in every project of the environment, so it lies outside the package, and imports
neither that nor NumPy until a test asks.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ms_dispatch import Op

__all__ = ["each_kernel", "msd_registries"]

_MARK = "msd_kernel"


@pytest.fixture
def msd_registries() -> Iterator[None]:
    """Undoes what the test registers, pins, removes or clears, in all registries of ms_dispatch."""
    from ms_dispatch.dispatch.entry_points import load_plugins
    from ms_dispatch.dispatch.registry import restoring

    load_plugins()  # They load only once, so they must not be undone.
    with restoring():
        yield


def each_kernel(
    op: Op | str, args: Sequence[Any] | None = None, /, **attributes: Any
) -> pytest.MarkDecorator:
    """Runs a test once for each kernel of the op, the reference included, as `kernel`.

    With arguments, only those that fit that call take part, whatever the scope.
    """
    from ms_dispatch.dispatch import Place, rank_kernels
    from ms_dispatch.dispatch.catalog import need_op
    from ms_dispatch.dispatch.trials import as_arguments

    entry = need_op(op)
    kernels = list(entry.kernels)
    if args is not None:
        call = entry.normalized(as_arguments(args), attributes)
        verdicts = rank_kernels(entry, kernels, [Place("any")], *call, pins=())
        kernels = [verdict.kernel for verdict in verdicts if verdict.accepted]
    elif attributes:
        raise TypeError(f"each_kernel({entry.key}) was given attributes, but no arguments")
    # A built-in kernel is registered once for each layout that it takes.
    kernels = list({k.function if k.builtin else k: k for k in kernels}.values())
    namesakes = collections.Counter(kernel.name for kernel in kernels)
    cases = [
        pytest.param(
            kernel.public,
            id=kernel.name + f"-{kernel.place.precision}" * (namesakes[kernel.name] > 1),
            marks=getattr(pytest.mark, _MARK)(op=entry.key),
        )
        for kernel in kernels
    ]
    return pytest.mark.parametrize("kernel", cases)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK}(op): one of the tests that each_kernel makes")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Puts an op's kernels in one of pytest-benchmark's groups, for each set of other params."""
    for item in items:
        mark = item.get_closest_marker(_MARK)
        if mark and isinstance(item, pytest.Function) and "benchmark" in item.fixturenames:
            others = [f"{k}={v!r:.40}" for k, v in item.callspec.params.items() if k != "kernel"]
            options = {"group": " ".join([mark.kwargs["op"], *others])}
            if own := item.get_closest_marker("benchmark"):
                options |= own.kwargs
            item.add_marker(pytest.mark.benchmark(**options), append=False)
