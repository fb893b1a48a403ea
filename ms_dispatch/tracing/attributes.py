"""Reading and writing attributes."""

from __future__ import annotations

import collections
import enum
import functools
import types
from dataclasses import dataclass

import numpy as np

from ms_dispatch.tracing import boundary, classes, containers, control, deques
from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.calls import call
from ms_dispatch.tracing.objects import (
    ABSENT,
    Either,
    Instance,
    ListObject,
    Partial,
    Primitive,
    is_constant,
    like,
)
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.sizes import Symbolic
from ms_dispatch.tracing.table import METHODS
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Number, Tracer, lift, python_type
from ms_dispatch.tracing.translation import call_method

#: These load their members on first use, which is safe to let them do.
_LAZY_PACKAGES = ("numpy", "scipy", "ms_dispatch")
_ARRAY_FACTS = ("shape", "dtype", "ndim", "size")


@dataclass(frozen=True, eq=False)
class Super:
    """What `super()` gives."""

    after: type
    receiver: Instance


def get_attribute(x: StandIn, name: str) -> StandIn:
    return control.present(find_attribute(x, name), AttributeError(name))


def find_attribute(x: StandIn, name: str) -> StandIn:
    """The attribute, or ABSENT."""
    if isinstance(x, Either):
        return control.for_each_option(lambda option: find_attribute(option, name), x)
    if name == "__class__":
        return classes.type_of(x)
    if isinstance(x, Instance):
        return _of_instance(x, name)
    if isinstance(x, Super):
        return _of_super(x, name)
    if isinstance(x, Tracer):
        return _of_array(x, name)
    if isinstance(x, types.ModuleType):
        return _of_module(x, name)
    if isinstance(x, type):
        return _of_class(x, name)
    if isinstance(x, tuple) and type(x) is not tuple:
        return _of_named_tuple(x, name)
    if is_constant(x):
        return _of_constant(x, name)
    is_deque = isinstance(x, ListObject) and x.cls is collections.deque
    methods = deques.METHODS if is_deque else containers.METHODS.get(type(x), {})
    if name in methods:
        return Primitive(functools.partial(methods[name], x))
    if is_deque and name == "maxlen":
        return x.maxlen
    if isinstance(x, Symbolic) and name in ("real", "imag"):
        if python_type(x) is complex:
            return boundary.with_real(lambda: Number(getattr(lift(x), name)), ())
        if python_type(x) is not bool:
            return x if name == "real" else python_type(x)()
    if hasattr(cls := classes.type_of(x), name) or cls is types.FunctionType:
        refuse(f"{cls.__name__}.{name} is not compiled")
    return ABSENT


def _of_array(x: Tracer, name: str) -> StandIn:
    if not hasattr(classes.type_of(x), name):
        return ABSENT
    if name in _ARRAY_FACTS:
        return getattr(x, name)
    if name in METHODS:
        return Primitive(functools.partial(_call_method, x, name))
    if name.startswith("_") or name in vars(Tracer) or name in vars(x):
        refuse(f"ndarray.{name} is not compiled")
    return boundary.from_real(getattr(x, name))


def _call_method(x: Tracer, name: str, /, *given: object, **named: object) -> StandIn:
    def original(array: object, /, *given: object, **named: object) -> object:
        return getattr(array, name)(*given, **named)

    return boundary.with_real(functools.partial(call_method, name), (x, *given), named, original)


def _of_module(module: types.ModuleType, name: str) -> StandIn:
    members, cls = vars(module), type(module)
    if cls is not types.ModuleType and (name not in members or hasattr(cls, name)):
        refuse(f"the class of the module {module.__name__} has a say in its attributes")
    if name not in members and "__getattr__" in members:
        if module.__name__.partition(".")[0] not in _LAZY_PACKAGES:
            refuse(f"the module {module.__name__} makes its attributes on demand")
        member = getattr(module, name, ABSENT)
        if name not in members:
            return outside().fixed(member)
    return outside().fixed(members).get(name)


def _of_class(cls: type, name: str) -> StandIn:
    if name in ("__name__", "__qualname__"):
        return getattr(cls, name)
    member = classes.defined(cls, name)
    is_plain = classes.is_inert(member) or isinstance(member, property | enum.property)
    if type(cls) not in classes.PLAIN_METACLASSES or member is ABSENT or not is_plain:
        refuse(f"{cls.__name__}.{name} is not compiled")
    return outside().class_attribute(cls, name)


def _of_constant(x: StandIn, name: str) -> StandIn:
    if isinstance(x, enum.Enum) and name not in ("name", "value"):
        refuse(f"{type(x).__name__}.{name} is not compiled")
    member = getattr(x, name, ABSENT)
    if is_constant(member):
        return member
    if not isinstance(member, types.BuiltinMethodType):
        refuse(f"{type(x).__name__}.{name} is not compiled")

    def run(*given: StandIn, **named: StandIn) -> StandIn:
        complaint = f"{type(x).__name__}.{name} is compiled only for constants"
        return boundary.on_constants(member, given, named, complaint)

    if isinstance(x, tuple) and name in containers.METHODS[tuple]:
        return Primitive(functools.partial(containers.METHODS[tuple][name], x))
    return Primitive(lambda *given, **named: boundary.with_real(run, given, named))


def _of_named_tuple(x: StandIn, name: str) -> StandIn:
    if name in x._fields:
        return x[x._fields.index(name)]
    if name == "_replace":

        def replace(**changes: object) -> tuple[StandIn, ...]:
            if not changes.keys() <= set(x._fields):
                raise ValueError("a field is not known")
            return like(
                x, [changes.get(field, item) for field, item in zip(x._fields, x, strict=True)]
            )

        return Primitive(replace)
    member = classes.defined(type(x), name)
    if isinstance(member, property):
        return call(_accessor(type(x), name, "fget"), x)
    return ABSENT if member is ABSENT else classes.bound_to(x, type(x), name)


def _accessor(cls: type, name: str, role: str) -> StandIn:
    """A property's getter or setter."""
    member, guards = classes.defined(cls, name), outside().guards
    guards.check(Code.IS, guards.find(Code.CLASS_ATTRIBUTE, guards.constant(cls), name), member)
    if type(member) is not property or getattr(member, role) is None:
        refuse(f"{cls.__name__}.{name} is not compiled")
    return outside().fixed(getattr(member, role))


def _of_instance(x: Instance, name: str) -> StandIn:
    if issubclass(x.cls, np.ndarray):
        refuse(classes.describe(x))
    classes.require_plain(x.cls, "__getattribute__")
    member = classes.defined(x.cls, name)
    if isinstance(member, property):
        return call(_accessor(x.cls, name, "fget"), x)
    if isinstance(member, functools.cached_property) and name in getattr(x.real, "__dict__", ()):
        assert x.source is not None
        guards = outside().guards
        guards.find(Code.ITEM, guards.find(Code.ATTRIBUTE, x.source, "__dict__"), name)
    elif not classes.is_inert(member):
        refuse(f"{x.cls.__name__}.{name} is not compiled")
    found = x.get(name)
    is_shared = member is not ABSENT and not isinstance(member, types.MemberDescriptorType)
    if x.source is None and is_shared:
        return control.or_default(found, classes.bound_to(x, x.cls, name))
    if found is ABSENT and (fallback := classes.special_method(x, "__getattr__")):
        return call(fallback, name)
    return found


def _of_super(x: Super, name: str) -> StandIn:
    owner = classes.owner_of(x.receiver.cls, name, x.after)
    if owner is object and name == "__init__":
        return Primitive(lambda: None)
    if owner is None or isinstance(vars(owner)[name], classmethod):
        refuse(f"super().{name} is not compiled")
    order, guards = x.receiver.cls.__mro__, outside().guards
    for passed in order[order.index(x.after) + 1 : order.index(owner)]:
        if hasattr(passed, name):
            # What it inherits now, it may come to override.
            found = guards.find(Code.CLASS_ATTRIBUTE, guards.constant(passed), name)
            guards.check(Code.IS, found, getattr(passed, name))
    if isinstance(vars(owner)[name], property):
        return call(_accessor(owner, name, "fget"), x.receiver)
    return classes.bound_to(x.receiver, owner, name)


def set_attribute(x: StandIn, name: str, content: object) -> None:
    if isinstance(x, Either):
        return control.for_each_option(lambda option: set_attribute(option, name, content), x)
    if type(x) is types.ModuleType:
        return outside().fixed(vars(x)).set(name, content)
    if not isinstance(x, Instance):
        kind = "method" if isinstance(x, Partial) else classes.type_of(x).__name__
        refuse(f"setting an attribute of a {kind} is not compiled")
    classes.require_plain(x.cls, "__setattr__")
    member = classes.defined(x.cls, name)
    is_member = isinstance(member, types.MemberDescriptorType)
    is_in_slot = is_member and "__slots__" in vars(member.__objclass__)
    is_in_dict = x.cls.__dictoffset__ and not hasattr(type(member), "__set__")
    if isinstance(member, property):
        call(_accessor(x.cls, name, "fset"), x, content)
    elif is_in_slot or is_in_dict:
        x.set(name, content)
    else:
        refuse(f"setting {x.cls.__name__}.{name} is not compiled")
    return None
