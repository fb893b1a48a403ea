"""The kernels that are registered for built-in ops, as functions of arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ms_dispatch import native, storage
from ms_dispatch.dispatch import OpEntry, providers
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.out import copy_out
from ms_dispatch.lowering.weights import in_strides, is_strides, left_as_given
from ms_dispatch.opdef.signature import Signature
from ms_dispatch.runtime.references import Binding, bound_object_kernel

if TYPE_CHECKING:
    from ms_dispatch.lowering.bfloat import Split
    from ms_dispatch.lowering.context import LoweringContext
    from ms_dispatch.program import Tensor


#: A C kernel's address and params, the dtype of its result, and how many inputs it has.
DirectCall = tuple[int, tuple[int, ...], np.dtype[np.generic], int]


class NativeVariants(NamedTuple):
    """A lowering, and the kernels that are registered for it."""

    lower: Callable[..., Any]
    precisions: tuple[str, ...]
    layouts: tuple[str, ...]
    #: What the names of the kernels start with.
    stem: str
    priority: int = 0
    when: Callable[..., bool] | None = None
    cost: Callable[..., float] | None = None
    weights: tuple[int, ...] = ()
    reads_only_weights: bool = False
    extension: str = ""
    elementwise: Callable[[np.dtype[Any]], Any] | None = None
    #: The layouts of the inputs that it packs. None where only its Place says what it reads.
    reads: Mapping[int, tuple[str, ...]] | None = None
    eager_only: bool = False
    split: Split | None = None


class EagerKernel:
    """Runs the Program that the planner makes of a call: by default, of the op's expansion."""

    def __init__(self, op: OpEntry, signature: Signature) -> None:
        self._op, self.signature = op, signature

    def __call__(self, *arguments: object, out: object = None, **keywords: object) -> object:
        inputs, attributes = self.signature.normalized(arguments, keywords)
        function, passed = self.runner.compiled(inputs, attributes)
        arrays = [np.asarray(inputs[position]) for position in passed]
        results = function.run(arrays, None, out if type(out) is np.ndarray else None)
        if out is not None:
            return copy_out(self.signature.key, tuple(results), out)
        return results[0] if len(results) == 1 else tuple(results)

    @cached_property
    def runner(self) -> providers.Runner:
        return providers.installed.eager_runner(self._op, self)


class NativeKernel(EagerKernel):
    """What is registered for a lowering at one precision and ISA level."""

    def __init__(
        self,
        op: OpEntry,
        signature: Signature,
        shape: Callable[..., Any] | None,
        variants: NativeVariants,
        precision: str,
        level: str,
    ) -> None:
        super().__init__(op, signature)
        #: The rule that gives the Specs of its results.
        self.shape = shape
        self.level, self.reads, self.split = level, variants.reads, variants.split
        #: The CPU features that it needs, as in "avx2" or "avx512+vnni".
        self.requirements = "+".join(filter(None, (level, variants.extension)))
        self.name = f"{variants.stem}[{self.requirements}]"
        self._variants, self._precision = variants, precision

    def readable(self, position: int, rank: int) -> tuple[str, ...]:
        """The layouts in which it reads an input: those that it declares, or else any strides."""
        any_strides = ("contiguous", "nhwc") if rank > 2 else ("contiguous",)
        return (self.reads or {}).get(position, any_strides)

    def lower(
        self, ctx: LoweringContext, /, *inputs: Tensor | None, **attributes: object
    ) -> object:
        """Emits the tasks of a node, whose inputs are kept as `ctx.formats` says."""
        ctx.pieces = self.split.pieces if self.split else 0
        if self.reads or (ctx.formats and self.reads is not None):
            inputs = tuple(x and self._as_kept(ctx, at, x) for at, x in enumerate(inputs))
        return self._variants.lower(ctx, *inputs, **attributes)

    def _as_kept(self, ctx: LoweringContext, position: int, tensor: Tensor) -> Tensor:
        """The lowering packs a constant that it can see, so it sees only one that is to be."""
        kept, is_packable = ctx.formats.get(position), position in (self.reads or {})
        layout = kept.among(self.readable(position, tensor.ndim)) if kept else None
        if is_packable and layout not in (None, "contiguous", "nchw"):
            return tensor
        if kept and kept.is_required:
            layout = kept.layouts[0]
        if kept and layout and is_strides(layout, tensor.ndim) and not kept.expand_dims:
            tensor = in_strides(ctx, tensor, layout)
            ctx.note(f"input {position} is kept as {layout}")
        needs_weights = position in self._variants.weights
        return left_as_given(ctx, tensor) if is_packable and not needs_weights else tensor

    @property
    def elementwise(self) -> DirectCall | None:
        """How the dispatcher may call the C kernel itself, on arrays of one shape."""
        has_formats = any(op == self.signature.key for op, _ in storage.formats)
        return None if has_formats else self._elementwise

    @cached_property
    def _elementwise(self) -> DirectCall | None:
        describe = self._variants.elementwise
        direct = describe and self._precision != "any" and describe(np.dtype(self._precision))
        if not direct:
            return None
        name, params, dtype, arity = direct
        return native.kernel_address(name, self.level), tuple(params), np.dtype(dtype), arity


class ObjectKernel:
    """What is registered for a function of `native.objects`."""

    def __init__(
        self,
        signature: Signature,
        bind: Callable[..., Binding],
        precision: str,
        when: Callable[..., bool] | None,
    ) -> None:
        self.signature, self.bind, self.precision, self.when = signature, bind, precision, when
        self.name = f"{bind.__name__.removeprefix('_').removeprefix('bind_')}[objects]"

    def __call__(self, *arguments: object, **keywords: object) -> object:
        inputs, attributes = self.signature.normalized(arguments, keywords)
        return self._recent(attributes)(*inputs)

    @cached_property
    def _recent(self) -> Callable[[dict[str, object]], Callable[..., object]]:
        """Eager calls repeat their attributes, and a vocabulary takes long to index."""
        from ms_dispatch.native.objects import RecentBindings

        return RecentBindings(self.bound)

    def bound(self, attributes: Mapping[str, object]) -> Callable[..., object]:
        return bound_object_kernel(self.bind, self.signature.reference, attributes)
