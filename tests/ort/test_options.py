"""SessionOptions and the process-wide switches."""

import mmap
import pickle

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch.ort import environment
from tests.support.models import assert_same, model, model_proto, node, random

X, W = random(2, 3), random(3)
FEED = {"x": X}
ROWS = (np.float32, ["rows", 3])
TRIPLE = 3 * W


def adder(location=None):
    proto = model_proto([node("Add", "x w", "y")], {"x": ROWS}, {"w": W}, {"y": ROWS})
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    if location:
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
        proto.graph.initializer[0].ClearField("raw_data")
    return proto.SerializeToString()


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setattr(environment, "_settings", environment._Settings())


def test_a_sessions_options_keep_its_initializers(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(TRIPLE)
    options.add_initializer("w", value)
    first = ort.InferenceSession(adder(), options)
    second = ort.InferenceSession(adder(), first.get_session_options())
    assert_same(second.run(None, FEED), [X + TRIPLE])


def test_a_constant_node_may_be_replaced_as_an_initializer(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(TRIPLE)
    options.add_initializer("w", value)
    content = model([node("Constant", "", "w", value=W), node("Add", "x w", "y")], FEED)
    assert_same(ort.InferenceSession(content, options).run(None, FEED), [X + TRIPLE])


def test_a_misspelt_external_initializer_is_refused(ort, errors):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(TRIPLE)
    options.add_external_initializers(["weight"], [value])
    with pytest.raises(errors.Fail, match="weight"):
        ort.InferenceSession(adder(), options)


def test_a_shared_initializer_that_a_model_lacks_warns():
    options = msd.ort.SessionOptions()
    options.add_initializer("weight", msd.ort.OrtValue.ortvalue_from_numpy(TRIPLE))
    with pytest.warns(UserWarning, match="weight") as heard:
        msd.InferenceSession(adder(), options)
    assert heard[0].filename == __file__


def test_external_files_may_come_from_memory_that_is_then_released(ort, errors):
    options = ort.SessionOptions()
    with mmap.mmap(-1, 100) as memory:
        memory.write(TRIPLE.tobytes())
        options.add_external_initializers_from_files_in_memory(["w.bin"], [memory], [W.nbytes])
        session = ort.InferenceSession(adder("./w.bin"), options)
    assert_same(session.run(None, FEED), [X + TRIPLE])


@pytest.mark.parametrize(("name", "length"), [("other.bin", W.nbytes), ("w.bin", W.nbytes - 1)])
def test_files_in_memory_must_hold_the_data(ort, errors, name, length):
    options, content = ort.SessionOptions(), TRIPLE.tobytes()
    options.add_external_initializers_from_files_in_memory([name], [content], [length])
    with pytest.raises(errors.Fail):
        ort.InferenceSession(adder("w.bin"), options)


def test_a_pickled_session_keeps_the_files_in_its_options():
    options, content = msd.ort.SessionOptions(), memoryview(TRIPLE.tobytes())
    options.add_external_initializers_from_files_in_memory(["w.bin"], [content], [W.nbytes])
    twin = pickle.loads(pickle.dumps(msd.InferenceSession(adder("w.bin"), options)))
    for session in (twin, msd.InferenceSession(adder("w.bin"), twin.get_session_options())):
        assert_same(session.run(None, FEED), [X + TRIPLE])


@pytest.mark.parametrize(("how", "key"), [("name", "rows"), ("denotation", "data_batch")])
def test_a_fixed_dim_shows_in_inputs_and_outputs(ort, errors, how, key):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{how}")(key, 2)
    session = ort.InferenceSession(adder(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": X[:1]})


def test_a_dim_cannot_be_fixed_against_the_model(ort, errors):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 4)
    with pytest.raises(errors.InvalidArgument):
        ort.InferenceSession(adder(), options)


def test_a_load_is_cancelled_while_the_flag_is_set(ort, errors):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(errors.ModelLoadCanceled):
        ort.InferenceSession(adder(), options)
    options.set_load_cancellation_flag(False)
    assert_same(ort.InferenceSession(adder(), options).run(None, FEED), [X + W])


def test_a_provider_may_be_added(ort):
    options = ort.SessionOptions()
    with pytest.raises(RuntimeError):
        options.add_provider("Abacus", {})
    assert not options.has_providers()
    options.add_provider("CPUExecutionProvider", {})
    assert options.has_providers()


def test_what_is_not_honoured_warns():
    options = msd.ort.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.warns(UserWarning, match="set_denormal_as_zero"):
        (memory,) = msd.InferenceSession(adder(), options).get_input_memory_infos()
    with pytest.warns(UserWarning, match="max_mem"):
        msd.ort.create_and_register_allocator(memory, msd.ort.OrtArenaCfg({"max_mem": 1 << 20}))


@pytest.mark.parametrize(("is_per_session", "threads"), [(True, 1), (False, 3)])
def test_the_global_pool_serves_sessions_without_their_own(settings, is_per_session, threads):
    msd.ort.set_global_thread_pool_sizes(3, 1)
    options = msd.ort.SessionOptions()
    options.intra_op_num_threads, options.use_per_session_threads = 1, is_per_session
    assert msd.InferenceSession(adder(), options)._sess.runners.main.function.threads == threads


def test_the_logger_is_told_from_its_severity_up(settings):
    heard = []
    msd.ort.set_default_logger_callback(lambda severity, *_: heard.append(severity))
    with pytest.warns(UserWarning, match="CUDA"):
        msd.InferenceSession(adder(), providers=["CUDAExecutionProvider"])
    msd.ort.set_default_logger_severity(1)
    msd.InferenceSession(adder())
    msd.ort.set_default_logger_callback(None)
    msd.InferenceSession(adder())
    assert heard == [2, 1]


def test_debug_info_names_the_engine(capsys):
    msd.ort.print_debug_info()
    assert f"ms_dispatch {msd.__version__}" in capsys.readouterr().out
