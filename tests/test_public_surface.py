"""What users may rely on, exactly. Whatever is not listed here is internal.

A callable is listed with its parameters; "=" marks one that has a default.
"""

import enum
import importlib
import inspect
import re
import subprocess
import sys
from collections.abc import Sequence

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.plugins import Plugin
from tests.support.models import model, node, random

MODULES = {
    "ms_dispatch": """
        DispatchError Error Kernel Op codegen conversions fusion ops ort runtime storage
        InferenceSession(path_or_bytes, sess_options=, providers=, provider_options=, *, kernels=,
            **ignored)
        Packed(data, layout, shape, block=) Place(target, precision=, layout=)
        Registry(name, key_names) Spec(dtype, shape) capture(function=, *, strict=)
        check(op, args=, attributes=, *, rtol=, atol=, **keywords)
        compare(model, input_feed, *, kernels=, tolerance=, threads=, matmul_precision=)
        export_c(model, folder, name=, target=, shapes=, state=, threads=, *, constants=, example=)
        get_include()
        install(*, matmul_precision=, skip_padding=)
        from_pointer(function, arguments)
        load_plugin(path) lookup(op, target=, precision=, layout=)
        op(function=, /, *, name=, domain=, shape=) pack(array, layout, block=, *, expand_dims=)
        register_target(name, array_type, describe=) set_default_places(*places)
        tune(op, args, attributes=, **keywords) tuning(path) use(*places)
    """,
    "ms_dispatch.errors": """
        CaptureError CheckError DispatchError Error ExportError InputError KernelError ModelError
        RegistrationError ShapeError UnsupportedError
    """,
    "ms_dispatch.codegen": """
        Context OperatorCoder coders
        export_c(model, folder, name=, target=, shapes=, state=, threads=, *, constants=, example=)
        register(target, precision, op)
        register_target(name, extends=, *, alignment=, index_bits=, sources=)
    """,
    "ms_dispatch.fusion": """
        Subgraph builders rewrites
        CompilingBuilder() GraphKernelBuilder() builder(device=, dynamic=)
        register(device=, dynamic=) use_compiler()
    """,
    "ms_dispatch.runtime": "RuntimeNode kernels RuntimeKernel() create(name) register(name)",
    "ms_dispatch.storage": """
        formats
        Packed(data, layout, shape, block=) config(op) pack(array, layout, block=, *, expand_dims=)
        register(op) register_layout(name, pack, unpack)
    """,
    "ms_dispatch.plan.conversions": "calib io_copy layout",
    "ms_dispatch.ort": """
        ExecutionMode ExecutionOrder GraphOptimizationLevel ModelMetadata NodeArg OrtValue
        OrtAllocatorType OrtDevice OrtMemType SessionOptions cuda_version package_name version
        OrtArenaCfg(*settings) OrtMemoryInfo(name, allocator_type, device_id, mem_type)
        copy_tensors(src, dst, stream=) create_and_register_allocator(memory_info, arena)
        print_debug_info() set_default_logger_callback(callback, severity=)
        set_global_thread_pool_sizes(intra_op_num_threads=, inter_op_num_threads=)
        IOBinding(session)
        InferenceSession(path_or_bytes, sess_options=, providers=, provider_options=, *, kernels=,
            **ignored)
        RunOptions()
        compare(model, input_feed, *, kernels=, tolerance=, threads=, matmul_precision=)
        disable_telemetry_events() enable_telemetry_events() get_all_providers()
        get_available_providers() get_build_info() get_device() get_version_string()
        install(*, matmul_precision=, skip_padding=)
        preload_dlls(cuda=, cudnn=, msvc=, directory=) set_default_logger_severity(severity)
        set_default_logger_verbosity(verbosity) set_seed(seed)
    """,
}
OBJECTS = {
    "Op": """
        domain kernels name pins reference pin(kernel, when=)
        explain(*arguments, **keywords)
        register(target=, precision=, layout=, *, name=, priority=, inputs=, outputs=, opsets=,
            version=, when=)
        remove() resolve(*arguments, **keywords)
    """,
    "Kernel": "inputs name native next opsets outputs place priority source version remove()",
    "Place": "layout precision target",
    "Spec": "dtype ndim shape size value",
    "use()": "",
    "tune()": "kernel timings remove()",
    "tuning()": "remove()",
    "load_plugin()": "remove()",
    "Registry": """
        key_names name
        add(key, value) clear() create(*arguments, **keywords) handles(*key) lookup(*key) need(*key)
    """,
    "Registry.add()": "key source value remove()",
    "Registry.clear()": "restore()",
    "Packed": "block data dtype layout ndim shape size",
    "storage.register()": "op info(index) remove() set_index_format(index, choose, expand_dims=)",
    "storage.config().info()": "expand_dims choose(node, spec)",
    "RuntimeKernel": """
        input_sizes output_sizes workspace_sizes workspaces
        init(node) task(action, inputs=, outputs=) tasks()
    """,
    "RuntimeNode": "attributes inputs outputs provenance",
    "GraphKernelBuilder": "build(subgraph) finish()",
    "Subgraph": "dynamic inputs nodes ops outputs reference(*arrays)",
    "capture()": "explain(*arguments, **keywords)",
    "compare()": "detail kernel node nodes op value",
    "export_c()": "files flash_bytes layers macs name ram_bytes target",
    "export_c().layers": "coder fell_back flash_bytes macs nodes op ram_bytes",
    "InferenceSession": """
        create_ortvalue_from_shape_and_type(shape, element_type, device_type, device_id=,
            vendor_id=)
        get_input_memory_infos() get_output_memory_infos()
        disable_fallback() enable_fallback() end_profiling() explain(input_feed=) get_inputs()
        get_modelmeta() get_outputs() get_overridable_initializers() get_profiling_start_time_ns()
        get_provider_options() get_providers() get_session_options() io_binding()
        profile(input_feed) run(output_names, input_feed, run_options=)
        run_async(output_names, input_feed, callback, user_data, run_options=)
        run_with_iobinding(iobinding, run_options=)
        run_with_ort_values(output_names, input_dict_ort_values, run_options=)
        set_providers(providers=, provider_options=) stream(state, initial=)
    """,
    "InferenceSession.explain()": "cache fallbacks padding tasks",
    "InferenceSession.explain().tasks": "kernel nodes op place reason source",
    "InferenceSession.profile()": "seconds tasks save(path)",
    "InferenceSession.profile().tasks": """
        calls flops gflops_per_second gigabytes_per_second kernel nodes op seconds traffic
    """,
    "InferenceSession.stream()": "state reset()",
    "IOBinding": """
        bind_cpu_input(name, arr_on_cpu)
        bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        bind_ortvalue_input(name, ortvalue) bind_ortvalue_output(name, ortvalue)
        bind_output(name, device_type=, device_id=, element_type=, shape=, buffer_ptr=)
        clear_binding_inputs() clear_binding_outputs() copy_outputs_to_cpu() get_outputs()
        synchronize_inputs() synchronize_outputs()
    """,
    "ModelMetadata": """
        custom_metadata_map description domain graph_description graph_name producer_name version
    """,
    "NodeArg": "name shape type",
    "OrtArenaCfg": """
        arena_extend_strategy initial_chunk_size_bytes initial_growth_chunk_size_bytes
        max_dead_bytes_per_chunk max_mem max_power_of_two_extend_bytes
    """,
    "OrtDevice": "device_id() device_type() make(ort_device_name, device_id, vendor_id=)",
    "OrtMemoryInfo": "allocator_type device_id mem_type name",
    "OrtValue": """
        data_ptr() data_type() device_name() element_type() from_dlpack(data) has_value()
        is_sparse_tensor() is_tensor() is_tensor_sequence() numpy()
        ortvalue_from_numpy(numpy_obj, device_type=, device_id=, vendor_id=)
        ortvalue_from_numpy_with_onnx_type(data, onnx_element_type)
        ortvalue_from_shape_and_type(shape, element_type, device_type=, device_id=, vendor_id=,
            memory_info=)
        shape() tensor_size_in_bytes() to_dlpack() update_inplace(data)
    """,
    "RunOptions": """
        log_severity_level log_verbosity_level logid only_execute_path_to_fetches terminate
        add_run_config_entry(key, value) get_run_config_entry(key)
    """,
    "SessionOptions": """
        enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse enable_profiling execution_mode
        execution_order graph_optimization_level inter_op_num_threads intra_op_num_threads
        log_severity_level log_verbosity_level logid optimized_model_filepath profile_file_prefix
        use_deterministic_compute use_per_session_threads
        add_external_initializers(names, values)
        add_free_dimension_override_by_denotation(denotation, size)
        add_free_dimension_override_by_name(name, size) add_initializer(name, value)
        add_session_config_entry(key, value) get_session_config_entry(key) has_providers()
        add_external_initializers_from_files_in_memory(names, buffers, lengths)
        add_provider(provider_name, provider_options) register_custom_ops_library(path)
        set_load_cancellation_flag(cancel)
    """,
    "OperatorCoder": """
        consumers inputs layout node outputs producers
        accepts(node) emit(context) prepare(context)
    """,
    "Context": """
        name target threads
        c_type(tensor) constant(content) declare(text) emit(*lines) include(header)
        include_source(path) literal(value, dtype=) parameters(struct, fields) pointer(tensor)
        workspace(size)
    """,
    "OperatorCoder.node": "attributes inputs names op outputs",
    "OperatorCoder.inputs": "dtype ndim shape size strides value",
}

#: The planner's own records, which callbacks are lent. Only these of their members are public.
LENT = {
    "graph.Node": "attributes inputs name names op outputs",
    "graph.Value": "name spec",
    "program.Tensor": "dtype ndim shape size strides value",
}
#: Classes whose parameters are not public: ms_dispatch makes them, or users do with no arguments.
OPAQUE = """
    Context Kernel ModelMetadata NodeArg Op OperatorCoder OrtDevice OrtValue RuntimeNode
    SessionOptions Subgraph
"""


def spelled(name, value):
    """A name, with its parameters if a user calls it."""
    is_class = isinstance(value, type)
    if is_class and (issubclass(value, Exception | enum.Enum) or name in OPAQUE.split()):
        return name
    if isinstance(value, msd.Op) or not (is_class or inspect.isroutine(value)):
        return name
    try:
        signature = inspect.signature(value)
    except ValueError:
        return name
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
    ]
    return name + str(inspect.Signature(bare)).replace("=0", "=")


def members_of(instance):
    inherited = dir(Sequence) if isinstance(instance, Sequence) else ()
    names = [name for name in dir(instance) if not name.startswith("_") and name not in inherited]
    return [spelled(name, getattr(instance, name, None)) for name in names]


def listed(text):
    return sorted(re.findall(r"\w+(?:\([^)]*\))?", " ".join(text.split())))


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """One of each kind of object that a user can come to hold."""
    source, feeds = model([node("Relu", "x", "y")], {"x": random(2)}), {"x": random(2)}
    session = msd.InferenceSession(source)
    registry, op = msd.Registry("any", ("key",)), msd.op(lambda x: x)
    with msd.storage.register("Any").set_index_format(0, lambda node, spec: None) as config:
        info = config.info(0)
    exported = msd.export_c(source, tmp_path_factory.mktemp("surface"))
    tuning = msd.tuning(tmp_path_factory.mktemp("tuning") / "tuning.json")
    tuning.remove()
    return {
        "Op": op,
        "Kernel": op.reference,
        "Place": msd.Place("cpu"),
        "Spec": msd.Spec("float32", (2,)),
        "use()": msd.use("cpu"),
        "tune()": msd.tune(op, (random(2),)),
        "tuning()": tuning,
        "load_plugin()": Plugin("", []),
        "Registry": registry,
        "Registry.add()": registry.add("key", None),
        "Registry.clear()": registry.clear(),
        "Packed": msd.pack(random(1, 1, 1, 1), "nhwc"),
        "storage.register()": config,
        "storage.config().info()": info,
        "RuntimeKernel": msd.runtime.RuntimeKernel(),
        "RuntimeNode": msd.runtime.RuntimeNode(),
        "GraphKernelBuilder": msd.fusion.GraphKernelBuilder(),
        "Subgraph": subgraph_given_to_a_builder(),
        "capture()": msd.capture(abs),
        "compare()": msd.compare(source, feeds, kernels={"Relu": lambda x: x + 1}),
        "export_c()": exported,
        "export_c().layers": exported.layers[0],
        "InferenceSession": session,
        "InferenceSession.explain()": session.explain(),
        "InferenceSession.explain().tasks": session.explain().tasks[0],
        "InferenceSession.profile()": session.profile(feeds),
        "InferenceSession.profile().tasks": session.profile(feeds).tasks[0],
        "InferenceSession.stream()": session.stream({}),
        "IOBinding": session.io_binding(),
        "ModelMetadata": session.get_modelmeta(),
        "NodeArg": session.get_inputs()[0],
        "OrtArenaCfg": msd.ort.OrtArenaCfg({}),
        "OrtDevice": msd.ort.OrtDevice.make("cpu", 0),
        "OrtMemoryInfo": session.get_input_memory_infos()[0],
        "OrtValue": msd.ort.OrtValue.ortvalue_from_numpy(np.ones(2)),
        "RunOptions": msd.ort.RunOptions(),
        "SessionOptions": msd.ort.SessionOptions(),
        **objects_given_to_a_coder(source, tmp_path_factory.mktemp("coded")),
    }


def subgraph_given_to_a_builder():
    seen = []

    class Watcher(msd.fusion.GraphKernelBuilder):
        def build(self, subgraph):
            seen.append(subgraph)

    source = model([node("Exp", "x", "e"), node("Neg", "e", "y")], {"x": random(2)})
    with msd.fusion.builders.add(("cpu", False), Watcher):
        msd.InferenceSession(source).run(None, {"x": random(2)})
    return seen[0]


def objects_given_to_a_coder(source, folder):
    seen = {}

    class Watcher(msd.codegen.OperatorCoder):
        def emit(self, context):
            seen.update(OperatorCoder=self, Context=context)
            seen.update({"OperatorCoder.node": self.node, "OperatorCoder.inputs": self.inputs[0]})

    with msd.codegen.coders.add(("portable", "float32", "Relu"), Watcher):
        msd.export_c(source, folder)
    return seen


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_what_is_listed_and_no_more(name):
    module = importlib.import_module(name)
    exports = [spelled(each, getattr(module, each)) for each in module.__all__]
    assert sorted(exports) == listed(MODULES[name])


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_has_the_listed_members_and_no_more(kind, instances):
    assert sorted(members_of(instances[kind])) == listed(OBJECTS[kind])


def test_a_builtin_op_has_the_members_of_any_other():
    assert sorted(members_of(msd.ops.relu)) == listed(OBJECTS["Op"])


def test_every_kind_of_object_is_listed(instances):
    assert instances.keys() == OBJECTS.keys()


@pytest.mark.parametrize("path", LENT)
def test_a_lent_record_has_its_public_members(path):
    package, name = path.split(".")
    record = getattr(importlib.import_module(f"ms_dispatch.{package}"), name)
    assert set(LENT[path].split()) <= set(dir(record))


def test_importing_the_package_loads_next_to_nothing():
    script = "import sys, ms_dispatch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("ms_dispatch.")}
    assert ours == {"_providers", "dispatch", "errors", "lazy", "system", "text"}
    assert not {"onnx", "google.protobuf", "rich"} & set(loaded)
