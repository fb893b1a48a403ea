"""Imports run one way. import-linter orders the packages; this sees what it cannot."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ms_dispatch
from ms_dispatch.runtime.cache.key import SKIPPED_FOLDERS

PACKAGE = Path(ms_dispatch.__file__).parent
IMPORTERS = ("import_module", "__import__")
#: The one compiled module holds the executor too, which `runtime` drives.
EXTENSION = "ms_dispatch.native._native"


def imports_by_name(source):
    """The modules of ours that calls spell out, as far as they do."""
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(IMPORTERS):
            for part in (each for argument in call.args[:1] for each in ast.walk(argument)):
                name = part.value if isinstance(part, ast.Constant) else None
                if isinstance(name, str) and name.startswith(("ms_dispatch", "..")):
                    yield name


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("importlib.import_module('ms_dispatch.plan').Planner", ["ms_dispatch.plan"]),
        ("import_module(f'ms_dispatch.operators.{name}')", ["ms_dispatch.operators."]),
        ("import_module('..plan', __package__)", ["..plan"]),
        ("__import__('ms_dispatch.ort')", ["ms_dispatch.ort"]),
        ("importlib.import_module(f'{__name__}.{family}')", []),
    ],
)
def test_imports_by_name_are_found(source, found):
    assert list(imports_by_name(source)) == found


def test_no_package_imports_another_by_name():
    hidden = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        for name in imports_by_name(path.read_text())
        if name.split(".")[:2] != [PACKAGE.name, path.relative_to(PACKAGE).parts[0]]
    ]
    assert not hidden


def statements_that_run(node):
    """The import statements under a node, but for those that only a type checker reads."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from statements_that_run(child)


@functools.cache
def import_graph():
    """For each module of ours, those of ours that it imports, at once or in a function."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in (*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi"))
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        if path.suffix == ".pyi":
            continue
        for statement in statements_that_run(ast.parse(path.read_text())):
            parent = getattr(statement, "module", None)
            for alias in statement.names:
                imported = f"{parent}.{alias.name}" if parent else alias.name
                graph[name] |= {imported if imported in paths else parent} & paths.keys()
    return graph


def test_no_files_import_each_other_in_a_circle():
    assert "ms_dispatch.dispatch.entries" in import_graph()["ms_dispatch.dispatch.catalog"]
    graphlib.TopologicalSorter(import_graph()).prepare()


def test_no_headers_include_each_other_in_a_circle():
    sources = PACKAGE.parent / "csrc"
    graph = {
        path.relative_to(sources).as_posix(): re.findall(r'#include "(.+)"', path.read_text())
        for path in sources.rglob("*.h")
    }
    assert "simd/vector.h" in graph["simd/math.h"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_private_module_is_imported_only_within_its_package():
    trespasses = [
        f"{name} imports {imported}"
        for name, imports in import_graph().items()
        for imported in imports - {EXTENSION}
        if "._" in imported and not f"{name}.".startswith(imported.rpartition("._")[0] + ".")
    ]
    assert not trespasses


def test_no_session_runs_code_that_the_plan_caches_key_leaves_out():
    def is_skipped(name):
        return not set(name.split(".")).isdisjoint(SKIPPED_FOLDERS)

    importers = {name for name, imports in import_graph().items() if any(map(is_skipped, imports))}
    assert {name for name in importers if not is_skipped(name)} == {"ms_dispatch.__main__"}


def test_the_dispatcher_knows_no_onnx():
    sources = [*PACKAGE.glob("dispatch/*.py"), *PACKAGE.glob("dispatch/*.p[xy][dix]")]
    assert sources and not [path.name for path in sources if "onnx" in path.read_text().lower()]


def packages_after(statement):
    script = f"import sys, numpy, ms_dispatch as msd; {statement}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return {name.split(".")[1] for name in loaded if name.startswith("ms_dispatch.")}


def test_eager_calls_load_no_pass_that_they_do_not_use():
    assert not packages_after("x = numpy.ones(4); msd.ops.add(x, x)") & {"eager", "plan"}
    loaded = packages_after("msd.ops.softmax(numpy.ones(4, 'f4'))")
    assert "plan" in loaded and not loaded & {"fusion", "importer", "ort"}
