from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_Tensor = tuple[int, int, int, list[int], list[int]] | None

ABI_VERSION: int
#: The addresses of the MsdKernels in csrc/python/foreign.h. The first is 0 where there is none.
C_FUNCTION_KERNEL: int
UFUNC_KERNEL: int

def ufunc_loop(ufunc: np.ufunc, index: int, /) -> tuple[int, int]: ...
def isa_levels() -> list[tuple[str, bool]]: ...
def has_separate_adders() -> bool: ...
def request_amx() -> bool: ...
def builtin_kernels() -> list[tuple[str, str, str, int]]: ...
def workspace_bytes(
    address: int,
    inputs: Sequence[_Tensor],
    outputs: Sequence[_Tensor],
    params: Sequence[int],
    threads: int,
    /,
) -> int: ...
def run_kernel(
    address: int, inputs: Sequence[_Tensor], outputs: Sequence[_Tensor], params: Sequence[int], /
) -> str | None: ...
def plugin_kernels(path: bytes, /) -> list[tuple[str, int, str, str, str, str, int, int, int]]: ...

class RunControl:
    """Stops runs from another thread, and receives their profile."""

    terminate: bool
    @property
    def _spans(self) -> list[tuple[Any, int, int, int, int, int]]:
        """For each marked task: it, its stream, its start and end in ns, its macs and bytes."""

class Executable:
    def __new__(cls, image: Any, /) -> Executable: ...
    @property
    def image(self) -> Any: ...

class Function:
    """A subclass gives `_miss(arguments) -> Executable`."""

    def __call__(self, *arguments: object) -> list[Any]: ...
    def run(
        self, arguments: Sequence[object], control: RunControl | None = None, out: object = None, /
    ) -> list[Any]:
        """`out` is the first result if that can be computed right in it; else it is left alone."""
    def resolve(self, arguments: Sequence[object], moving: Sequence[int], /) -> object:
        """What `resolve` of csrc/python/straight.h gives."""
    @property
    def straight_entry(self) -> int:
        """The address of `call_straight` in that header."""
    @property
    def arena_bytes(self) -> int: ...
    @property
    def _executables(self) -> list[Executable]: ...
    def _insert(self, executable: Executable, /) -> None: ...
    def _find(self, arguments: Sequence[object], /) -> Executable | None: ...

class Transaction:
    """Runs a Function on the arguments, and on the address of a journal as one more.

    Each update is (output, input, coverage). That output is the input's new content, or True where
    the Program writes there itself, and is None in the results. Elements that the coverage leaves
    out are not touched. A call that raises has changed nothing.
    The function gets the transposes of the arguments at the positions `transposed`.
    """

    def __new__(
        cls,
        function: Function,
        updates: Sequence[tuple[int, int, int]],
        transposed: Sequence[int],
        /,
    ) -> Transaction: ...
    def __call__(self, *arguments: object) -> list[Any]: ...
    def run(self, arguments: tuple[object, ...], control: RunControl | None, /) -> list[Any]: ...

_ArrayType = tuple[Any, int]

class MachineCode:
    """Runs the kernel at `address` as csrc/jit/run.h describes. An array's type is (dtype, rank).

    An input is (type, order, is updated, needs a copy), and a site (function, arguments, results,
    gets copies). A failed check raises `failure`. A call that raises has changed nothing.
    """

    def __new__(
        cls,
        address: int,
        inputs: Sequence[tuple[_ArrayType, str, bool, bool]],
        constants: Sequence[object],
        outputs: Sequence[_ArrayType],
        sites: Sequence[tuple[object, Sequence[_ArrayType], Sequence[_ArrayType], bool]],
        slot_count: int,
        failure: type[Exception],
        /,
    ) -> MachineCode: ...
    def __call__(self, *arguments: object) -> list[Any]: ...

class NamedCall:
    """Runs a Function on a dict of feeds.

    Unless the feeds are exactly the named arrays and match a cached Program, `prepare(feeds)`
    gives the arguments. `state` holds more of the named arrays, and a run's Store tasks update it.
    While one call is under way, another or `set_state` then raises `busy_error()`.
    `texts` has the declared shapes of the inputs that take arrays of str. `maps` has a function
    for each that takes a map, which gives the argument, or NotImplemented to leave it to `prepare`.
    """

    def __new__(
        cls,
        function: Function,
        input_names: Sequence[str],
        prepare: Callable[[Any], Sequence[Any]],
        state: dict[str, Any] = ...,
        busy_error: Callable[[], Exception] = ...,
        texts: dict[str, tuple[int | str | None, ...] | None] = ...,
        maps: dict[str, Callable[[object], object]] = ...,
    ) -> NamedCall: ...
    def set_state(self, values: dict[str, Any], /) -> None: ...
    def __call__(
        self, feeds: Mapping[str, Any], control: RunControl | None = None, /
    ) -> list[Any]: ...
    @property
    def prepare(self) -> Callable[[Any], Sequence[Any]]: ...
