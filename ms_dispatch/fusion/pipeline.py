"""The order of the passes over a typed graph."""

from __future__ import annotations

from ms_dispatch.dispatch import Registry
from ms_dispatch.fusion.rewriting import Editor, Stage


def fuse(editor: Editor, builders: Registry) -> None:
    for stage in Stage:
        editor.run(stage)
        if stage is Stage.QUANTIZED:
            editor.fold()
