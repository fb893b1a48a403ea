"""Passes the swap on to workers that start as new interpreters.

A pool first sends a new worker its preparation data, and only then has it import the main module.
An entry is added to that data, which calls `install()` as it is unpickled. The environment is left
alone, so other programs that the process starts are not affected.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ms_dispatch.ort import entries
from ms_dispatch.ort.installation.finders import find_elsewhere

Patch = Callable[[ModuleType], None]

#: multiprocessing, and the packages that were forked from it.
_POOL_PACKAGES = ("multiprocessing", "multiprocess", "billiard")
#: The tuning files that are open for good, here and in the workers.
_tuning_paths: list[str] = []


def keep_tuning(path: str) -> None:
    """Opens a tuning file for the rest of this process, and for the workers that get the swap."""
    from ms_dispatch.dispatch.tuning_file import tuning

    if path not in _tuning_paths:
        tuning(path)
        _tuning_paths.append(path)


def pass_on_the_swap() -> None:
    """Patches the pools' modules that are loaded, and the others as they come to be."""
    for name, module in list(sys.modules.items()):
        if module is not None and (patch := _patch_for(name)):
            patch(module)
    sys.meta_path.insert(0, _PatchingFinder())


def _patch_for(module_name: str) -> Patch | None:
    package, _, name = module_name.rpartition(".")
    # joblib and others carry copies of loky.
    if name == "spawn" and (package in _POOL_PACKAGES or f".{package}".endswith(".loky.backend")):
        return _patch_preparation
    return _patch_fork_server if name == "util" and package in _POOL_PACKAGES else None


def _start_up_code() -> str:
    """It runs before the worker has been given `sys.path`, so it brings that along."""
    path = [
        *(entry for entry in sys.path if isinstance(entry, str)),
        str(Path(__file__).parents[3]),
    ]
    code = f"import sys; sys.path[:] = {path!a}; import ms_dispatch; "
    code += f"ms_dispatch.install(**{entries.defaults!a}); "
    return code + "".join(f"{__name__}.keep_tuning({each!a}); " for each in _tuning_paths)


class _InstallOnArrival:
    def __reduce__(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        return exec, (_start_up_code(), {})


def _patch_preparation(spawn: ModuleType) -> None:
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(*args: object, **kwargs: object) -> dict[str, object]:
        return {"ms_dispatch": _InstallOnArrival(), **original(*args, **kwargs)}

    vars(spawn)["get_preparation_data"] = get_preparation_data


def _patch_fork_server(util: ModuleType) -> None:
    """A fork server preloads modules before any worker is prepared, so it needs the swap too."""
    original = util.spawnv_passfds
    command = f"from {util.__package__}.forkserver import main"

    @functools.wraps(original)
    def spawnv_passfds(path: str, args: Sequence[str | bytes], passfds: Sequence[int]) -> int:
        words = map(os.fsdecode, args)
        swapped = [_start_up_code() + word if command in word else word for word in words]
        return original(path, swapped, passfds)

    vars(util)["spawnv_passfds"] = spawnv_passfds


class _PatchingFinder:
    """An entry of `sys.meta_path`. It spares programs that start no worker the pools' import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        patch = _patch_for(name)
        spec = find_elsewhere(name, path, after=self) if patch else None
        if patch and spec and spec.loader:
            spec.loader = _PatchingLoader(spec, spec.loader, patch)
        return spec


class _PatchingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, patch: Patch) -> None:
        self._spec, self._loader, self._patch = spec, loader, patch

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)
