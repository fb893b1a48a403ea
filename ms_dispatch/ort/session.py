"""InferenceSession."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ms_dispatch import runtime
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import Error
from ms_dispatch.ort import errors
from ms_dispatch.ort.environment import CPU_PROVIDER, Providers, check_providers, warn
from ms_dispatch.ort.loaded import NodeArg
from ms_dispatch.ort.loading import Kernels, load
from ms_dispatch.ort.options import RunOptions, SessionOptions
from ms_dispatch.ort.runners import Feeds

if TYPE_CHECKING:
    from ms_dispatch import importer
    from ms_dispatch.ort.binding import IOBinding
    from ms_dispatch.ort.memory import OrtMemoryInfo
    from ms_dispatch.ort.metadata import ModelMetadata
    from ms_dispatch.ort.values import OrtValue
    from ms_dispatch.plan.report import Report

_KEYWORDS_WITHOUT_EFFECT = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """A loaded model, which many threads may run at once.

    It keeps the registries and the `use` scope as they are when it is created. `kernels` maps op
    types or node names to functions or classes that replace their kernels in this session.

    Its private members are all onnxruntime's, as libraries read those and subclasses use others.
    """

    def __init__(
        self,
        path_or_bytes: importer.Source,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        kernels: Kernels | None = None,
        **ignored: Any,
    ) -> None:
        # onnxruntime takes any keyword, so programs with a misspelt one must go on working.
        if unknown := sorted(ignored.keys() - _KEYWORDS_WITHOUT_EFFECT):
            warn(f"InferenceSession ignores the keywords {unknown}")
        errors.require_model(path_or_bytes)
        if not isinstance(sess_options, SessionOptions | None):
            raise errors.WrongType(f"sess_options is a SessionOptions, not {type(sess_options)}")
        self._enable_fallback = bool(int(ignored.get("enable_fallback", 1)))
        try:
            check_providers(providers, provider_options)
        except errors.InvalidArgument as error:
            if not self._enable_fallback:
                raise
            warn(f"{error}. Falling back to {CPU_PROVIDER!r}.")
        self._model_path: str | None = None
        self._model_bytes: bytes | None = None
        if isinstance(path_or_bytes, str | os.PathLike):
            path_or_bytes = self._model_path = os.fsdecode(path_or_bytes)
        else:
            path_or_bytes = self._model_bytes = bytes(path_or_bytes)
        options = sess_options or SessionOptions()
        self._sess = load(path_or_bytes, options, kernels)
        self._sess_options, self._sess_options_initial = options._copy(), sess_options
        self._providers, self._fallback_providers = [CPU_PROVIDER], [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._read_config_from_model = False

    def __getstate__(self) -> dict[str, Any]:
        """The model travels once, as it was loaded, so the receiver needs no file."""
        return {**vars(self), "_model_bytes": None}

    @cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self._sess.inputs_meta

    @cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self._sess.outputs_meta

    @cached_property
    def _overridable_initializers(self) -> list[NodeArg]:
        return self._sess.overridable_initializers

    @cached_property
    def _model_meta(self) -> ModelMetadata:
        return self._sess.model_meta

    @cached_property
    def _profiling_start_time_ns(self) -> int:
        return self.get_profiling_start_time_ns()

    def _validate_input(self, feed_input_names: Collection[str]) -> None:
        from ms_dispatch.ort.feeds import require_all

        require_all(self._sess.runners.main.inputs.values, feed_input_names)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None. They belong to the caller."""
        try:
            if output_names is None:
                return self._sess.call_all(input_feed, run_options)
            if type(output_names) is str:
                return self._sess.run(output_names, input_feed, run_options)
            names = tuple(output_names)
            call = self._sess.calls.get(names) or self._sess.new_call(names)
            return call(input_feed, run_options)
        except Error as error:
            errors.translate(error)
            raise

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`.

        After a failure there are no outputs, and `error` is its message; else it is empty.
        """
        if not callable(callback):
            raise errors.WrongType(f"callback is a function, not {callback!r}")
        feed = dict(input_feed)
        self._validate_input(feed)

        def work() -> None:
            try:
                outputs, message = self._sess.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], f"{type(error).__name__}: {error}"
            callback(outputs, user_data, message)

        threading.Thread(target=work, name="ms_dispatch.run_async").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        from ms_dispatch.ort.values import wrap

        return list(map(wrap, self._sess.run(output_names, input_dict_ort_values, run_options)))

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        from ms_dispatch.ort.values import OrtValue

        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def io_binding(self) -> IOBinding:
        from ms_dispatch.ort.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self._sess, run_options)

    def explain(self, input_feed: Feeds | None = None) -> Report:
        """Which kernel runs each task, and why. It prints as a table.

        It tells of the plan that last gave all outputs; with a feed, the model is run on that
        first. Before any run it ends where planning needs real values.
        """
        from ms_dispatch.plan.report import report_of

        runner = self._sess.runners.runner_for(input_feed or {})
        if input_feed is not None:
            self._sess.run(None, input_feed)
        elif not runner.function.programs:
            raise errors.InvalidArgument("this model's plan depends on its inputs: give a feed")
        return report_of(runner.function, runner.cache_note, runner.padding_note)

    def stream(self, state: Mapping[str, str], initial: Feeds | None = None) -> runtime.Stream:
        """A function that runs one step, and keeps each output in `state` as the input it maps to.

        `step(feeds)` gives the other outputs, and `step.reset()` goes back to `initial`, where
        an input that is left out starts as its initializer, or as zeros.
        """
        if not isinstance(state, Mapping) or not isinstance(initial, Mapping | None):
            raise errors.WrongType("state maps outputs to inputs, and initial inputs to arrays")
        source = self._sess.source
        with errors.translating():
            defaults = {
                name: spec.value
                for name in source.names("defaults")
                if name in state.values() and (spec := source.model.defaults[name].spec)
            }
            return self._sess.runners.runner_for(defaults).stream(
                state, {**defaults, **(initial or {})}
            )

    def profile(self, input_feed: Feeds) -> runtime.Profile:
        """The time of each task in one run. It prints as a table, and `.save` writes a trace."""
        with errors.translating():
            runner = self._sess.runners.runner_for(input_feed)
            return runtime.Profile(runner.profiler().measure(runner.prepare(input_feed)))

    def end_profiling(self) -> str:
        """Writes the runs so far as a Chrome trace, if profiling was enabled; gives its path."""
        recording = self._sess.runners.recording
        return recording.end() if recording else ""

    def get_profiling_start_time_ns(self) -> int:
        recording = self._sess.runners.recording
        return recording.start_ns if recording else 0

    def get_inputs(self) -> list[NodeArg]:
        return self._sess.inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._sess.outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._sess.overridable_initializers

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        from ms_dispatch.ort.memory import host_memory

        return [host_memory() for _ in self._sess.source.ports("inputs")]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        from ms_dispatch.ort.memory import host_memory

        return [host_memory() for _ in self._sess.source.ports("outputs")]

    def get_modelmeta(self) -> ModelMetadata:
        return self._sess.model_meta

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that it was made with. Changing it does not change the session."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """There is one provider, so this changes no run."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        """There is one provider, so this changes no run."""
        self._enable_fallback = False
