"""Runs a model fused, unfused and on the reference, and tells which tasks fusion left."""

import ast

import numpy as np

import ms_dispatch as msd
import ms_dispatch.ort as ort
from tests.support.models import assert_same, model, node, open_session, random

OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}


def open_unfused(source):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(source, options)


def assert_routes_agree(source, *feeds, rtol=1e-5, atol=1e-6, threads=1):
    """Gives the fused session."""
    with msd.use("cpu"):
        fused, unfused = open_session(source, threads), open_unfused(source)
    with msd.use("reference"):
        reference = open_unfused(source)
    for feed in feeds:
        want = reference.run(None, feed)
        assert_same(unfused.run(None, feed), want, rtol, atol)
        assert_same(fused.run(None, feed), want, rtol, atol)
    return fused


def kernels(session, feeds=None):
    """The name of each task's kernel, without its ISA level."""
    return [task.kernel.partition("[")[0] for task in session.explain(feeds).tasks]


def model_of(text, feeds, **constants):
    """A model of one expression, in which a call names an ONNX op. Numbers are like x."""
    nodes, x = [], feeds["x"]
    dtype = x[0] if isinstance(x, tuple) else x.dtype

    def add(op, *inputs, **attributes):
        names = list(map(visit, inputs))
        nodes.append(node(op, names, f"v{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def visit(tree):
        match tree:
            case ast.Name(name):
                return name
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                constants[ast.unparse(tree)] = np.array(ast.literal_eval(tree), dtype)
                return ast.unparse(tree)
            case ast.UnaryOp(operand=operand):
                return add("Neg", operand)
            case ast.BinOp(left, operator, right):
                return add(OPERATORS[type(operator)], left, right)
        attributes = {each.arg: each.value.value for each in tree.keywords}
        return add(tree.func.id, *tree.args, **attributes)

    result = visit(ast.parse(text, mode="eval").body)
    return model(nodes, feeds, constants, result)


def kernels_of(text, dtype=np.float32, **constants):
    """The kernels of an expression of x and z, after a check that all routes agree."""
    x = np.append(random(60) * 3, [np.nan, np.inf, -np.inf, 0, 30, -30]).astype(dtype)
    feeds = {"x": x, "z": x[::-1].copy()}
    return kernels(assert_routes_agree(model_of(text, feeds, **constants), feeds))
