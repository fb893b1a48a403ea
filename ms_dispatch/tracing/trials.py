"""Tries a call of NumPy's on dummy arrays, to learn whether it is valid and how its results lie.

The order of a result's axes in memory follows from the operands' by no one rule, and differs
between NumPy's releases. So NumPy is asked, once for each case that a run may meet.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np

from ms_dispatch.graph import Array, Dim, Expr, items_of
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.atoms import Atom
from ms_dispatch.graph.dims import evaluate, simplify, structure
from ms_dispatch.tracing.float_errors import raising_warnings
from ms_dispatch.tracing.guesses import symbols_in
from ms_dispatch.tracing.sizes import Size
from ms_dispatch.tracing.strides import Strides, c_order, common, long_axes
from ms_dispatch.tracing.trace import current
from ms_dispatch.tracing.tracer import Number, Tracer

#: The length of a long axis of a shrunken dummy, and an integer that is both an index and a size.
_SHRUNKEN, _INTEGER = 3, 2
#: Of more sizes than this that may be 1, not every combination is tried.
_MAX_COMBINED = 4
_MIN_REUSED_BYTES = 256 * 1024


def leaves_of(x: object) -> Iterator[object]:
    if isinstance(x, dict):
        x = list(x.values())
    if isinstance(x, slice):
        x = (x.start, x.stop, x.step)
    if isinstance(x, list | tuple):
        for item in x:
            yield from leaves_of(item)
    else:
        yield x


def _zeros(shape: Sequence[int], dtype: np.dtype[Any], steps: Sequence[int], gap: int) -> Array:
    """An array whose strides compare as the steps do, with `gap` unused items after each."""
    strides, span = [0] * len(shape), dtype.itemsize * (1 + gap)
    for step in sorted(set(steps) - {0}):
        axes = [at for at, own in enumerate(steps) if own == step]
        for at in axes:
            strides[at] = span
        span *= 1 + gap + sum(max(shape[at] - 1, 0) for at in axes)
    return np.ndarray(shape, dtype, np.zeros(span, np.uint8), strides=strides)


@dataclass(frozen=True)
class _Case:
    """One way to settle what only a run can tell."""

    #: Shrunken dummies are quick, but a call may name positions that they lack.
    is_shrunken: bool
    #: The structures of the dims that are 1. The others are more.
    ones: frozenset[Hashable] = frozenset()
    #: Whether the arrays that may have gaps do, and whether those of unknown order have Fortran's.
    has_gaps: bool = False
    is_fortran: bool = False

    def size(self, dim: Dim, shrunken: int = _SHRUNKEN) -> int:
        if not isinstance(dim, Expr):
            return shrunken if self.is_shrunken and dim > 1 else dim
        if structure(dim) in self.ones:
            return 1
        if self.is_shrunken:
            return shrunken
        guesses, values = current().guesses, dict[Atom, int]()
        for symbol in symbols_in(dim):
            is_plausible = symbol in guesses.seen and symbol.hint not in (0, 1)
            is_one = structure(Expr({(symbol,): 1}, guesses)) in self.ones
            values[symbol] = 1 if is_one else symbol.hint if is_plausible else 2 * _INTEGER
        size: int = evaluate(dim, values)
        return size

    def dummy(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(self.dummy, x))
        if isinstance(x, slice):
            return slice(*self.dummy([x.start, x.stop, x.step]))
        if isinstance(x, Size | Expr):
            return self._integer(x.dim if isinstance(x, Size) else x)
        if isinstance(x, Number):
            return self._array(x.tracer).item()
        if isinstance(x, Tracer):
            return self._array(x)[()] if x.is_scalar else self._array(x)
        return x

    def _integer(self, dim: Dim) -> int:
        dim = simplify(dim)
        return self.size(dim, _INTEGER) if isinstance(dim, Expr) else dim

    def _array(self, x: Tracer) -> Array:
        if not x.ndim:
            known = x.spec.value if x.spec.value is not None else current().pinned.get(x.value)
            if known is None and (items := items_of(x.spec)) is not None:
                known = np.array(self._integer(items.item()))
            return np.array(1 if known is None else known).astype(x.dtype)
        steps = x.strides.steps or c_order(x.ndim).steps or ()
        steps = steps[::-1] if x.strides.steps is None and self.is_fortran else steps
        gap = int(self.has_gaps and not x.strides.is_packed)
        array = _zeros([*map(self.size, x.dims)], x.dtype, steps, gap)
        if self.is_shrunken or x.dtype == bool:
            array[...] = 1
        if x.dtype.kind in "biu" and x.spec.value is not None and not self.is_shrunken:
            array[...] = x.spec.value
        elif x.ndim > 1 and array.shape[-1] == array.shape[-2]:
            # This makes matrices positive definite, as np.linalg may need.
            np.einsum("...ii->...i", array)[...] = 2
        return array


class Trial:
    """A call whose arguments hold Tracers."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[object],
        keywords: Mapping[str, object] = {},
    ) -> None:
        self._function, self._arguments, self._keywords = function, arguments, keywords
        self._leaves = list(leaves_of([*arguments, *keywords.values()]))
        self._arrays = [x for x in self._leaves if isinstance(x, Tracer)]

    def lay_out(self, result: object, may_shrink: bool = True) -> None:
        """Gives the new arrays among its translation's results NumPy's strides.

        Raises what NumPy does, where that is sure to be the fault of the call.
        """
        new = {at: x for at, x in enumerate(leaves_of(result)) if self._has_an_order(x)}
        errors = []
        for case in [_Case(is_shrunken=True)] * may_shrink + [_Case(is_shrunken=False)]:
            try:
                found = self._run(case)
            except Exception as error:
                errors.append(error)
                continue
            if all(_shows_the_order(found[at], x) for at, x in new.items()):
                for x, strides in zip(new.values(), self._agreed(case, found, new), strict=True):
                    x.strides = strides
                return
        if len(errors) == 2 and self._is_invalid(*errors):
            raise errors[0]
        for x in new.values():
            x.strides = self._unknown()

    def _has_an_order(self, x: object) -> TypeGuard[Tracer]:
        if not isinstance(x, Tracer) or x.window or x.derivation or len(long_axes(x.dims)) < 2:
            return False
        return not any(x is operand for operand in self._arrays)

    def _unknown(self) -> Strides:
        return Strides.unknown(x.strides for x in self._arrays)

    def _run(self, case: _Case) -> list[Any]:
        keywords = {name: case.dummy(x) for name, x in self._keywords.items()}
        with raising_warnings():
            return [*leaves_of(self._function(*case.dummy([*self._arguments]), **keywords))]

    def _is_invalid(self, first: Exception, second: Exception) -> bool:
        """Whether the same complaint at two sizes, and of other elements, holds for the run too."""
        if repr(first) != repr(second) or isinstance(first, np.linalg.LinAlgError):
            return False
        if isinstance(first, TypeError | DeprecationWarning | FutureWarning):
            return True
        dims = self._open_dims().values()
        is_as_seen = all(current().guesses.is_seen(dim) and dim.hint > 1 for dim in dims)
        return isinstance(first, ValueError) and is_as_seen

    def _open_dims(self) -> dict[Hashable, Expr]:
        dims = [dim for x in self._arrays for dim in x.dims]
        dims += [simplify(x.dim) for x in self._leaves if isinstance(x, Size)]
        return {structure(dim): dim for dim in dims if isinstance(dim, Expr)}

    def _agreed(self, usual: _Case, found: list[Any], new: Mapping[int, Tracer]) -> list[Strides]:
        """The strides that hold in every case. Runs check for sizes of 1 that would change them."""
        if not new:
            return []
        seen = [found, *self._outcomes(usual)]
        agreed = [common([(Strides.of(x[at]), x[at].shape) for x in seen]) for at in new]
        if any(strides.steps is None for strides in agreed):
            return [self._unknown() if each.steps is None else each for each in agreed]
        dims, checked = self._open_dims(), set[Hashable]()
        for ones in _combinations(list(dims)):
            seen = [] if ones & checked else self._outcomes(replace(usual, ones=ones))
            pairs = itertools.product(seen, zip(new, agreed, strict=True))
            if not all(own.describes(Strides.of(x[at]), x[at].shape) for x, (at, own) in pairs):
                longer = (key for key in dims if key in ones and _is_usually_long(dims[key]))
                if (key := next(longer, None)) is None:
                    return [self._unknown()] * len(new)
                checked.add(key)
        return agreed

    def _outcomes(self, sized: _Case) -> list[list[Any]]:
        """What it gives at those sizes, for each way in which the operands may lie."""
        may_have_gaps = not all(x.strides.is_packed for x in self._arrays)
        may_be_turned = any(x.strides.steps is None for x in self._arrays)
        outcomes = []
        for gaps, turned in itertools.product({False, may_have_gaps}, {False, may_be_turned}):
            if sized.ones or gaps or turned:
                with contextlib.suppress(Exception):
                    outcomes.append(self._run(replace(sized, has_gaps=gaps, is_fortran=turned)))
        return outcomes


def allow_for_reuse(temporary: object, result: object) -> None:
    """NumPy's operators may put a result in a large operand that nothing else holds.

    Whether they do depends on the system and on the Python, so then its order is not known.
    """
    if not (isinstance(temporary, Tracer) and isinstance(result, Tracer)):
        return
    is_own = temporary.window is None and temporary.ndim == result.ndim
    if not is_own or temporary.strides.describes(result.strides, temporary.dims):
        return
    room = _MIN_REUSED_BYTES - 1 - temporary.spec.size * temporary.dtype.itemsize
    if not current().speculate(room, Relation.NOT_NEGATIVE):
        result.strides = Strides.unknown([temporary.strides])


def _shows_the_order(found: object, x: Tracer) -> bool:
    if not isinstance(found, np.ndarray) or found.ndim != x.ndim:
        return False
    return set(long_axes(x.dims)) <= set(long_axes(found.shape))


def _is_usually_long(dim: Expr) -> bool:
    return current().speculate(dim - 2, Relation.NOT_NEGATIVE)


def _combinations(keys: Sequence[Hashable]) -> Iterator[frozenset[Hashable]]:
    for count in range(1, 1 + (len(keys) if len(keys) <= _MAX_COMBINED else 2)):
        yield from map(frozenset, itertools.combinations(keys, count))
