"""What is known of a machine that models are exported for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

#: The target that others fall back to, unless they name another.
PORTABLE = "portable"
#: Its coders call the kernels of a session, with the weights as those keep them.
HOST = "host"
#: Its coders print the loops of captured functions, for this process. Nothing is exported for it.
CAPTURE = "capture"


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    #: Whose coders and graph builders serve where it has none.
    fallback: Target | None
    #: Of constant arrays, in bytes.
    alignment: int = 1
    #: The width of its kernels' indices, which bounds the arena.
    index_bits: int = 32
    #: The folders that its coders' C is looked for in, in order.
    sources: tuple[Path, ...] = ()

    @property
    def lineage(self) -> tuple[str, ...]:
        """Its name, and then those of its fallbacks."""
        return tuple(dict.fromkeys((self.name, *(self.fallback.lineage if self.fallback else ()))))

    @property
    def saves_flash(self) -> bool:
        """Whether its layers keep their integers even where floats would be quicker."""
        return HOST not in self.lineage

    def source(self, path: str) -> Path | None:
        return next((each / path for each in self.sources if (each / path).is_file()), None)
