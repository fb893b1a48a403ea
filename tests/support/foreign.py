"""What the tests of C functions and of ufuncs as kernels share."""

import numpy as np

import ms_dispatch as msd
from tests.support.calls import python_calls
from tests.support.models import model, node, open_session

X, Y = np.arange(12.0).reshape(3, 4), np.linspace(1, 2, 12).reshape(3, 4)


def define(function, name="Subject", shape=lambda x, *others, **attributes: x):
    return msd.op(name=name, domain="foreign", shape=shape)(function)


def new_axpy():
    return define(lambda x, y: 2 * x + y)


def session_of(op, inputs="x", **attributes):
    declared = dict.fromkeys(inputs.split(), (np.float64, ("rows", "columns")))
    return open_session(
        model([node(str(op), inputs, "result", **attributes)], declared, {}, "result")
    )


def assert_is_native_axpy(op, kernel):
    """It runs with no Python: on any strides, by itself, among a model's views, and captured."""
    assert kernel.native and op.resolve(X, Y) is kernel
    for x, y in [(X, Y), (X.T, Y.T), (X[::-1, ::2], Y[:, 1::2]), (X[:0], Y[:0]), (X, Y[0])]:
        for call in (op, kernel):
            np.testing.assert_array_equal(call(x, y), 2 * x + y)
            assert python_calls(call, x, y) == 0
    nodes = [
        node("Transpose", "x", "t"),
        node(str(op), "t w", "a"),
        node(str(op), "a t", "y"),
    ]
    session = open_session(model(nodes, {"x": (np.float64, ("n", 4)), "w": (np.float64, (4, "n"))}))
    for rows in (3, 2):
        feeds = {"x": X[:rows], "w": Y[:rows].T}
        expected = 2 * (2 * X[:rows].T + Y[:rows].T) + X[:rows].T
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
    assert [task.kernel for task in session.explain(feeds).tasks].count(kernel.name) == 2
    twice = msd.capture(lambda x, y: op(x, op(x, y)), strict=True)
    for _ in range(2):
        np.testing.assert_array_equal(twice(X, Y), 2 * X + (2 * X + Y))
    assert python_calls(twice, X, Y) == 0
