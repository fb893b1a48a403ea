"""The subfolders of an export: a CMake example, and a self-test with known answers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.host import kernel_units
from ms_dispatch.codegen.known_answers import KnownAnswers, known_answers
from ms_dispatch.codegen.project import Project
from ms_dispatch.codegen.sources import read_source
from ms_dispatch.codegen.targets import HOST
from ms_dispatch.operators.rules import Array
from ms_dispatch.program import Buffer

#: Of a longer layer of floats, this many evenly spaced elements are checked.
_MOST_SAMPLED = 256
#: How far a float may be off, as a share of its layer's largest magnitude.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-2

_CMAKE = """\
cmake_minimum_required(VERSION 3.13)
project({name} C)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(MODEL ${{CMAKE_CURRENT_SOURCE_DIR}}/..)
set(KERNELS{kernels})
{options}
add_library({name}_model STATIC ${{MODEL}}/{name}.c ${{KERNELS}})
target_include_directories({name}_model PUBLIC ${{MODEL}})
target_link_libraries({name}_model PUBLIC {libraries})

add_executable({name}_example main.c)
target_link_libraries({name}_example {name}_model)
"""

_CMAKE_SELFTEST = """
# The self-test includes the model's source, to see each layer's result.
add_executable({name}_selftest ${{MODEL}}/{name}_selftest/selftest.c ${{KERNELS}})
target_link_libraries({name}_selftest {libraries})
enable_testing()
add_test(NAME selftest COMMAND {name}_selftest)
"""

_HOST_OPTIONS = """\
set(ARCH native CACHE STRING "The processor to compile for, as -march takes it")
add_compile_options(-march=${ARCH} -ffp-contract=off -fno-math-errno -fno-trapping-math)
"""

_MAIN = """\
/* Runs the model once, and prints the start of each output. */
#include <stdio.h>

#include "{name}.h"

static unsigned char arena[{NAME}_ARENA_BYTES] __attribute__((aligned(64)));

int main(void) {{
  {name}_reset(arena);
{fill}
  if ({name}_run(arena) != 0) return 1;
{show}
  return 0;
}}
"""

_FILL = """\
  {NAME}_INPUT_{at}_TYPE *input{at} = {name}_input(arena, {at});
  for (int i = 0; i < {NAME}_INPUT_{at}_SIZE; i++) input{at}[i] = {value};"""

_SHOW = """\
  const {NAME}_OUTPUT_{at}_TYPE *output{at} = {name}_output(arena, {at});
  for (int i = 0; i < {NAME}_OUTPUT_{at}_SIZE && i < 16; i++) printf("%g ", (double)output{at}[i]);
  puts("");"""

_SELFTEST = """\
/* Runs the model on known inputs, and names the first layer whose result is wrong.
 *
 * Compile it with every .c file of the model but {name}.c, which it includes. */
#include "selftest.h"

static void check_layer(void *arena, int layer);
#define {NAME}_AFTER_LAYER check_layer
#include "../{name}.c"

{arrays}

static const Check checks[] = {{
{checks}
}};

static Progress progress = {{checks, checks + sizeof checks / sizeof *checks, NULL}};
static unsigned char memory[{NAME}_ARENA_BYTES + 63];

static void check_layer(void *arena, int layer) {{ run_checks(&progress, arena, layer); }}

int main(void) {{
  void *arena = memory + (64 - (uintptr_t)memory % 64) % 64;
  {name}_reset(arena);
{fill}
  const int status = {name}_run(arena);
  check_layer(arena, OUTPUTS);
  return verdict(&progress, status);
}}
"""


def companion_files(project: Project) -> dict[str, str]:
    name, tasks = project.printout.name, [layer.task for layer in project.layers]
    answers = known_answers(project.graph, tasks, project.steps, project.interface)
    files = {
        f"{name}_example/CMakeLists.txt": _cmake(project, has_selftest=answers is not None),
        f"{name}_example/main.c": _main(project, answers),
    }
    if answers is None:
        warnings.warn("the model runs on no made-up input, so it gets no self-test", stacklevel=3)
        return files
    return files | {
        f"{name}_selftest/selftest.h": read_source("embedded/selftest.h"),
        f"{name}_selftest/selftest.c": _selftest(project, answers),
    }


def _cmake(project: Project, has_selftest: bool) -> str:
    printout = project.printout
    is_host = printout.target == HOST
    return (_CMAKE + _CMAKE_SELFTEST * has_selftest).format(
        name=printout.name,
        kernels="".join(f"\n    ${{MODEL}}/{unit}" for unit in kernel_units(printout)),
        options=_HOST_OPTIONS if is_host else "",
        libraries="m pthread" if is_host and printout.threads > 1 else "m",
    )


def _main(project: Project, answers: KnownAnswers | None) -> str:
    names = {"name": project.printout.name, "NAME": project.printout.name.upper()}
    fill = []
    for at, port in enumerate(project.interface.inputs):
        is_index = port.tensor.dtype.kind in "iu" and port.tensor.dtype.itemsize > 1
        value = answers.inputs[at].max(initial=0) if answers and is_index else 0
        fill.append(_FILL.format(at=at, value=value, **names))
    show = [_SHOW.format(at=at, **names) for at in range(len(project.interface.outputs))]
    return _MAIN.format(fill="\n".join(fill), show="\n".join(show), **names)


def _selftest(project: Project, answers: KnownAnswers) -> str:
    name = project.printout.name
    arrays: list[str] = []
    fill: list[str] = []
    checks: list[str] = []
    for at, x in enumerate(answers.inputs):
        arrays += spelling.array_definition(f"sample_{at}", x)
        fill.append(f"  memcpy({name}_input(arena, {at}), sample_{at}, {x.nbytes});")
    for layer, title, buffer, values in _subjects(project, answers):
        expected, step, tolerance = _comparison(values, is_output=layer == "OUTPUTS")
        array, kind = f"expected_{len(checks)}", expected.dtype.name.upper()
        arrays += spelling.array_definition(array, expected)
        fields = [
            layer,
            project.offset(buffer),
            kind,
            expected.size,
            step,
            f"{tolerance:.3g}",
            array,
        ]
        checks.append(f"    {{{', '.join(map(str, fields))},\n     {_string(title)}}},")
    return _SELFTEST.format(
        name=name,
        NAME=name.upper(),
        arrays="\n".join(arrays),
        checks="\n".join(checks) or '    {OUTPUTS, 0, UINT8, 0, 1, 0, NULL, ""},',
        fill="\n".join(fill),
    )


def _subjects(project: Project, answers: KnownAnswers) -> Iterator[tuple[str, str, Buffer, Array]]:
    """When each buffer is checked, what the failure is called, and what the buffer should hold."""
    for answer in answers.layers:
        title = f"layer {answer.layer}: {project.layers[answer.layer].title}"
        yield str(answer.layer), title, answer.buffer, answer.values
    for port, values in zip(project.interface.outputs, answers.outputs, strict=True):
        yield "OUTPUTS", f"output {port.name}", port.tensor.buffer, values.ravel()


def _comparison(values: Array, is_output: bool) -> tuple[Array, int, float]:
    """The elements that are checked, the step between them, and the tolerance."""
    if values.dtype.kind != "f":
        may_be_quantised = values.dtype.kind in "iu" and values.itemsize <= 2
        return (values, 1, 1) if may_be_quantised else (values.view(np.uint8), 1, 0)
    step = 1 if is_output else max(1, values.size // _MOST_SAMPLED)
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
