"""InferenceSession."""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ms_dispatch import importer, plan, runtime
from ms_dispatch.errors import Error
from ms_dispatch.graph import Declaration, Value
from ms_dispatch.ort import errors
from ms_dispatch.ort.environment import CPU_PROVIDER, Providers, check_providers
from ms_dispatch.ort.options import RunOptions, SessionOptions
from ms_dispatch.ort.runners import Call, Feeds, Names, Runners, remember
from ms_dispatch.ort.values import OrtValue
from ms_dispatch.plan.collector import collector_paused
from ms_dispatch.records import record

if TYPE_CHECKING:
    from ms_dispatch.ort.binding import IOBinding
    from ms_dispatch.plan.report import Report

Kernels = Mapping[str, Callable[..., Any]]

_DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_KEYWORDS_WITHOUT_EFFECT = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


@record
class NodeArg:
    """An input or an output, as the model declares it. A dim is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """A loaded model, which many threads may run at once.

    It keeps the registries and the `use` scope as they are when it is created. `kernels` maps op
    types or node names to functions or classes that replace their kernels in this session.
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
            warnings.warn(f"InferenceSession ignores the keywords {unknown}", stacklevel=2)
        errors.require_model(path_or_bytes)
        if not isinstance(sess_options, SessionOptions | None):
            raise errors.WrongType(f"sess_options is a SessionOptions, not {type(sess_options)}")
        check_providers(providers, provider_options)
        options = copy.copy(sess_options) or SessionOptions()
        options._check()
        weights, options._initializers = options._initializers, {}
        with errors.translating(), collector_paused():
            model = importer.load(
                path_or_bytes,
                keep=kernels or (),
                data_folder=options._entries.get(_DATA_FOLDER_ENTRY),
                weights=weights,
            )
            for value in model.graph.inputs:
                value.declared = _with_sizes(value.declared, options._dimensions)
            self._start(model, options, plan.Snapshot(overrides=kernels))

    def _start(
        self, model: importer.Model, options: SessionOptions, snapshot: plan.Snapshot
    ) -> None:
        self._model, self._options, self._snapshot = model, options, snapshot
        self._runners = Runners(model, snapshot, options)
        self._call_all = self._runners.call_for(())
        self._calls: dict[Names, Call] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        """The model itself travels, so the receiver needs no file; it plans for its own CPU."""
        rebuilt = ("_model", "_options", "_snapshot", "_runners", "_call_all", "_calls")
        others = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return self._model, self._options, self._snapshot, others

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *parts, others = state
        vars(self).update(others)
        with errors.translating(), collector_paused():
            self._start(*parts)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None. They belong to the caller."""
        try:
            if output_names is None:
                return self._call_all(input_feed, run_options)
            if type(output_names) is str:
                raise errors.WrongType(
                    f"output_names is a list, such as [{output_names!r}], or None"
                )
            names = tuple(output_names)
            call = self._calls.get(names) or self._new_call(names)
            return call(input_feed, run_options)
        except Error as error:
            errors.translate(error)
            raise

    def _new_call(self, names: Names) -> Call:
        call = self._runners.call_for(names)
        remember(self._calls, names, call)
        return call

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
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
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
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        from ms_dispatch.ort.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options)

    def explain(self, input_feed: Feeds | None = None) -> Report:
        """Which kernel runs each task, and why. It prints as a table.

        It tells of the plan that last gave all outputs; with a feed, the model is run on that
        first. Before any run it ends where planning needs real values.
        """
        from ms_dispatch.plan.report import report_of

        runner = self._runners.runner_for(input_feed or {})
        if input_feed is not None:
            self.run(None, input_feed)
        elif not runner.function.programs:
            raise errors.InvalidArgument("this model's plan depends on its inputs: give a feed")
        return report_of(runner.function)

    def stream(self, state: Mapping[str, str], initial: Feeds | None = None) -> runtime.Stream:
        """A function that runs one step, and keeps each output in `state` as the input it maps to.

        `step(feeds)` gives the other outputs, and `step.reset()` goes back to `initial`, where
        an input that is left out starts as its initializer, or as zeros.
        """
        if not isinstance(state, Mapping) or not isinstance(initial, Mapping | None):
            raise errors.WrongType("state maps outputs to inputs, and initial inputs to arrays")
        defaults = {
            name: value.spec.value
            for name, value in self._model.defaults.items()
            if value.spec and name in state.values()
        }
        with errors.translating():
            return self._runners.runner_for(defaults).stream(state, {**defaults, **(initial or {})})

    def profile(self, input_feed: Feeds) -> runtime.Profile:
        """The time of each task in one run. It prints as a table, and `.save` writes a trace."""
        with errors.translating():
            runner = self._runners.runner_for(input_feed)
            return runtime.Profile(runner.profiler().measure(runner.prepare(input_feed)))

    def end_profiling(self) -> str:
        """Writes the runs so far as a Chrome trace, if profiling was enabled; gives its path."""
        return self._runners.recording.end() if self._runners.recording else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._runners.recording.start_ns if self._runners.recording else 0

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._model.graph.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._model.graph.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_node_arg, self._model.defaults.values()))

    def get_modelmeta(self) -> importer.Metadata:
        return copy.deepcopy(self._model.metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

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
        """Has no effect: there is one provider."""

    def disable_fallback(self) -> None:
        """Has no effect: there is one provider."""


def _node_arg(value: Value) -> NodeArg:
    declared = value.declared or Declaration()
    return NodeArg(value.name, declared.type_name, list(declared.shape or ()))


def _with_sizes(declared: Declaration | None, sizes: Mapping[str, int]) -> Declaration | None:
    if declared is None or declared.shape is None:
        return declared
    shape = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in declared.shape]
    return replace(declared, shape=tuple(shape))
