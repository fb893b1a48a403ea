"""onnxruntime's API. Each test runs on both engines, so it asserts only what theirs does."""

import json
import queue
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import ms_dispatch.ort
from tests.support.models import assert_same, graph, model, model_proto, node, random

X = random(2, 3)
W = random(3)
FEED = {"x": X}
CPU = "CPUExecutionProvider"


@pytest.fixture
def content():
    nodes = [node("Add", "x w", "y"), node("Neg", "y", "z")]
    rows = (np.float32, ["batch", 3])
    proto = model_proto(nodes, {"x": rows, "w": W}, {"w": W}, {"y": rows, "z": rows})
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "adds", 7
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    return proto.SerializeToString()


@pytest.fixture
def session(ort, content):
    return ort.InferenceSession(content)


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_a_model_comes_from_bytes_a_str_or_a_path(ort, content, tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(content)
    for source in (content, path, str(path)):
        assert_same(ort.InferenceSession(source).run(None, FEED), [X + W, -X - W])
    with pytest.raises(TypeError):
        ort.InferenceSession(42)


def test_the_session_describes_its_model(session):
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", 3])]
    assert described(session.get_outputs())[1] == ("z", "tensor(float)", ["batch", 3])
    assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [3])]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.description, meta.version) == ("maker", "adds", 7)
    assert (meta.graph_name, meta.custom_metadata_map) == ("test", {"character": "a\nb"})


def test_open_dims_and_other_types_are_spelled_alike(ort):
    tensor = onnx.helper.make_tensor_type_proto(onnx.TensorProto.INT64, None)
    inputs = {"x": (np.float64, [None, -1, "n"]), "s": onnx.helper.make_sequence_type_proto(tensor)}
    nodes = [node("Neg", "x", "y"), node("SequenceLength", "s", "z")]
    assert described(ort.InferenceSession(model(nodes, inputs, outputs="y z")).get_inputs()) == [
        ("x", "tensor(double)", [None, None, "n"]),
        ("s", "seq(tensor(int64))", []),
    ]


@pytest.mark.parametrize("names", [["z"], ["y"], ("z", "y"), ["y", "z"], ["y", "y"], []])
def test_outputs_come_in_the_order_asked_for(session, names):
    values = {"y": X + W, "z": -X - W}
    assert_same(session.run(names, FEED), [values[name] for name in names or values])


def test_an_initializer_is_overridden_for_one_run(session):
    assert_same(session.run(["z"], {"x": X, "w": 2 * W}), [-X - 2 * W])
    assert_same(session.run(["z"], FEED), [-X - W])


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (["nothing"], FEED),
        (None, {"x": X, "other": X}),
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X[0]}),
        (None, {"x": X[:, :2]}),
    ],
    ids=["output", "name", "dtype", "rank", "size"],
)
def test_a_wrong_call_is_an_invalid_argument_and_harmless(session, errors, names, feed):
    with pytest.raises(errors.InvalidArgument):
        session.run(names, feed)
    assert_same(session.run(["y"], FEED), [X + W])


def test_a_missing_feed_is_a_value_error(session):
    with pytest.raises(ValueError, match=r"Required inputs \(\['x'\]\) are missing"):
        session.run(None, {})


def test_load_errors_have_their_classes(ort, errors, tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "nothing.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"<html>not here</html>")
    with pytest.raises(errors.Fail):
        ort.InferenceSession(model([node("nowhere::Mystery", "x", "y")], FEED))


def test_an_index_out_of_range_is_an_invalid_argument(ort, errors):
    feed = {"x": X, "i": np.array([5])}
    session = ort.InferenceSession(model([node("Gather", "x i", "y")], feed))
    with pytest.raises(errors.InvalidArgument):
        session.run(None, feed)


def test_providers_are_names_or_pairs(ort, content):
    assert CPU in ort.get_available_providers() and CPU in ort.get_all_providers()
    for providers in ([CPU], [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]):
        session = ort.InferenceSession(content, providers=providers)
        assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    session.set_providers([CPU], [{}])
    assert_same(session.run(["y"], FEED), [X + W])


def test_an_unavailable_provider_warns_and_falls_back(ort, content):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(content, providers=["CUDAExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


def test_the_module_answers_what_clients_ask(ort):
    major, minor, _ = (int(part) for part in ort.__version__.split("."))
    assert (major, minor) >= (1, 23)
    assert (ort.get_device(), ort.get_version_string()) == ("CPU", ort.__version__)
    assert ort.set_default_logger_verbosity(0) is None
    assert ort.disable_telemetry_events() is None


def test_options_have_their_defaults_and_take_settings(ort, content):
    options = ort.SessionOptions()
    assert (options.intra_op_num_threads, options.enable_cpu_mem_arena) == (0, True)
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert options.execution_mode == ort.ExecutionMode.ORT_SEQUENTIAL
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("unset")
    options.intra_op_num_threads = options.inter_op_num_threads = 2
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    session = ort.InferenceSession(content, sess_options=options)
    assert session.get_inputs()[0].shape == [2, 3]
    kept = session.get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert_same(session.run(["y"], FEED, ort.RunOptions()), [X + W])


def test_a_negative_number_of_threads_means_the_default(ort, content):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = -1
    assert_same(ort.InferenceSession(content, options).run(["y"], FEED), [X + W])


def test_an_attribute_that_a_tool_left_for_itself_is_ignored(ort):
    content = model([node("Neg", "x", "y", __origin="line 3")], FEED)
    assert_same(ort.InferenceSession(content).run(None, FEED), [-X])


def test_options_may_replace_an_initializer(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(3 * W)
    options.add_initializer("w", value)
    session = ort.InferenceSession(model([node("Add", "x w", "y")], FEED, {"w": W}), options)
    assert_same(session.run(None, FEED), [X + 3 * W])


def test_terminate_stops_runs_until_it_is_cleared(ort, errors, session):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, FEED, options)
    options.terminate = False
    assert_same(session.run(["y"], FEED, options), [X + W])


def test_profiling_writes_a_chrome_trace(ort, content, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(content, options)
    assert_same(session.run(["z"], FEED), [-X - W])
    assert session.get_profiling_start_time_ns() > 0
    path = session.end_profiling()
    assert path.startswith(str(tmp_path / "trace"))
    with open(path) as file:
        events = json.load(file)
    assert any(event.get("cat") == "Node" and event["dur"] >= 0 for event in events)
    assert ort.InferenceSession(content).end_profiling() == ""


def test_run_async_calls_back_with_outputs_or_an_error(ort, content):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(content, options)
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    outputs, user_data, error = answers.get(timeout=30)
    assert (user_data, error) == ("mine", "")
    assert_same(outputs, [X + W])
    wrong = {"x": X[0]}
    session.run_async(["y"], wrong, lambda *answer: answers.put(answer), None)
    outputs, _, error = answers.get(timeout=30)
    assert outputs == [] and "rank" in error


def test_an_ort_value_shares_its_array(ort, session):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr()) == ("cpu", array.ctypes.data)
    assert value.is_tensor() and value.has_value() and value.tensor_size_in_bytes() == 24
    value.update_inplace(2 * X)
    assert_same(array, 2 * X)
    assert_same(session.run(["y"], {"x": value}), [2 * X + W])
    (result,) = session.run_with_ort_values(["y"], {"x": value})
    assert_same(result.numpy(), 2 * X + W)


def test_io_binding_reads_and_writes_bound_memory(ort, session):
    x, z, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
    binding.bind_output("y")
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_same(z, -x - W)
        assert_same(binding.copy_outputs_to_cpu(), [z, x + W])

    target = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
    assert_same([target.numpy(), binding.get_outputs()[0].numpy()], [X + W] * 2)


def test_io_binding_refuses_wrong_names_and_sizes(ort, session):
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="nothing"):
        binding.bind_cpu_input("nothing", X)
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_shape_and_type([1, 3], np.float32))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_libraries_find_the_attributes_that_they_read(ort, content, tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(content)
    session = ort.InferenceSession(path, providers=[CPU])
    assert (session._model_path, session._model_bytes) == (str(path), None)
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})
    assert session._sess_options is session.get_session_options()
    assert described(session._inputs_meta) == described(session.get_inputs())
    assert described(session._outputs_meta) == described(session._sess.outputs_meta)
    assert session._model_meta.producer_name == "maker"
    assert_same(session._sess.run(["y"], FEED, None), [X + W])
    session = ort.InferenceSession(content)
    assert (session._model_path, session._model_bytes) == (None, content)


def test_our_private_names_are_all_onnxruntimes(content):
    def private(engine):
        return {name for name in dir(engine.InferenceSession(content)) if name.startswith("_")}

    assert private(ms_dispatch.ort) - private(onnxruntime) <= {"__annotations__"}


def test_a_subclass_may_have_its_own_attributes_and_run(ort, content):
    class Wrapper(ort.InferenceSession):
        def __init__(self):
            super().__init__(content)
            self._model, self._options, self._calls = "adder", {}, 0

        def run(self, x):
            return super().run(["y"], {"x": x})

    wrapper = Wrapper()
    assert_same(wrapper.run(X), [X + W])
    (y,) = wrapper.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert_same(y.numpy(), X + W)


def test_none_counts_as_left_out(session, errors):
    assert_same(session.run(["y"], {"x": X, "w": None, "other": None}), [X + W])
    with pytest.raises(errors.Fail):
        session.run(None, {"x": None})


def test_an_empty_string_asks_for_all_outputs(session):
    assert_same(session.run("", FEED), [X + W, -X - W])


def test_gaps_in_a_column_of_text_are_spelled_out(ort):
    session = ort.InferenceSession(model([node("Identity", "x", "y")], {"x": (object, [4])}))
    (y,) = session.run(None, {"x": np.array(["bus", np.nan, None, 3], object)})
    assert y.tolist() == ["bus", "nan", "None", "3"]


def test_a_node_arg_is_a_key(session):
    assert {each: each.shape for each in session.get_inputs()}[session.get_inputs()[0]][1] == 3


def test_what_an_output_does_not_declare_is_inferred(ort):
    branch = graph([node("Relu", "m", "t")], outputs="t")
    nodes = [
        node("MatMul", "x w", "m"),
        node("Reshape", "m flat", "r"),
        node("Shape", "m", "s"),
        node("If", "flag", "i", then_branch=branch, else_branch=branch),
        node("SplitToSequence", "m", "q"),
    ]
    inputs = {"x": (np.float32, ["rows", 3]), "flag": np.array(True)}
    outputs = {"m": (np.float32, None), "r": None, "s": None, "i": None, "q": None}
    constants = {"w": random(3, 100), "flat": np.array([0, 4, 25])}
    assert described(
        ort.InferenceSession(model(nodes, inputs, constants, outputs)).get_outputs()
    ) == [
        ("m", "tensor(float)", ["rows", 100]),
        ("r", "tensor(float)", ["rows", 4, 25]),
        ("s", "tensor(int64)", [2]),
        ("i", "tensor(float)", ["rows", 100]),
        ("q", "seq(tensor(float))", []),
    ]


def test_an_output_of_a_contrib_op_has_a_type(ort):
    session = ort.InferenceSession(model([node("com.microsoft::Gelu", "x", "y")], FEED))
    assert session.get_outputs()[0].type == "tensor(float)"


@pytest.mark.parametrize("first", ["Identity", "NonZero"])
def test_an_output_of_another_type_than_declared_is_refused(ort, errors, first):
    nodes = [node(first, "x", "n"), node("Neg", "n", "y")]
    with pytest.raises(errors.Fail):
        ort.InferenceSession(model(nodes, FEED, outputs={"y": (np.int32, None)})).run(None, FEED)


def test_an_unknown_op_is_an_invalid_graph(ort, errors):
    with pytest.raises(errors.InvalidGraph):
        ort.InferenceSession(model([node("Imaginary", "x", "y")], FEED))


def test_malformed_providers_fall_back_unless_that_is_off(ort, content):
    assert ort.InferenceSession(content, provider_options=[{}]).get_providers() == [CPU]
    arguments = {"providers": [CPU], "provider_options": [{}, {}]}
    with warnings.catch_warnings(action="ignore"):
        assert ort.InferenceSession(content, **arguments).get_providers() == [CPU]
    with pytest.raises(ValueError, match="same length"):
        ort.InferenceSession(content, enable_fallback=0, **arguments)


def test_run_async_refuses_a_wrong_call_at_once(session):
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {}, print, None)
    with pytest.raises(TypeError):
        session.run_async(None, FEED, "print", None)


def test_memory_is_described_as_the_hosts(ort, session):
    (info,) = session.get_input_memory_infos()
    assert (info.name, info.device_id, info.mem_type) == ("Cpu", 0, ort.OrtMemType.DEFAULT)
    assert len(session.get_output_memory_infos()) == 2
    assert session.create_ortvalue_from_shape_and_type([2], np.int8, "cpu").shape() == [2]
    assert ort.OrtDevice.make("cpu", 0).device_type() == 0
    assert ort.OrtArenaCfg({"max_mem": 5}).max_mem == ort.OrtArenaCfg(5, -1, -1, -1).max_mem == 5
    with pytest.raises(RuntimeError):
        ort.OrtArenaCfg({"size": 5})
