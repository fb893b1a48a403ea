"""The kernels of the portable and Cortex-M targets. Importing this registers them.

They call the functions of csrc/embedded or describe plain loops, keep their weights unpadded, and
ask for next to no scratch.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
