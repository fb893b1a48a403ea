"""How a built-in op is defined: its reference, shape rule, older versions and native kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from ms_dispatch import dispatch, native
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.entries import definition_source
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.graph import Constant, Node, Spec, Value, constant_of
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.lowering.bfloat import Split
from ms_dispatch.opdef.kernels import EagerKernel, NativeKernel, NativeVariants, ObjectKernel
from ms_dispatch.opdef.signature import Signature
from ms_dispatch.storage.packed import Packed, as_constant

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Function = TypeVar("Function", bound=Callable[..., Any])

#: Where the priorities of built-in kernels start.
_PRIORITY = -100
#: Below every kernel of the C ABI.
_OBJECT_PRIORITY = 2 * _PRIORITY

#: The ops of every family that has been imported.
DEFINED: dict[str, Operator] = {}


class Builder(Protocol):
    """Adds typed nodes to a graph, for upgrades, composites and rewrites."""

    def add(self, op: str, /, *inputs: Any, **attributes: Any) -> Any:
        """The node's Value, or a tuple where it has several.

        An input may also be None, an array, or a list of dims. A Python number takes the
        dtype of the first Value among the op's data inputs.
        """

    def constant(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        """A Value for an array, a Constant, a number, or dims (which may be symbolic)."""


class Operator:
    """Everything that is known of one built-in op. Calling it calls its NumPy reference."""

    def __init__(
        self,
        key: str,
        reference: Callable[..., Any],
        shape: Callable[..., Any] | None,
        operands: Sequence[int],
        pure: bool,
        fold_late: bool,
        settings: Callable[..., Hashable] | None = None,
        origin: str | None = None,
    ) -> None:
        self._settings, self._origin = settings, origin
        self.key, self.reference, self.shape = key, reference, shape
        self.pure, self.fold_late = pure, fold_late
        self.signature = Signature(key, reference, tuple(operands), takes_lists=shape is None)
        self.expand: Callable[..., Any] | None = None
        #: The expansion of a node that has no native kernel.
        self.expand_if_need_be: Callable[..., Any] | None = None
        #: `as_written`, for an op that stands for several nodes.
        self.parts: Callable[[Node], Mapping[int, tuple[Node, int]]] | None = None
        #: A pointwise op's formula.
        self.formula: Any = None
        self._upgrades: dict[int, Callable[..., Any]] = {}
        self._variants: list[NativeVariants] = []
        self._eager_expansions: list[tuple[str, Callable[..., bool] | None]] = []
        #: Its compiled kernel on Python objects, if it has one.
        self.object_kernel: ObjectKernel | None = None
        #: Whether `publish` has registered all its kernels.
        self.is_published = False
        self._op: dispatch.OpEntry | None = None

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return self.reference(*inputs, **attributes)

    def __repr__(self) -> str:
        return f"<operator {self.key}>"

    @property
    def has_splits(self) -> bool:
        """Whether `matmul_precision` bears on it, given a CPU with AMX."""
        return any(variants.split for variants in self._variants)

    @property
    def has_lowering(self) -> bool:
        return bool(self._variants)

    def origin_of(self, attributes: Mapping[str, Any]) -> str | None:
        """The op that a node of this one adds an epilogue to, if it is such a fused form."""
        return self._origin and attributes.get("origin", self._origin)

    def as_written(self, node: Node) -> Mapping[int, tuple[Node, int]] | None:
        """For a fused form: the node and index whose storage format holds for each input."""
        if self.parts is not None:
            return self.parts(node)
        origin = self.origin_of(node.attributes)
        if not origin:
            return None
        plain = node.reading(node.inputs)
        plain.op = origin
        return {0: (plain, 0), 1: (plain, 1)}

    def upgrade(self, *, before: int) -> Callable[[Function], Function]:
        """Registers `f(g, *inputs, **attributes)`, which restates a node of an earlier opset.

        Of several, the one with the lowest `before` above the node's opset applies, alone.
        """

        def register(function: Function) -> Function:
            self._upgrades[before] = function
            return function

        return register

    def promote(self, *, before: int, attributes: Sequence[str]) -> None:
        """Says that in earlier opsets the inputs of these names were attributes."""

        @self.upgrade(before=before)
        def restate(g: Builder, *inputs: Value | None, num_outputs: int = 1, **old: Any) -> Any:
            moved = {name: old.pop(name) for name in attributes if name in old}
            if num_outputs > 1 and "num_outputs" in self.signature.attributes:
                old["num_outputs"] = num_outputs
            return g.add(self.key, *self.signature.by_position(inputs, moved), **old)

    def upgrade_for(self, opset: int | None) -> Callable[..., Any] | None:
        if opset is None:
            return None
        later = [before for before in self._upgrades if opset < before]
        return self._upgrades[min(later)] if later else None

    def expansion(self, function: Function) -> Function:
        """Registers `f(g, *inputs, **attributes)`, which builds the op from others, or None."""
        self.expand = function
        return function

    def last_resort(self, function: Function) -> Function:
        """As `expansion`, but only for a node that has no native kernel."""
        self.expand_if_need_be = function
        return function

    def expand_eagerly(self, *precisions: str, when: Callable[..., bool] | None = None) -> None:
        """Has eager calls run the expansion too. It must give one result, by native kernels."""
        self._eager_expansions += [(precision, when) for precision in precisions]

    def native(
        self,
        *precisions: str,
        name: str | None = None,
        when: Callable[..., bool] | None = None,
        cost: Callable[..., float] | None = None,
        reads: Mapping[int, tuple[str, ...]] | None = None,
        weights: Sequence[int] = (),
        reads_only_weights: bool = False,
        extension: str = "",
        layouts: Sequence[str] = ("contiguous",),
        priority: int = 0,
        elementwise: Callable[[np.dtype[Any]], Any] | None = None,
        eager_only: bool = False,
        split: Split | None = None,
    ) -> Callable[[Function], Function]:
        """Registers a lowering `f(ctx, *tensors, **attributes)` for each precision and ISA level.

        In a Program a lowering gets any strides; `layouts` says which eager calls it serves, and
        with `eager_only` it serves no Program.
        `priority`, from -5 to 5, ranks the lowerings of one op. `elementwise(dtype)` may name
        a kernel for eager calls on equal shapes: (name, params, result dtype, inputs).

        `reads` gives, by position, the layouts into which the lowering packs an input. It sees
        the value of a constant there only if the storage formats keep it in one of them.

        Where an op has several algorithms, `when(*inputs, **attributes)` says whether one can run,
        and `cost(level, *inputs, **attributes)` ranks those of one level. The cost is asked first,
        and so of any call. The inputs at `weights` must be constant or packed. With
        `reads_only_weights`, neither looks at another input, so one choice serves all shapes.
        `extension` is a CPU feature that the kernel needs beyond a level, such as "vnni".
        One with a `split` multiplies in bfloat16 on AMX, where a session allows that.
        """

        def register(lower: Function) -> Function:
            stem = name or lower.__name__.lstrip("_").removeprefix("lower_")
            variants = NativeVariants(
                lower,
                precisions,
                tuple(layouts),
                stem,
                priority,
                when,
                cost,
                tuple(weights),
                reads_only_weights,
                "amx" if split else extension,
                elementwise,
                reads or {},
                eager_only,
                split,
            )
            self._variants.append(variants)
            if self._op is not None:
                self._register(self._op, variants)
            return lower

        return register

    def on_objects(
        self, precision: str = ANY, *, when: Callable[..., bool] | None = None
    ) -> Callable[[Function], Function]:
        """Registers a compiled kernel for strings or maps, which no kernel of the C ABI takes.

        `bind(objects, **attributes)` gives a function of the module `native.objects`, and the
        settings that it takes before the inputs.
        """

        def register(bind: Function) -> Function:
            self.object_kernel = ObjectKernel(self.signature, bind, precision, when)
            return bind

        return register

    def publish(self) -> dispatch.OpEntry:
        """The op as the dispatcher knows it. The first call registers its kernels."""
        if self._op is None:
            self._op = dispatch.define_builtin(
                self.key,
                self.signature.accepting_literals(),
                self.shape,
                operands=self.signature.operands,
                normalize=self.signature.normalized,
            )
            self._op.settings = self._settings
            for variants in self._variants:
                self._register(self._op, variants)
            for precision, when in self._eager_expansions:
                self._register_expansion(self._op, precision, when)
            if kernel := self.object_kernel:
                place = _cpu_place(kernel.precision, ANY)
                declared = Declarations(
                    place, kernel.name, _OBJECT_PRIORITY, when=kernel.when, builtin=True
                )
                self._op.add(kernel, declared, definition_source(kernel.bind))
            self.is_published = True
        return self._op

    def _register_expansion(
        self, op: dispatch.OpEntry, precision: str, when: Callable[..., bool] | None
    ) -> None:
        assert self.expand is not None
        place = _cpu_place(precision, ANY)
        declared = Declarations(
            place, "expansion", _PRIORITY, when=when, native=True, builtin=True, eager_only=True
        )
        op.add(EagerKernel(op, self.signature), declared, definition_source(self.expand))

    def _cost(
        self, variants: NativeVariants, level: str, /, *inputs: Any, **attributes: Any
    ) -> float:
        assert variants.cost is not None
        if variants.split and not variants.split.is_allowed:
            return math.inf
        if variants.weights and not _with_weights(variants.weights, None, *inputs):
            return math.inf
        try:
            return variants.cost(level, *inputs, **attributes)
        except (TypeError, AttributeError):
            # A cost is the first to see an eager call, which may lack an input.
            self.signature.check(inputs, attributes)
            raise

    def _register(self, op: dispatch.OpEntry, variants: NativeVariants) -> None:
        kernels = []
        for precision in variants.precisions:
            when, weights = variants.when, variants.weights
            if weights:
                when = functools.partial(_with_weights, weights, when)
            if precision == ANY:
                when = functools.partial(_numbers_only, when)
            if variants.extension == "amx":
                when = functools.partial(_with_tiles, variants.split, when)
            # Among equals the newest wins, which should be the first layout listed.
            places = [_cpu_place(precision, layout) for layout in reversed(variants.layouts)]
            for rank, level in enumerate(native.levels()):
                if variants.extension and not native.has_extension(level, variants.extension):
                    continue
                kernel = NativeKernel(op, self.signature, self.shape, variants, precision, level)
                cost = variants.cost and functools.partial(self._cost, variants, level)
                declared = Declarations(
                    places[0],
                    kernel.name,
                    _PRIORITY + 10 * variants.priority + rank,
                    when=when,
                    cost=cost,
                    weights=weights,
                    reads_only_weights=variants.reads_only_weights,
                    native=True,
                    builtin=True,
                    level=kernel.requirements,
                    eager_only=variants.eager_only,
                )
                kernels.append((kernel, declared))
                kernels += [(kernel, declared._replace(place=place)) for place in places[1:]]
        op.add_all(kernels, definition_source(variants.lower))


def operator(
    key: str,
    *,
    shape: Callable[..., Any] | None,
    operands: Sequence[int] = (),
    pure: bool = True,
    fold_late: bool = False,
    settings: Callable[..., Hashable] | None = None,
    origin: str | None = None,
) -> Callable[[Callable[..., Any]], Operator]:
    """Defines the built-in op `key`, at its newest version, from its NumPy reference.

    `shape` is its rule over Specs, or None where only running it tells. `operands` are the
    inputs of another type than the data, which a kernel's precision says nothing about.
    An op that is not `pure` is never folded; a `fold_late` one, only after it had the
    chance to be rewritten to integer kernels.

    `settings(*inputs, **attributes)` is what a pin compares, where attributes of one meaning have
    several spellings. A fused form runs the kernels that its `origin`, or the op which its
    attribute of that name gives, has under the same names. It also follows that op's pins.
    """

    def define(reference: Callable[..., Any]) -> Operator:
        DEFINED[key] = Operator(key, reference, shape, operands, pure, fold_late, settings, origin)
        return DEFINED[key]

    return define


@functools.cache
def _cpu_place(precision: str, layout: str) -> dispatch.Place:
    return dispatch.Place("cpu", precision, layout)


def weights_of(argument: object) -> Constant | None:
    """The constant behind a Spec or a packed array."""
    if isinstance(argument, Packed):
        return as_constant(argument)
    return constant_of(argument) if isinstance(argument, Spec) else None


def _with_tiles(
    split: Split | None, when: Callable[..., bool] | None, /, *inputs: Any, **attributes: Any
) -> bool:
    """The system is asked last, and so only for a kernel that will be chosen."""
    if split and not split.is_allowed:
        return False
    return (when is None or when(*inputs, **attributes)) and native.is_permitted("amx")


def _with_weights(
    positions: Sequence[int], when: Callable[..., bool] | None, /, *inputs: Any, **attributes: Any
) -> bool:
    """Whether the inputs at `positions` are weights or absent, and `when` holds."""
    given = (inputs[at] for at in positions if at < len(inputs))
    if any(each is not None and weights_of(each) is None for each in given):
        return False
    return when is None or when(*inputs, **attributes)


def _numbers_only(when: Callable[..., bool] | None, *inputs: Any, **attributes: Any) -> bool:
    """Native kernels for "any" precision move bytes, which Python objects must not be."""
    if not all(is_numeric(x.dtype) for x in inputs if hasattr(x, "dtype")):
        return False
    return when is None or when(*inputs, **attributes)
