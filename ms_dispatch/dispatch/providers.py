"""What the dispatcher needs of the code that is built on it, and so cannot import."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from ms_dispatch.errors import DispatchError

if TYPE_CHECKING:
    from types import FrameType

    import numpy as np

    from ms_dispatch.dispatch.declarations import Declarations
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry

#: The arguments and the attributes of a call.
SampleCall = tuple[Sequence[object], Mapping[str, object]]


class NativeCode:
    """Compiled code of this process, which `foreign_kernel` makes a kernel of."""

    __name__: str

    def __call__(self, /, *arguments: object, **attributes: object) -> NoReturn:
        raise DispatchError(f"{self.__name__} has no op yet: register it, and call the op")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.__name__} is an address in this process, and cannot be pickled")


class Runner(Protocol):
    """Serves the eager calls of one native kernel."""

    def normalized(
        self, arguments: Sequence[object], keywords: dict[str, object]
    ) -> tuple[Sequence[object], dict[str, object]]:
        """A call as its inputs, with numbers and lists as arrays, and its attributes."""

    def compiled(
        self, inputs: Sequence[object], attributes: dict[str, object]
    ) -> tuple[Any, list[int]]:
        """The runtime's Function for such calls, and the positions of the inputs that it takes."""

    def run_guarded(self, /, *arguments: object, **keywords: object) -> object:
        """One call, which raises if the kernel writes just outside its results."""

    #: `plan(slots, attributes, arrays)` gives the plan that such a Function would make.
    @property
    def plan(self) -> Callable[..., object]: ...


class Providers(Protocol):
    """Each of these loads what it needs when it is first called."""

    #: Another name for the domain "" of the built-in ops.
    DEFAULT_DOMAIN: str

    def load_op(self, key: str) -> None:
        """Defines the built-in op of that name, if there is one."""

    def load_all_ops(self) -> None: ...

    def op_keys(self) -> Collection[str]:
        """The names of the built-in ops, loaded or not."""

    def reference(self, key: str) -> Callable[..., object]:
        """A built-in op's reference, as a plan calls it."""

    def object_kernel(self, key: str, attributes: Mapping[str, object]) -> Callable[..., object]:
        """A built-in op's compiled kernel on strings or maps, as a function of its inputs."""

    def load_layouts(self) -> None:
        """Registers the layouts that the built-in kernels read."""

    def operand_names(self, key: str, which: str) -> Sequence[str]:
        """What its schema calls the "inputs" or the "outputs" of a built-in op."""

    def newest_version(self, key: str) -> int | None:
        """The last opset in which a built-in op changed."""

    def sample_calls(self, op: OpEntry) -> Iterable[SampleCall]:
        """Calls on which to check the kernels of a built-in op."""

    def cpu_name(self) -> str:
        """What tells this machine's timings from those of another."""

    def release(self) -> str:
        """The version of the built-in kernels."""

    def spec(self, dtype: np.dtype[np.generic], shape: Sequence[int]) -> object: ...

    def constant_spec(self, array: np.ndarray[Any, Any]) -> object: ...

    def eager_runner(self, op: OpEntry, kernel: Any) -> Runner: ...

    def foreign_kernel(
        self, op: OpEntry, code: Callable[..., Any], declared: Declarations
    ) -> tuple[Callable[..., Any], Declarations]:
        """What runs a NativeCode or a ufunc as a kernel of `op`, and all that holds of it."""

    def reduce_op(self, op: OpEntry, caller: FrameType | None) -> str | tuple[object, ...]:
        """What `__reduce__` answers to the pickler whose frame is `caller`."""

    def reduce_kernel(
        self, kernel: KernelEntry, caller: FrameType | None
    ) -> tuple[object, ...]: ...


#: Set by the root package before any op can be used.
installed: Providers
