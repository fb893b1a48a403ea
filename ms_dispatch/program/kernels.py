"""How a Program names the code that it runs. Only the linker turns a name into an address."""

from __future__ import annotations

import enum
from typing import NamedTuple

#: The `library` of the Python kernels that the runtime has in every process.
RUNTIME_LIBRARY = "runtime"
#: That of the built-in ops' NumPy references. A name is an op's, then "#" and a number.
REFERENCE_LIBRARY = "references"
#: The same for their compiled kernels on strings and maps.
OBJECT_LIBRARY = "objects"


class Provider(enum.Enum):
    """Where a kernel comes from, and so what a KernelRef's `library` means."""

    BUILT_IN = "built in"
    #: `library` is the absolute path of a shared library.
    PLUGIN = "plugin"
    #: `library` is the key of an entry in the cache of compiled kernels.
    COMPILED = "compiled"
    #: An MsdKernel that this process made, and no other can find.
    POINTER = "function pointer"
    #: A function of this process, unless it has one of the libraries above.
    PYTHON = "Python"
    #: It exists only as the C that a coder prints, for the export target that `library` names.
    TARGET = "export target"

    # Enum's own is Python, and the linker looks up the kernel of each task.
    __hash__ = object.__hash__


class KernelRef(NamedTuple):
    """A kernel, by name."""

    provider: Provider
    name: str
    #: What the CPU must have: an ISA level, and then any extensions of it.
    cpu_features: tuple[str, ...] = ()
    library: str = ""

    @property
    def op(self) -> str:
        """The op whose reference or kernel on objects it is, if it is one."""
        is_of_op = self.library in (REFERENCE_LIBRARY, OBJECT_LIBRARY)
        return self.name.rpartition("#")[0] if is_of_op else ""
