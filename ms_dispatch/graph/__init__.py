"""Symbolic dims, specs, and graphs of nodes over values."""

from ms_dispatch.graph.assumptions import Assumptions, Guard
from ms_dispatch.graph.atoms import Symbol
from ms_dispatch.graph.dims import (
    Dim,
    Expr,
    Shape,
    ceil_div,
    describe,
    hint,
    maximum,
    minimum,
    same,
    same_shape,
)
from ms_dispatch.graph.elements import Array
from ms_dispatch.graph.metadata import Choice, Declaration, NodeOrigin
from ms_dispatch.graph.nodes import Graph, Node, Value
from ms_dispatch.graph.reals import Real, scaled
from ms_dispatch.graph.spec import (
    Constant,
    Spec,
    constant_of,
    constant_spec,
    items_of,
    learn,
    reals_of,
    whole_of,
)

__all__ = [
    "Array",
    "Assumptions",
    "Choice",
    "Constant",
    "Declaration",
    "Dim",
    "Expr",
    "Graph",
    "Guard",
    "Node",
    "NodeOrigin",
    "Real",
    "Shape",
    "Spec",
    "Symbol",
    "Value",
    "ceil_div",
    "constant_of",
    "constant_spec",
    "describe",
    "hint",
    "items_of",
    "learn",
    "maximum",
    "minimum",
    "reals_of",
    "same",
    "same_shape",
    "scaled",
    "whole_of",
]
