"""Runs the examples of every page, and follows its links."""

import re
import subprocess
import sys

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import model, node
from tests.support.needs import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_c_that_calls_an_export_runs(tmp_path):
    feeds, weights = {"x": np.ones((1, 3), np.float32)}, {"w": np.float32([[1, 2]] * 3)}
    msd.export_c(model([node("MatMul", "x w", "y")], feeds, weights), tmp_path)
    (tmp_path / "main.c").write_text(examples(ROOT / "docs" / "export.md", "c")[0])
    subprocess.run(["cc", *tmp_path.glob("*.c"), "-lm", "-o", tmp_path / "main"], check=True)
    assert subprocess.check_output([tmp_path / "main"], text=True) == "class 1\n"


def test_the_c_plugin_loads(tmp_path):
    source, library = tmp_path / "relu.c", tmp_path / "librelu.so"
    source.write_text(examples(ROOT / "docs" / "native.md", "c")[0])
    command = ["cc", "-shared", "-fPIC", f"-I{msd.get_include()}", source, "-o", library]
    subprocess.run(command, check=True)
    with msd.load_plugin(library):
        x = np.float32([-1, 2])
        assert msd.ops.relu.resolve(x).name == "my_relu" and msd.ops.relu(x).tolist() == [0, 2]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    """Each as the file that it leads to, and an anchor or ""."""
    text = re.sub(r"`.*?`", "", prose(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for file, _ in links(readme)} == {readme}
