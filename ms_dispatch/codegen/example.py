"""The CMake project that comes with an export."""

from __future__ import annotations

from ms_dispatch.codegen.known_answers import KnownAnswers
from ms_dispatch.codegen.project import Project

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


def example_files(project: Project, answers: KnownAnswers | None) -> dict[str, str]:
    folder = f"{project.writer.name}_example"
    return {
        f"{folder}/CMakeLists.txt": _cmake(project, has_selftest=answers is not None),
        f"{folder}/main.c": _main(project, answers),
    }


def _cmake(project: Project, has_selftest: bool) -> str:
    writer = project.writer
    units = (unit for unit in writer.files if unit.endswith(".c"))
    return (_CMAKE + _CMAKE_SELFTEST * has_selftest).format(
        name=writer.name,
        kernels="".join(f"\n    ${{MODEL}}/{unit}" for unit in units),
        options=writer.cmake_options,
        libraries=writer.libraries,
    )


def _main(project: Project, answers: KnownAnswers | None) -> str:
    names = {"name": project.writer.name, "NAME": project.writer.name.upper()}
    fill = []
    for at, port in enumerate(project.interface.inputs):
        is_index = port.tensor.dtype.kind in "iu" and port.tensor.dtype.itemsize > 1
        value = answers.inputs[at].max(initial=0) if answers and is_index else 0
        fill.append(_FILL.format(at=at, value=value, **names))
    show = [_SHOW.format(at=at, **names) for at in range(len(project.interface.outputs))]
    return _MAIN.format(fill="\n".join(fill), show="\n".join(show), **names)
