"""`msd.from_pointer`: a plain C function as a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ms_dispatch import native
from ms_dispatch.dispatch import OpEntry, Place
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.places import ANY, dtype_of
from ms_dispatch.errors import RegistrationError, UnsupportedError
from ms_dispatch.foreign import arguments as listing
from ms_dispatch.foreign.arguments import Argument, Kind
from ms_dispatch.foreign.calls import FunctionCall
from ms_dispatch.foreign.functions import inspect_function
from ms_dispatch.foreign.kernels import ForeignCode, lowered_kernel
from ms_dispatch.graph import Spec
from ms_dispatch.opdef.kernels import NativeKernel


def from_pointer(function: object, arguments: str) -> FunctionPointer:
    """Makes a C function fit for `op.register(...)`, to run with no Python and without the GIL.

    `function` is a ctypes or cffi function, a numba cfunc, a SciPy LowLevelCallable or an
    address. It is kept alive for as long as anything may call it. `arguments` lists what it is
    given, as in "x, y, out, x.size": an array's name is its dense data, `out` the result's,
    `x.size`, `x.ndim` and `x.shape[0]` are int64, and an attribute's name is its value.
    """
    return FunctionPointer(function, arguments)


class FunctionPointer(ForeignCode):
    """A C function, and what it is to be given."""

    def __init__(self, function: object, arguments: str) -> None:
        self._owner, self._function = function, inspect_function(function)
        self._arguments = listing.parse(arguments)
        self.__name__, self.__doc__ = self._function.name, f"A C function of ({arguments})."
        if not native.C_FUNCTION_KERNEL:
            raise UnsupportedError("from_pointer knows the calls of x86-64 and aarch64 only")

    def __repr__(self) -> str:
        return f"{self.__name__}({', '.join(argument.text for argument in self._arguments)})"

    def kernel_for(self, op: OpEntry, declared: Declarations) -> tuple[NativeKernel, Declarations]:
        try:
            arguments = listing.fitted(op, self._function, self._arguments)
            declared = _with_precision(op, declared, arguments)
            _check_results(op, declared, arguments)
        except ValueError as error:
            raise RegistrationError(f"{self!r} does not fit {op.key}: {error}") from None
        call = FunctionCall(op, declared, self._function, arguments, self._owner)
        kernel = lowered_kernel(op, declared.place, self.__name__, call.lower, call.numbers)
        if call.takes_everything:
            return kernel, declared
        when = _both(call.serves, declared.when) if declared.when else call.serves
        return kernel, declared._replace(when=when)


def _both(ours: Callable[..., bool], users: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(users)
    def when(*inputs: object, **attributes: object) -> bool:
        return ours(*inputs, **attributes) and users(*inputs, **attributes)

    return when


def _input_data(op: OpEntry, arguments: Sequence[Argument]) -> Iterator[tuple[int, Argument]]:
    for argument in arguments:
        if argument.kind is Kind.DATA and argument.result is None:
            yield op.parameters.positional.index(argument.name), argument


def _with_precision(
    op: OpEntry, declared: Declarations, arguments: Sequence[Argument]
) -> Declarations:
    """A C function reads one type, so "any" means the one that it declares."""
    for position, argument in _input_data(op, arguments):
        precision = declared.place_of(position, op.operands).precision
        if precision != ANY:
            _check_elements(argument, dtype_of(precision))
        elif position not in op.operands:
            if argument.dtype is None or position in declared.inputs:
                raise ValueError(f"nothing says what {argument.text} holds: give precision=")
            target, _, layout = declared.place
            declared = declared._replace(place=Place(target, argument.dtype, layout))
    return declared


def _check_results(op: OpEntry, declared: Declarations, arguments: Sequence[Argument]) -> None:
    results = _typical_results(op, declared, arguments)
    if results is None:
        return
    written = listing.written_results(arguments)
    if len(written) != len(results):
        raise ValueError(f"the op has {len(results)} results, but it writes {len(written)}")
    for argument in arguments:
        if argument.kind is Kind.DATA and argument.result is not None:
            place = declared.outputs.get(argument.result)
            is_stated = place is not None and place.precision != ANY
            dtype = dtype_of(place.precision) if place and is_stated else None
            _check_elements(argument, results[argument.result].dtype if dtype is None else dtype)


def _typical_results(
    op: OpEntry, declared: Declarations, arguments: Sequence[Argument]
) -> Sequence[Spec] | None:
    """What the shape rule makes of plain inputs. Where it takes none, the first call will tell."""
    numbers = {each.name: each.dtype for each in arguments if each.kind is Kind.NUMBER}
    required = [name for name in op.parameters.names if name not in op.parameters.defaults]
    attributes = {name: 1 for name in required if name in op.parameters.keyword_only}
    positional = [name for name in required if name not in attributes]
    precisions = [declared.place_of(at, op.operands).precision for at in range(len(positional))]
    dtypes = [np.dtype(np.int64) if each == ANY else dtype_of(each) for each in precisions]
    for rank in range(1, 5):
        specs = [
            Spec(dtype, () if name in numbers else (2,) * rank)
            for name, dtype in zip(positional, dtypes, strict=True)
        ]
        try:
            return [Spec(each.dtype, each.shape) for each in op.apply_rule(specs, attributes)]
        except Exception:  # A user's rule refuses a rank in any way that it likes.
            continue
    return None


def _check_elements(argument: Argument, dtype: np.dtype[np.generic]) -> None:
    if problem := listing.disagreement(argument, dtype):
        raise ValueError(problem)
