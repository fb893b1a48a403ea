"""Copies the C sources that an export uses, under names of its own."""

from __future__ import annotations

import posixpath
import re

from ms_dispatch import native

_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def read_source(path: str) -> str:
    return (native.csrc_folder() / path).read_text()


class Sources:
    """Files of csrc, flattened into one folder. Everything in them is static."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.files: dict[str, str] = {}

    def header(self, path: str) -> str:
        """Copies a header, with all that it includes, and returns the name of the copy."""
        name = f"{self._prefix}_{path.removeprefix('include/ms_dispatch/').replace('/', '_')}"
        if name not in self.files:
            self.files[name] = ""
            self.files[name] = self.text(path)
        return name

    def text(self, path: str) -> str:
        """A file's text, including copies of the headers that it did."""

        def redirect(include: re.Match[str]) -> str:
            places = [posixpath.join(each, include[1]) for each in (posixpath.dirname(path), "")]
            found = (each for each in places if (native.csrc_folder() / each).exists())
            return f'#include "{self.header(next(found, f"include/{include[1]}"))}"'

        return _INCLUDE.sub(redirect, read_source(path))
