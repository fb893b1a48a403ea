"""The CMake project that comes with an export."""

from __future__ import annotations

from ms_dispatch.codegen.known_answers import KnownAnswers
from ms_dispatch.codegen.project import Project

_FILL = """\
  {NAME}_INPUT_{at}_TYPE *input{at} = {name}_input(arena, {at});
  for (int i = 0; i < {NAME}_INPUT_{at}_SIZE; i++) input{at}[i] = {value};"""

_SHOW = """\
  const {NAME}_OUTPUT_{at}_TYPE *output{at} = {name}_output(arena, {at});
  for (int i = 0; i < {NAME}_OUTPUT_{at}_SIZE && i < 16; i++) printf("%g ", (double)output{at}[i]);
  puts("");"""


def example_files(project: Project, answers: KnownAnswers | None) -> dict[str, str]:
    writer, folder = project.writer, f"{project.writer.name}_example"
    units = "".join(f"\n    ${{MODEL}}/{unit}" for unit in writer.files if unit.endswith(".c"))
    build = {"kernels": units, "options": writer.cmake_options, "libraries": writer.libraries}
    cmake = writer.fill("CMakeLists.txt", **build)
    cmake += writer.fill("selftest.cmake", **build) if answers else ""
    return {f"{folder}/CMakeLists.txt": cmake, f"{folder}/main.c": _main(project, answers)}


def _main(project: Project, answers: KnownAnswers | None) -> str:
    names = {"name": project.writer.name, "NAME": project.writer.name.upper()}
    fill = []
    for at, port in enumerate(project.interface.inputs):
        is_index = port.tensor.dtype.kind in "iu" and port.tensor.dtype.itemsize > 1
        value = answers.inputs[at].max(initial=0) if answers and is_index else 0
        fill.append(_FILL.format(at=at, value=value, **names))
    show = [_SHOW.format(at=at, **names) for at in range(len(project.interface.outputs))]
    return project.writer.fill("main.c", fill="\n".join(fill), show="\n".join(show))
