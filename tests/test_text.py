"""Whatever a model calls its parts, messages and reports show that as text."""

import traceback
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import ms_dispatch as msd
from ms_dispatch.cli import main
from ms_dispatch.text import printable

#: Erases the screen in two ways, reverses what follows, and starts a line of its own.
NAME = "é\x1b[2J\x9b2J\u202e\r\nforged"
X = np.ones((2, 3), np.float32)


def assert_is_text(text):
    lines = text.split("\n")
    assert all(line.isprintable() and not line.startswith("forged") for line in lines), ascii(text)


def shown(error):
    return "".join(traceback.format_exception(error))


def hostile(op="Softmax", domain="", dim=NAME, reads=f"x{NAME}", **attributes):
    """A model of one node, in which every name is hostile."""
    node = helper.make_node(op, reads.split(","), [f"y{NAME}"], NAME, domain=domain, **attributes)
    x, y = (helper.make_tensor_value_info(f"{c}{NAME}", TensorProto.FLOAT, [dim, 3]) for c in "xy")
    opsets = [helper.make_opsetid(name, 1 if name else 21) for name in {"", domain}]
    graph = helper.make_graph([node], NAME, [x], [y])
    return helper.make_model(graph, opset_imports=opsets, producer_name=NAME).SerializeToString()


def test_only_what_cannot_be_shown_is_spelled_out():
    assert printable(NAME) == r"é\x1b[2J\x9b2J\u202e\r\nforged"
    assert str(msd.Error("two\nlines\x07")) == "two\nlines\\x07"


def test_reports_of_a_session():
    feed, kernels = {f"x{NAME}": X}, {NAME: np.negative}
    with msd.use("reference"):
        slow = msd.InferenceSession(hostile())
    for session in (slow, msd.InferenceSession(hostile(NAME, NAME), kernels=kernels)):
        for report in (session.explain(feed), session.profile(feed)):
            assert "forged" in str(report) and report.tasks[0].nodes == (NAME,)
            assert_is_text(f"{report}\n{report!r}")
    with msd.ops.softmax.register("cpu", "float32", name=NAME)(np.exp):
        for report in (msd.compare(hostile(), feed), msd.ops.softmax.explain(X)):
            assert "forged" in str(report)
            assert_is_text(str(report))


@pytest.mark.parametrize(
    "model",
    [
        hostile(NAME),
        hostile(domain=NAME),
        hostile(reads=f"missing{NAME}"),
        hostile(**{NAME: 1}),
        hostile("Gelu", approximate=NAME),
        hostile("Einsum", equation=NAME),
        hostile("MatMul", reads=f"x{NAME},x{NAME}"),
        hostile("MeanVarianceNormalization", **{NAME: 1}),
        hostile(dim=5),
    ],
    ids=lambda _: "",
)
def test_errors_of_a_session(model):
    with pytest.raises(msd.Error, match="forged") as caught:
        msd.InferenceSession(model).run(None, {f"x{NAME}": X})
    assert_is_text(shown(caught.value))


def test_the_note_on_a_kernels_own_exception():
    session = msd.InferenceSession(hostile(NAME, NAME), kernels={NAME: lambda x: 1 / 0})
    with pytest.raises(Exception, match="by zero") as caught:
        session.run(None, {f"x{NAME}": X})
    assert "forged" in shown(caught.value)
    assert_is_text(shown(caught.value))


def test_an_export_and_its_refusal(tmp_path):
    report = msd.export_c(hostile(dim=2), tmp_path)
    for text in (str(report), *(path.read_text() for path in report.files)):
        assert_is_text(text.replace("\t", " "))
    with pytest.raises(msd.Error, match="forged") as caught:
        msd.export_c(hostile(NAME, NAME), tmp_path)
    assert_is_text(shown(caught.value))


@pytest.mark.parametrize(
    "line",
    [
        "run MODEL -o NAME.npz",
        "run MODEL --json",
        "run MODEL -i NAME.npy",
        "run MODEL --shape NAME",
        "run MODEL NAME",
        "run NAME",
        "explain MODEL",
        "explain MODEL --html",
        "explain MODEL --json",
        "export MODEL -o NAME --shape NAME=2",
        "kernels NAME",
    ],
)
def test_the_command_line(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    Path(f"{NAME}.onnx").write_bytes(hostile())
    words = [word.replace("MODEL", "NAME.onnx").replace("NAME", NAME) for word in line.split()]
    try:
        main(words)
    except SystemExit as usage_error:
        assert usage_error.code == 2
    text = "".join(capsys.readouterr())
    assert "forged" in text
    assert_is_text(text)
    for page in tmp_path.glob("*.html"):
        assert_is_text(page.read_text("utf-8"))
