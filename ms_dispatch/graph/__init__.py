"""Symbolic dims, specs, and graphs of nodes over values."""

from ms_dispatch.graph.dims import (
    Assumptions,
    Dim,
    Expr,
    Guard,
    Shape,
    Symbol,
    ceil_div,
    hint,
    maximum,
    minimum,
    same,
    same_shape,
    scaled,
)
from ms_dispatch.graph.nodes import Choice, Declaration, Form, Graph, Node, Value
from ms_dispatch.graph.spec import Constant, Spec

__all__ = [
    "Assumptions",
    "Choice",
    "Constant",
    "Declaration",
    "Dim",
    "Expr",
    "Form",
    "Graph",
    "Guard",
    "Node",
    "Shape",
    "Spec",
    "Symbol",
    "Value",
    "ceil_div",
    "hint",
    "maximum",
    "minimum",
    "same",
    "same_shape",
    "scaled",
]
