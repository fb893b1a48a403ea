"""The package's public names, with every built-in coder and target registered."""

from ms_dispatch.codegen.coder import OperatorCoder as OperatorCoder
from ms_dispatch.codegen.context import Context as Context
from ms_dispatch.codegen.export import export_c as export_c
from ms_dispatch.codegen.jit import coders as _capture_coders  # noqa: F401
from ms_dispatch.codegen.registry import coders as coders
from ms_dispatch.codegen.registry import register as register
from ms_dispatch.codegen.registry import register_target as register_target
from ms_dispatch.codegen.targets import cortex_m, host, portable  # noqa: F401
