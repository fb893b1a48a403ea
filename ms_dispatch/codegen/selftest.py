"""The self-test that comes with an export."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ms_dispatch import native
from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.known_answers import KnownAnswers
from ms_dispatch.codegen.project import Project
from ms_dispatch.graph import Array

#: Of a longer layer of floats, this many evenly spaced elements are checked.
_MAX_SAMPLED = 256
#: How far a float may be off, as a share of its layer's largest magnitude.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-2


def selftest_files(project: Project, answers: KnownAnswers) -> dict[str, str]:
    folder = f"{project.writer.name}_selftest"
    return {
        f"{folder}/selftest.h": (native.csrc_folder() / "embedded/selftest.h").read_text(),
        f"{folder}/selftest.c": _selftest(project, answers),
    }


def _selftest(project: Project, answers: KnownAnswers) -> str:
    name = project.writer.name
    arrays: list[str] = []
    fill: list[str] = []
    checks: list[str] = []
    for at, x in enumerate(answers.inputs):
        arrays += spelling.array_definition(f"sample_{at}", x)
        fill.append(f"  memcpy({name}_input(arena, {at}), sample_{at}, {x.nbytes});")
    for layer, title, offset, values in _subjects(project, answers):
        expected, step, tolerance = _comparison(values, is_output=layer == "OUTPUTS")
        array, kind = f"expected_{len(checks)}", expected.dtype.name.upper()
        arrays += spelling.array_definition(array, expected)
        fields = [layer, offset, kind, expected.size, step, f"{tolerance:.3g}", array]
        checks.append(f"    {{{', '.join(map(str, fields))},\n     {_string(title)}}},")
    return project.writer.fill(
        "selftest.c",
        arrays="\n".join(arrays),
        checks="\n".join(checks) or '    {OUTPUTS, 0, UINT8, 0, 1, 0, NULL, ""},',
        fill="\n".join(fill),
    )


def _subjects(project: Project, answers: KnownAnswers) -> Iterator[tuple[str, str, str, Array]]:
    """When a buffer is checked, what a failure is called, where it lies, and its due values."""
    offsets = project.writer.offsets
    for answer in answers.layers:
        title = f"layer {answer.layer}: {project.layers[answer.layer].title}"
        band = project.layers[answer.layer].block.band
        if band and band.turn.cut.result is answer.buffer:
            yield str(answer.layer), title, "IN_BANDS", answer.values
        elif answer.buffer in offsets and (not band or band.result.buffer is answer.buffer):
            yield str(answer.layer), title, str(offsets[answer.buffer]), answer.values
    for port, values in zip(project.interface.outputs, answers.outputs, strict=True):
        yield "OUTPUTS", f"output {port.name}", str(offsets[port.tensor.buffer]), values.ravel()


def _comparison(values: Array, is_output: bool) -> tuple[Array, int, float]:
    """The elements that are checked, the step between them, and the tolerance."""
    if values.dtype.kind != "f":
        may_be_quantised = values.dtype.kind in "iu" and values.itemsize <= 2
        return (values, 1, 1) if may_be_quantised else (values.view(np.uint8), 1, 0)
    step = 1 if is_output else max(1, values.size // _MAX_SAMPLED)
    # A step that shares a factor with the size would keep to the same few channels.
    while math.gcd(step, values.size) > 1:
        step += 1
    largest = float(abs(values[np.isfinite(values)]).max(initial=1e-3))
    share = _HALF_TOLERANCE if values.dtype == np.float16 else _TOLERANCE
    return values[::step], step, share * largest


def _string(text: str) -> str:
    """A C string of at most 500 characters, in which nothing from a model is more than a letter."""
    shown = text if len(text) <= 500 else f"{text[:247]} ... {text[-247:]}"
    plain = "".join(c if " " <= c <= "~" and c not in '"\\?*' else "_" for c in shown)
    return f'"{plain}"'
