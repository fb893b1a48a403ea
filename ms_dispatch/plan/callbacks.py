"""Tasks that call Python: references, and users' kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ms_dispatch import operators
from ms_dispatch.dispatch.instances import Instances
from ms_dispatch.dispatch.steps import with_defaults
from ms_dispatch.errors import KernelError
from ms_dispatch.graph import Choice, Node, NodeOrigin
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.kernels import ObjectKernel
from ms_dispatch.program import Operand, Task, Tensor
from ms_dispatch.program.kernels import OBJECT_LIBRARY, REFERENCE_LIBRARY
from ms_dispatch.runtime.references import bound_reference
from ms_dispatch.storage.layout import Layout
from ms_dispatch.storage.packed import pack_as

Function = Callable[..., object]

_NUMBERS = (bool, int, float)


def lower_callback(
    ctx: LoweringContext,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    packed: Mapping[int, tuple[str, Layout]] | None = None,
) -> None:
    """Emits the call of a node's Python kernel. The results in `packed` must have that layout."""
    choice, inputs = ctx.node.choice, list(inputs)
    assert choice is not None
    while inputs and inputs[-1] is None:
        inputs.pop()
    if isinstance(choice.implementation, ObjectKernel):
        choice.implementation.signature.check(inputs, ctx.node.attributes)
    function, attributes = _bound(choice, inputs, _attributes_of(ctx.node, choice))
    if not (packed or choice.overrides) and (library := _library_of(choice, ctx.node)):
        call = ctx.builder.externals.builtin(
            library, ctx.node.op, {**ctx.node.attributes}, function
        )
        ctx.emit(Task(call, tuple(inputs), tuple(outputs), ctx.provenance))
        return
    if choice.overrides and choice.kernel and choice.kernel.op.shape is None:
        function = functools.partial(_run_untyped, function)
    if packed:
        function = functools.partial(_run_packing, function, packed)
    if attributes:
        function = functools.partial(function, **attributes)
    ctx.python(function, inputs, outputs)


def _library_of(choice: Choice, node: Node) -> str | None:
    """Where any process finds the node's kernel by the name of its op."""
    if isinstance(choice.implementation, ObjectKernel):
        return OBJECT_LIBRARY
    definition = operators.load(node.op) if choice.kernel and choice.kernel.builtin else None
    is_reference = definition is not None and choice.implementation is definition.reference
    return REFERENCE_LIBRARY if is_reference else None


def _attributes_of(node: Node, choice: Choice) -> Mapping[str, object]:
    """A user's kernel that takes a node of an older opset knows that opset's defaults best."""
    kernel = choice.kernel
    if kernel is None or kernel.builtin or node.origin is not NodeOrigin.MODEL:
        return node.attributes
    definition = operators.load(node.op)
    if definition is None or not definition.upgrade_for(node.opset):
        return node.attributes
    return kernel.parameters.keeping_defaults(kernel.op.parameters, node.attributes)


def _bound(
    choice: Choice, inputs: Sequence[Operand], attributes: Mapping[str, object]
) -> tuple[Function, Mapping[str, object]]:
    """What to call, and with which keywords. A user's function is called with nothing between."""
    function, kernel = choice.implementation, choice.kernel
    assert callable(function)
    if isinstance(function, ObjectKernel):
        return function.bound(attributes), {}
    if kernel is None or kernel.builtin:
        is_wrapped = not choice.overrides or kernel is not None
        return (bound_reference(function, attributes), {}) if is_wrapped else (function, attributes)
    if "num_outputs" in attributes and not kernel.parameters.accepts(0, ["num_outputs"]):
        attributes = {name: value for name, value in attributes.items() if name != "num_outputs"}
    if not isinstance(function, Instances):
        filled = with_defaults(function, kernel.op, kernel.parameters, len(inputs), attributes)
        return filled, attributes
    constants = {
        position: operand.value
        for position, operand in enumerate(inputs)
        if isinstance(operand, Tensor) and operand.is_constant
    }
    try:
        return function.instance(attributes, constants), {}
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise KernelError(f"cannot make an instance of {kernel.name}: {problem}") from error


def _run_untyped(function: Function, /, *inputs: object, **attributes: object) -> object:
    """With no shape rule to say otherwise, a Python number is a tensor of no axes."""
    result = function(*inputs, **attributes)
    results = result if isinstance(result, tuple) else (result,)
    if not any(type(each) in _NUMBERS for each in results):
        return result
    return tuple(np.asarray(each) if type(each) in _NUMBERS else each for each in results)


def _run_packing(
    function: Function,
    packed: Mapping[int, tuple[str, Layout]],
    /,
    *inputs: object,
    **attributes: object,
) -> tuple[object, ...]:
    result = function(*inputs, **attributes)
    results = list(result) if isinstance(result, tuple) else [result]
    for position, (name, layout) in packed.items():
        if position < len(results) and getattr(results[position], "layout", None) != name:
            results[position] = pack_as(name, layout, np.asarray(results[position]))
    return tuple(results)
