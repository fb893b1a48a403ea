"""Presents compiled code as our own kernels are: as a lowering, which also serves eager calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ms_dispatch import native
from ms_dispatch.dispatch import OpEntry, Place
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.places import ANY, ARRAY_LAYOUTS, precision_of
from ms_dispatch.dispatch.providers import NativeCode
from ms_dispatch.errors import InputError
from ms_dispatch.graph import Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.kernels import NativeKernel, NativeVariants
from ms_dispatch.opdef.signature import Signature
from ms_dispatch.plan.placed import layout_for, order_of
from ms_dispatch.program import KernelRef, NativeCall, Task, Tensor

#: The attributes that the C ABI can carry.
_ATTRIBUTE_TYPES = (int, float, str, tuple, list)

Lowering = Callable[..., tuple[Tensor, ...]]


class ForeignCode(NativeCode):
    """Compiled code that users hand to `register`."""

    def kernel_for(self, op: OpEntry, declared: Declarations) -> tuple[NativeKernel, Declarations]:
        """Raises RegistrationError unless it fits `op`, which has a shape rule."""
        raise NotImplementedError


def takes_tensors(declared: Declarations) -> bool:
    """Whether every layout that was declared is a matter of strides."""
    places = (declared.place, *declared.inputs.values(), *declared.outputs.values())
    return all(place.layout in (ANY, *ARRAY_LAYOUTS) for place in places)


def check_precisions(op: OpEntry, declared: Declarations, inputs: Sequence[Tensor | None]) -> None:
    """Dispatch sees to this, but not where a Kernel itself is called, or given a number."""
    for position, tensor in enumerate(inputs):
        wanted = declared.place_of(position, op.operands).precision
        if tensor is not None and wanted not in (ANY, precision_of(tensor.dtype)):
            raise InputError(f"{op.spell_argument(position)} is {tensor.dtype}, not {wanted}")


def dense_inputs(
    ctx: LoweringContext, op: OpEntry, declared: Declarations, inputs: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Without gaps: channels last where that was declared, and else in C order."""
    return tuple(
        x and ctx.dense(x, _order(declared.place_of(at, op.operands), Spec(x.dtype, x.shape)))
        for at, x in enumerate(inputs)
    )


def dense_outputs(ctx: LoweringContext, declared: Declarations) -> tuple[Tensor, ...]:
    return tuple(
        ctx.output(at, _order(declared.outputs.get(at, declared.place), spec))
        for at, spec in enumerate(ctx.specs)
    )


def _order(place: Place, spec: Spec) -> tuple[int, ...] | None:
    return order_of(layout_for(place.layout, spec))


def abi_lowering(
    op: OpEntry,
    declared: Declarations,
    name_kernel: Callable[[LoweringContext], KernelRef],
    takes_strides: bool,
) -> Lowering:
    """Calls an MsdKernel, which gets the attributes and the op's defaults."""
    parameters = op.parameters
    defaults = {
        name: parameters.defaults[name]
        for name in parameters.keyword_only
        if isinstance(parameters.defaults.get(name), _ATTRIBUTE_TYPES)
    }

    def lower(
        ctx: LoweringContext, /, *inputs: Tensor | None, **attributes: object
    ) -> tuple[Tensor, ...]:
        check_precisions(op, declared, inputs)
        if not takes_strides:
            inputs = dense_inputs(ctx, op, declared, inputs)
        outputs = dense_outputs(ctx, declared)
        given = {name: value for name, value in attributes.items() if value is not None}
        action = NativeCall(name_kernel(ctx), attributes={**defaults, **given})
        ctx.emit(Task(action, inputs, outputs, ctx.provenance))
        return outputs

    return lower


def lowered_kernel(
    op: OpEntry, place: Place, name: str, lower: Lowering, numbers: Sequence[int] = ()
) -> NativeKernel:
    """Python numbers at the positions `numbers` keep their own type, as the op's operands do."""

    def rule(*specs: object, **attributes: object) -> tuple[Spec, ...]:
        # A rule that hands back an input's Spec means its type and shape, not its value.
        return tuple(Spec(spec.dtype, spec.shape) for spec in op.apply_rule(specs, attributes))

    operands = tuple(sorted({*op.operands, *numbers}))
    signature = Signature(op.key, op.reference.function, operands, takes_lists=False)
    variants = NativeVariants(lower, (place.precision,), (place.layout,), name)
    return NativeKernel(op, signature, rule, variants, place.precision, native.levels()[-1])
