"""Makes `import onnxruntime` give this package."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

from ms_dispatch.ort import entries
from ms_dispatch.ort.installation import capi, package, workers
from ms_dispatch.ort.installation.finders import NAME, find_elsewhere


def install(*, matmul_precision: str | None = None, skip_padding: bool | None = None) -> None:
    """From here on, `import onnxruntime` gives ms_dispatch.ort, whether or not it is installed.

    So it does in the workers that this process starts. An installed onnxruntime still supplies its
    tools and its C library. Modules that have already imported it keep it, and a warning says so.

    A keyword is the default of the config entry `ms_dispatch.KEYWORD`, in all later sessions.
    """
    import ms_dispatch.ort as ort

    entries.set_defaults(matmul_precision=matmul_precision, skip_padding=skip_padding)
    if sys.modules.get(NAME) is ort:
        return
    if sys.modules.get(NAME) is not None:
        warnings.warn(
            "onnxruntime was imported before ms_dispatch.install(): "
            "the modules that imported it go on using it",
            stacklevel=2,
        )
    evicted = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_theirs(name)}
    if not any(isinstance(finder, package.PackageFinder) for finder in sys.meta_path):
        real = find_elsewhere(NAME, None)
        # An uninstall may leave an empty folder, which passes for a namespace package.
        folder = Path(real.origin).parent if real and real.origin else None
        package.stand_in(ort, folder)
        capi.stand_in(ort, folder, evicted.get(capi.EXTENSION))
        workers.pass_on_the_swap()
    sys.modules.update(capi.modules, **{NAME: ort})


def _is_theirs(module_name: str) -> bool:
    return module_name.partition(".")[0] == NAME
