"""The pointwise ops: native against reference on every ISA level, and both against onnxruntime."""

import re

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native, operators
from ms_dispatch.lowering import bytecode as _bytecode
from tests.support.cases import check_op
from tests.support.formulas import (
    CASES,
    FLOATS,
    awkward,
    expected,
    inputs_for,
    ordinary,
    tolerances,
)
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)


def test_every_formula_has_a_case():
    with_formula = {operator.key for operator in operators.load_all() if operator.formula}
    assert with_formula == {case.op for case in CASES}


def test_python_numbers_the_steps_as_c_does():
    header = (native.csrc_folder() / "kernels/elementwise/pointwise_program.h").read_text()
    assert tuple(name.lower() for name in re.findall(r"\bOP_(\w+)", header)) == _bytecode.OPERATIONS


@pytest.mark.parametrize("case", CASES, ids=str)
def test_native_matches_reference(case):
    for dtype in case.dtypes:
        inputs = inputs_for(case, dtype)
        rtol, atol = tolerances(expected(case, inputs).dtype)
        check_op(case.op, *inputs, rtol=rtol, atol=atol, threads=(1,), **case.attributes or {})


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reference_matches_an_outside_oracle(case):
    dtype = "uint32" if case.op == "BitShift" else case.dtypes[0]
    attributes = case.attributes or {}
    if case.op == "Mod" and not attributes:
        dtype = "int32"
    inputs = inputs_for(case, dtype, with_awkward=False)
    if case.op == "Clip":
        inputs[1:] = np.array(-1, dtype), np.array(2, dtype)
    if case.op == "Cast":
        inputs = [abs(inputs[0])]
    feeds = dict(zip("abc", inputs, strict=False))
    net = model([node(case.op, list(feeds), "y", **attributes)], feeds)
    with np.errstate(all="ignore"):
        want = [case.oracle(*inputs, **attributes)] if case.oracle else run_onnxruntime(net, feeds)
    assert_same([expected(case, inputs)], want, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((0, 3), (3,)),
        ((1025,), ()),
        ((700, 3), (3,)),
        ((130, 8), (130, 1)),
        ((2, 99, 24), (2, 1, 24)),
        ((3, 300), (300,)),
        ((3, 1100), (3, 1)),
        ((5, 1, 7, 1, 2), (4, 1, 3, 1)),
        ((9, 1500, 24), (9, 1, 24)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "float64"])
def test_broadcasting(shapes, dtype):
    a, b = (ordinary(dtype, shape, seed) for seed, shape in enumerate(shapes))
    np.testing.assert_array_equal(check_op("Sub", a, b, rtol=0, atol=0), a - b)
    check_op("Sub", b, a, rtol=0, atol=0, constants=(0,), threads=(1,))


def test_views_are_read_where_they_lie():
    feeds = {"x": random(2, 9, 5, 6), "z": random(2, 12, 9, 5)}
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Slice", "z start end axis step", "s"),
        node("Mul", "t s", "m"),
        node("Add", "m w", "y"),
    ]
    constants = {"start": [-1], "end": [-99], "axis": [1], "step": [-2], "w": random(6, 9, 5)}
    assert_matches_onnxruntime(model(nodes, feeds, constants), feeds)


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, 0.5, -0.5, -1, 0, 2.5])
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_constant_exponents_give_what_any_exponent_would(exponent, dtype):
    x = awkward(dtype)
    got = check_op("Pow", x, np.array(exponent, dtype), constants=(1,), atol=0)
    with np.errstate(all="ignore"):
        assert_same(got, np.power(x, np.full_like(x, exponent)), 1e-6, 0)


def test_pow_of_mixed_types_has_the_type_of_its_base():
    bases, exponents = np.array([2, -3, -1, 5], np.int32), np.array([10, 3, -3, -1])
    assert check_op("Pow", bases, exponents).tolist() == [1024, -27, -1, 0]
    assert check_op("Pow", bases[:2], np.float32([2.5, 2])).tolist() == [5, 9]
    assert check_op("Pow", np.float32([-1, 2]), np.array([2**40 + 1, -2])).tolist() == [-1, 0.25]


def test_integer_semantics():
    a, b = np.array([9, -9, 9, -9, 2**60 + 1]), np.array([4, 4, -4, -4, 3])
    assert check_op("Div", a, b).tolist() == [2, -2, -2, 2, (2**60 + 1) // 3]
    assert check_op("Mod", a, b).tolist() == [1, 3, -3, -1, 2]
    assert check_op("Mod", a, b, fmod=1).tolist() == [1, -1, 1, -1, 2]
    assert check_op("Add", np.int8([127]), np.int8([1])).tolist() == [-128]


@pytest.mark.parametrize("place", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("op", "a", "b", "message"),
    [
        ("div", np.uint8([1, 2]), np.uint8([1, 0]), "division by zero"),
        ("mod", np.int64([1, 2]), np.int64([1, 0]), "division by zero"),
        ("div", np.int32([-(2**31)] * 2), np.int32([1, -1]), "overflows"),
        ("div", np.int64([-(2**63)] * 2), np.int64([1, -1]), "overflows"),
    ],
)
def test_integer_division_without_a_result_is_an_error(place, op, a, b, message):
    with msd.use(place), pytest.raises(msd.Error, match=message):
        getattr(msd.ops, op)(a, b)


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max"])
def test_hundreds_of_inputs(op):
    feeds = {f"x{index}": random(5, seed=index) for index in range(300)}
    assert_matches_onnxruntime(model([node(op, list(feeds), "y")], feeds), feeds)


def test_clip_takes_attributes_before_opset_11():
    feeds = {"x": random(20)}
    assert_matches_onnxruntime(model([node("Clip", "x", "y", max=0.25)], feeds, opset=9), feeds)


def test_bfloat16_is_rounded_once():
    import ml_dtypes

    x = ordinary("float32", 50).astype(ml_dtypes.bfloat16)
    want = msd.ops.hard_swish(x.astype(np.float32)).astype(x.dtype)
    assert msd.ops.hard_swish(x).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("op", "b", "message"),
    [
        ("Add", np.zeros(3), "must have one type"),
        ("Add", np.zeros(2, np.float32), "do not broadcast"),
        ("SwiGLU", np.zeros(1, np.float32), "must have one shape"),
        ("And", np.zeros(3, np.float32), "takes no inputs of type float32"),
    ],
)
def test_ill_typed_models_are_refused(op, b, message):
    feeds = {"a": random(3), "b": b}
    with pytest.raises(msd.Error, match=message):
        open_session(model([node(op, "a b", "y")], feeds, opset=28)).run(None, feeds)


@pytest.mark.parametrize("size", [16, 1500, 300_000])
def test_eager_calls_may_write_over_an_input(size):
    for op, arity in [("hard_swish", 1), ("mod", 2), ("sub", 2), ("relu", 1)]:
        inputs = [random(size, seed=seed) for seed in range(arity)]
        want = operators.load(op.title().replace("_", ""))(*inputs)
        assert getattr(msd.ops, op)(*inputs, out=inputs[-1]) is inputs[-1]
        assert_same(inputs[-1], want, 0, 0)


def test_an_eager_call_on_the_wrong_kind_names_the_type():
    with pytest.raises(msd.Error, match="takes no inputs of type float32"):
        msd.ops.bitwise_and(random(3), random(3))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3), (1, 3, 2, 3)])
def test_prelu_before_opset_7_has_a_slope_for_each_channel(shape):
    x, slopes = -np.ones(shape, np.float32), np.float32([1, 2, 3])
    net = model([node("PRelu", "x slopes", "y")], {"x": x}, {"slopes": slopes}, opset=6)
    (y,) = open_session(net).run(None, {"x": x})
    assert (np.moveaxis(y, 1, -1) == -slopes).all()


def test_selu_before_opset_6_has_its_own_defaults():
    feeds = {"x": np.float64([1, -1000])}
    (y,) = open_session(model([node("Selu", "x", "y")], feeds, opset=5)).run(None, feeds)
    np.testing.assert_allclose(y, [1.0507, -1.0507 * 1.6732], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("largest", [2**31 - 1, 2**31, 2**53 + 1])
def test_quotients_next_to_a_whole_number_are_exact(dtype, largest):
    """Operands of 31 bits are divided as doubles, and no others may be."""
    largest, rng = min(largest, np.iinfo(dtype).max), np.random.default_rng(0)
    b = np.maximum(rng.integers(0, largest, 1001) >> rng.integers(0, 31, 1001), 1)
    a = np.minimum(largest // b * b + rng.integers(-1, 2, 1001), largest)
    a[:2], b[:2] = largest, (1, largest)
    if np.dtype(dtype).kind == "i":
        a[2::2] *= -1
    quotients = np.sign(a) * (abs(a) // b)
    a, b, rests = a.astype(dtype), b.astype(dtype), a - quotients * b
    np.testing.assert_array_equal(check_op("Div", a, b), quotients)
    np.testing.assert_array_equal(check_op("Mod", a, b, fmod=1), rests)
