"""Our module in the place of the package `onnxruntime`: its folder, subpackages and metadata."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ms_dispatch.ort.installation.finders import NAME

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder


def stand_in(ort: ModuleType, real_folder: Path | None) -> None:
    """Has `ort` lie where onnxruntime does, if that is installed.

    Its subpackages are then found, and get ours when they import `onnxruntime`. So is its C
    library, which other packages look for beside `__file__`, in `__path__` or by `find_spec`.
    """
    finder = PackageFinder(ort, real_folder)
    sys.meta_path.insert(0, finder)
    ort.__spec__ = finder.package_spec()
    if real_folder is None:
        return
    ort.__file__, ort.__path__ = ort.__spec__.origin, [str(real_folder), *ort.__path__]
    own_attribute = ort.__getattr__

    def attribute(name: str) -> object:
        # `from onnxruntime import tools` would otherwise load that as ms_dispatch.ort.tools.
        if name.isidentifier() and (real_folder / name / "__init__.py").exists():
            return importlib.import_module(f"{NAME}.{name}")
        return own_attribute(name)

    vars(ort)["__getattr__"] = attribute


class PackageFinder:
    """An entry of `sys.meta_path`."""

    def __init__(self, ort: ModuleType, real_folder: Path | None) -> None:
        self._ort, self._real_folder, self._own_path = ort, real_folder, list(ort.__path__)

    def package_spec(self) -> ModuleSpec:
        folder = self._real_folder or Path(self._own_path[0])
        origin = str(folder / "__init__.py")
        spec = ModuleSpec(NAME, _SwappedLoader(origin, self._ort), origin=origin)
        spec.submodule_search_locations, spec.has_location = [str(folder)], True
        return spec

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == NAME:
            return self.package_spec()
        if name == f"{NAME}.backend" or name.rpartition(".")[0] == self._ort.__name__:
            return PathFinder.find_spec(name, self._own_path)
        return None

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        """What `importlib.metadata` asks. A search of particular folders finds nothing here."""
        is_wanted = context is None or (
            (context.name or NAME).lower() == NAME and list(context.path) == sys.path
        )
        if is_wanted and self._real_folder is None:
            from ms_dispatch.ort.installation.metadata import StandInDistribution

            yield StandInDistribution()


class _SwappedLoader(SourceFileLoader):
    """Reads the package's resources, but gives our module to a reload or a fresh import."""

    def __init__(self, origin: str, ort: ModuleType) -> None:
        super().__init__(NAME, origin)
        self._ort = ort

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._ort

    def exec_module(self, module: ModuleType) -> None:
        pass
