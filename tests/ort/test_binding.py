"""IOBinding and OrtValue: whose memory is read and written, and how it is packed."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import ms_dispatch as msd
from ms_dispatch.ort import OrtValue
from tests.support.models import assert_same, element_type, model, node, random

X = random(2, 3)
ADDRESS = X.ctypes.data
NEGATION = model([node("Neg", "x", "y")], {"x": (np.float32, ["rows", 3])})
ONE = {"one": np.float32(1)}
needs_two_bits = pytest.mark.skipif(not hasattr(TensorProto, "INT2"), reason="onnx is too old")
#: A type, five of its elements, and the bytes that hold them.
PACKED = [
    (ml_dtypes.uint4, [1, 2, 3, 4, 15], "21430f"),
    (ml_dtypes.int4, [-1, 2, -8, 7, -2], "2f780e"),
    pytest.param(ml_dtypes.uint2, [1, 2, 3, 0, 3], "3903", marks=needs_two_bits),
    pytest.param(ml_dtypes.int2, [1, -2, -1, 0, -1], "3903", marks=needs_two_bits),
]


def bound(session, x=X):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    return binding


def quantizer(ort, dtype):
    quantize = node("QuantizeLinear", "x one", "y", output_dtype=element_type(dtype))
    return ort.InferenceSession(model([quantize], {"x": (np.float32, [5])}, ONE, opset=25))


def dequantizer(ort, dtype):
    nodes = [node("DequantizeLinear", "x one", "y")]
    return ort.InferenceSession(model(nodes, {"x": (dtype, [5])}, ONE, opset=25))


def test_a_held_output_follows_later_runs_until_it_is_bound_anew(ort):
    session, x = ort.InferenceSession(NEGATION), X.copy()
    binding = bound(session, x)
    session.run_with_iobinding(binding)
    (held,), (copied,) = binding.get_outputs(), binding.copy_outputs_to_cpu()
    view = held.numpy()
    x *= 2
    session.run_with_iobinding(binding)
    assert_same([held.numpy(), view, copied], [-2 * X, -2 * X, -X])
    binding.bind_output("y")
    x *= 2
    session.run_with_iobinding(binding)
    assert_same([held.numpy(), *binding.copy_outputs_to_cpu()], [-2 * X, -4 * X])


def test_an_output_may_be_fed_back(ort):
    session = ort.InferenceSession(model([node("Add", "x x", "y")], {"x": X}))
    binding = bound(session)
    session.run_with_iobinding(binding)
    binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [8 * X])


def test_a_held_output_follows_a_change_of_shape():
    session = msd.InferenceSession(NEGATION)
    binding = bound(session)
    session.run_with_iobinding(binding)
    (held,) = binding.get_outputs()
    binding.bind_cpu_input("x", X[:1])
    session.run_with_iobinding(binding)
    assert_same(held.numpy(), -X[:1])


@pytest.mark.parametrize(
    ("method", "arguments", "kind"),
    [
        ("bind_cpu_input", (3, X), TypeError),
        ("bind_cpu_input", ("x", X.tolist()), RuntimeError),
        ("bind_cpu_input", ("x", None), RuntimeError),
        ("bind_ortvalue_input", ("x", X), AttributeError),
        ("bind_ortvalue_output", ("y", X), AttributeError),
        ("bind_input", ("z", "cpu", 0, np.float32, [2, 3], ADDRESS), RuntimeError),
        ("bind_input", ("x", "cpu", "0", np.float32, [2, 3], ADDRESS), TypeError),
        ("bind_input", ("x", "cpu", 0, np.float32, [2, 3], None), TypeError),
        ("bind_input", ("x", "cpu", 0, np.float32, [2.0, 3], ADDRESS), TypeError),
        ("bind_input", ("x", "cpu", 0, np.float32, 6, ADDRESS), TypeError),
        ("bind_input", ("x", "cpu", 0, np.float32, [-2, 3], ADDRESS), RuntimeError),
        ("bind_input", ("x", "cpu", 0, np.float32, [2**62, 2**62], ADDRESS), RuntimeError),
        ("bind_input", ("x", "cpu", 0, "real", [2, 3], ADDRESS), RuntimeError),
        ("bind_input", ("x", "cpu", 0, "M8[s]", [2, 3], ADDRESS), RuntimeError),
        ("bind_input", ("x", "cpu", 0, 99, [2, 3], ADDRESS), RuntimeError),
        ("bind_output", (3,), TypeError),
        ("bind_output", ("y", "cpu", 0, None, None, ADDRESS), ValueError),
        ("bind_output", ("y", "cpu", 0, np.float32, [2, 3], 0), RuntimeError),
    ],
    ids=range(18),
)
def test_a_bad_argument_has_onnxruntimes_error_class(ort, method, arguments, kind):
    with pytest.raises(kind):
        getattr(ort.InferenceSession(NEGATION).io_binding(), method)(*arguments)


def test_a_bound_run_fails_with_a_runtime_error(ort):
    session, stopped = ort.InferenceSession(NEGATION), ort.RunOptions()
    stopped.terminate = True
    for x, options in [(X.T.copy(), None), (X.astype(float), None), (X, stopped)]:
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(bound(session, x), options)
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(NEGATION).run_with_iobinding(bound(session))


@pytest.mark.parametrize(("dtype", "elements", "packed"), PACKED)
def test_narrow_elements_are_packed_in_bound_memory(ort, dtype, elements, packed):
    x, size = np.array(elements, np.float32), len(packed) // 2
    memory = np.array([0] * size + [0xAA] * 5, np.uint8)
    place = ("cpu", 0, element_type(dtype), [5], memory.ctypes.data)
    writer, reader = quantizer(ort, dtype), dequantizer(ort, dtype)
    writing, reading = bound(writer, x), reader.io_binding()
    writing.bind_output("y", *place)
    reading.bind_input("x", *place)
    reading.bind_output("y")
    writer.run_with_iobinding(writing)
    assert memory.tobytes().hex() == packed + "aa" * 5
    reader.run_with_iobinding(reading)
    assert_same(reading.copy_outputs_to_cpu(), [x])
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(memory[:5], element_type(dtype))
    assert_same(reader.run(None, {"x": value}), [x])


@pytest.mark.parametrize(("dtype", "elements", "packed"), PACKED)
def test_a_narrow_result_is_packed_at_its_address(ort, dtype, elements, packed):
    x, reader = np.array(elements, np.float32), dequantizer(ort, dtype)
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(x)}
    (result,) = quantizer(ort, dtype).run_with_ort_values(None, feed)
    assert (result.shape(), result.tensor_size_in_bytes()) == ([5], len(packed) // 2)
    binding = reader.io_binding()
    binding.bind_input("x", "cpu", 0, result.element_type(), [5], result.data_ptr())
    binding.bind_output("y")
    reader.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [x])


@pytest.mark.parametrize(
    "value",
    [
        OrtValue.ortvalue_from_numpy(np.ones(4, ml_dtypes.int4)),
        OrtValue.from_dlpack(X.T),
    ],
)
def test_an_address_is_refused_where_it_would_be_misread(value):
    with pytest.raises(msd.Error, match="gaps"):
        value.data_ptr()


def test_tensors_are_copied_between_values():
    (memory,) = msd.InferenceSession(NEGATION).get_output_memory_infos()
    target = OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, memory_info=memory)
    msd.ort.copy_tensors([OrtValue.ortvalue_from_numpy(X)], [target])
    assert_same(target.numpy(), X)


class OlderProducer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
@pytest.mark.parametrize("form", [np.asarray, OlderProducer, np.ndarray.__dlpack__])
def test_every_form_of_dlpack_shares_writable_memory(ort, form, shape):
    array = np.zeros(shape, np.float32)
    ort.OrtValue.from_dlpack(form(array)).update_inplace(random(*shape))
    assert_same(array, random(*shape))


def test_a_capsule_is_used_once_and_its_memory_lives_as_long_as_the_value(ort):
    array = X.copy()
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    value = ort.OrtValue.from_dlpack(capsule)
    with pytest.raises(TypeError):
        ort.OrtValue.from_dlpack(capsule)
    del array, capsule
    assert alive() is not None
    del value
    gc.collect()
    assert alive() is None


@pytest.mark.skipif(np.__version__.startswith("2.0."), reason="it exports no read-only array")
def test_read_only_memory_stays_so():
    value = OrtValue.from_dlpack(np.broadcast_to(X, X.shape))
    with pytest.raises(msd.Error, match="read-only"):
        value.update_inplace(X)


def test_bfloat16_travels_both_ways_by_dlpack():
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    as_bfloat16 = (x.view(np.uint16), TensorProto.BFLOAT16)
    theirs = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(*as_bfloat16)
    ours = OrtValue.from_dlpack(theirs)
    assert (ours.numpy().tolist(), ours.data_ptr()) == ([1.5, -2], x.ctypes.data)
    for form in (ours, ours._get_c_value().to_dlpack()):
        back = onnxruntime.OrtValue.from_dlpack(form)
        assert (back.data_type(), back.data_ptr()) == ("tensor(bfloat16)", x.ctypes.data)
    session = msd.InferenceSession(model([node("Cast", "x", "y", to=1)], {"x": x}))
    assert session.run(None, {"x": theirs})[0].tolist() == [1.5, -2]


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_keeps_its_type_through_dlpack(name):
    x = np.array([0.5, 2], getattr(ml_dtypes, f"float8_{name}"))
    found = OrtValue.from_dlpack(OrtValue.ortvalue_from_numpy(x)).numpy()
    assert (found.dtype, found.tolist()) == (x.dtype, [0.5, 2])
