"""Names for the kinds of value that the interpreter and the translations pass round.

Each is a union too wide to narrow at every use, so to a type checker they are all `Any`.
"""

from typing import Any, TypeAlias

#: What the interpreter has in place of a Python object: a constant, a Tracer, a Size, a Number, a
#: tuple or a slice of stand-ins, or one of the classes in `objects`.
StandIn: TypeAlias = Any
#: What NumPy takes for an array: a Tracer, a number of any kind, or nested lists of these.
ArrayLike: TypeAlias = Any
#: An int, a Size, a dim or an integer Tracer of no axes.
Integer: TypeAlias = Any
#: One Integer, or a sequence of them.
ShapeLike: TypeAlias = Any
#: An axis, a tuple of axes, or None for all of them.
Axes: TypeAlias = Any
#: What stands between the brackets of a subscript, or one item of that.
Index: TypeAlias = Any
