"""The parts of the C files that all coders add to."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping

from ms_dispatch import native
from ms_dispatch.codegen.target import Target
from ms_dispatch.errors import ExportError
from ms_dispatch.program import Buffer
from ms_dispatch.program.tasks import Label

_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


class CWriter:
    def __init__(self, name: str, target: Target, threads: int) -> None:
        self.name, self.target, self.threads = name, target, threads
        self.includes: dict[str, None] = {}
        self.declarations: dict[str, None] = {}
        self.constants: list[str] = []
        self.constant_names: dict[object, str] = {}
        self.labels: dict[Label, str] = {}
        #: Copies of the target's sources, flattened into one folder.
        self.files: dict[str, str] = {}
        #: What stands round the statements of the layers.
        self.run_function = "int {name}_run(void *arena) {{\n{body}\n}}"
        #: What the example's CMake project needs to build the model.
        self.cmake_options, self.libraries = "", "m"
        #: Where each buffer starts in the arena; known once every coder is prepared.
        self.offsets: Mapping[Buffer, int] = {}
        self.is_laid_out = False

    def label(self, label: Label) -> str:
        return self.labels.setdefault(label, f"{label.name or 'label'}_{len(self.labels)}")

    def fill(self, template: str, **fields: object) -> str:
        """A file of csrc/embedded/templates, with each @field@ replaced."""
        text = (native.csrc_folder() / "embedded" / "templates" / f"{template}.in").read_text()
        fields |= {"name": self.name, "NAME": self.name.upper()}
        return re.sub(r"@(\w+)@", lambda found: str(fields[found[1]]), text)

    def copy(self, path: str) -> str:
        """Copies one of the target's sources, with those that it includes. Gives the new name."""
        name = f"{self.name}_{path.removeprefix('include/ms_dispatch/').replace('/', '_')}"
        source = self.target.source(path)
        if source is None or source.suffix not in (".h", ".c") or path == "weights.h":
            raise ExportError(f"{path!r} is no .h or .c file that the target's sources may have")

        def redirect(include: re.Match[str]) -> str:
            places = (posixpath.dirname(path), "", "include")
            paths = (posixpath.normpath(posixpath.join(each, include[1])) for each in places)
            found = next(filter(self.target.source, paths), None)
            return f'#include "{self.copy(found)}"' if found else include[0]

        if name not in self.files:
            self.files[name] = ""  # Headers may include each other.
            self.files[name] = _INCLUDE.sub(redirect, source.read_text("utf-8"))
        return name
