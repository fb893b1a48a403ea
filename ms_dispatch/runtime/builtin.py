"""The built-in runtime kernels. Others reach the registry through this module, so it is full."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ms_dispatch import errors, native
from ms_dispatch.graph import same
from ms_dispatch.program import NativeCall, ObjectSlot, Operand, Task, Tensor, tasks
from ms_dispatch.runtime.kernel import RuntimeKernel, RuntimeNode, size_of
from ms_dispatch.runtime.kernel import create as create
from ms_dispatch.runtime.kernel import kernels as kernels
from ms_dispatch.runtime.kernel import register as register


def _native(name: str) -> NativeCall:
    return NativeCall(native.builtin_kernel(name, native.levels()[-1]))


class _Mover(RuntimeKernel):
    def move(self, source: Operand, target: Operand) -> Task:
        """Two tensors must lie without gaps, and in the same order."""
        are_tensors = isinstance(source, Tensor) and isinstance(target, Tensor)
        action = _native("copy_memory") if are_tensors else tasks.Assign()
        return self.task(action, [source], [target])


@register("memcpy")
class Memcpy(_Mover):
    """Copies input 0 to the output; or to that row of it which an int64 input 1 names.

    With the attribute `pile` and no output, it appends its input to that pile. With an output
    too, it empties the pile into it.
    """

    def tasks(self) -> list[Task]:
        inputs, outputs = self.node.inputs, self.node.outputs
        pile = self.node.attributes.get("pile")
        if pile is not None:
            return [self.task(tasks.Collect(pile) if outputs else pile, inputs, outputs)]
        if len(inputs) == 2:
            return [self.task(_native("copy_to_row"), inputs, outputs)]
        return [self.move(inputs[0], outputs[0])]


@register("assign")
class Assign(_Mover):
    """Gives each output the value of the matching input, as if all at once.

    With the attribute `names` and no outputs, the inputs become a stream's state of those names.
    """

    def init(self, node: RuntimeNode) -> None:
        super().init(node)
        pairs = zip(node.inputs, node.outputs, strict=False)
        self._pairs = [(source, target) for source, target in pairs if not _is_at(source, target)]
        written = {_storage(target) for _, target in self._pairs}
        self._endangered = [source for source, _ in self._pairs if _storage(source) in written]
        self.workspace_sizes = [size_of(source) for source in self._endangered]

    def tasks(self) -> list[Task]:
        names: Sequence[str] = self.node.attributes.get("names", ())
        stores = [
            self.task(tasks.Store(name), [source])
            for name, source in zip(names, self.node.inputs, strict=False)
        ]
        saved = {
            source: _spare_for(source, workspace)
            for source, workspace in zip(self._endangered, self.workspaces, strict=True)
        }
        moves = [*saved.items(), *((saved.get(old, old), new) for old, new in self._pairs)]
        return stores + [self.move(source, target) for source, target in moves]


def _storage(operand: Operand) -> object:
    return operand.buffer if isinstance(operand, Tensor) else operand


def _is_at(source: Operand, target: Operand) -> bool:
    if isinstance(source, Tensor) and isinstance(target, Tensor):
        return source.buffer is target.buffer and same(source.offset, target.offset)
    return source is target


def _spare_for(source: Operand, workspace: Tensor) -> Operand:
    if isinstance(source, Tensor):
        return replace(source, buffer=workspace.buffer, offset=0)
    return source and ObjectSlot()


@register("cache_append")
class CacheAppend(RuntimeKernel):
    """Writes input 0 as the last positions of the cache that output 0 views.

    Input 1 may say where each sequence ends instead; zeros then follow, up to `zeros_end`. What
    starts among the `committed` positions is left in outputs 1 and 2, for `cache_commit`.
    """

    def tasks(self) -> list[Task]:
        params = self.node.attributes["committed"], self.node.attributes["zeros_end"]
        append = replace(_native("cache_append"), params=params)
        return [self.task(append, self.node.inputs, self.node.outputs)]


@register("cache_commit")
class CacheCommit(RuntimeKernel):
    """Ends a step: makes `lengths` the state called `name`, and writes what the appends left.

    That is two inputs, and one of `zeros_ends`, for each cache among the outputs. Only a stream
    has lengths: its first output holds them.
    """

    def tasks(self) -> list[Task]:
        attributes, caches, made = self.node.attributes, list(self.node.outputs), list[Task]()
        if "lengths" in attributes:
            kept = caches.pop(0)
            write = replace(_native("store_params"), params=tuple(attributes["lengths"]))
            made += self.task(write, (), [kept]), self.task(tasks.Store(attributes["name"]), [kept])
        if caches:
            commit = replace(_native("cache_commit"), params=tuple(attributes["zeros_ends"]))
            made.append(self.task(commit, self.node.inputs, caches))
        return made


@register("label_set")
class LabelSet(RuntimeKernel):
    """Places the attribute `label`."""

    def tasks(self) -> list[Task]:
        return [self.task(self.node.attributes["label"])]


@register("label_goto")
class LabelGoto(RuntimeKernel):
    """Jumps to the attribute `label`."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.Jump(self.node.attributes["label"]))]


@register("label_switch")
class LabelSwitch(RuntimeKernel):
    """Jumps to the one among the attribute `labels` that its input selects."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.Switch(tuple(self.node.attributes["labels"])), self.node.inputs)]


@register("next_trip")
class NextTrip(RuntimeKernel):
    """Adds 1 to a loop's counter, and tells whether that trip is made.

    Its inputs are the counter, the limit or None, and the condition. Its outputs are the counter
    and a bool.
    """

    def tasks(self) -> list[Task]:
        return [self.task(_native("next_trip"), self.node.inputs, self.node.outputs)]


@register("call")
class CallBody(RuntimeKernel):
    """Runs a Program under the attribute `continuation` on its inputs, for its outputs."""

    def tasks(self) -> list[Task]:
        call = tasks.Call(self.node.attributes["continuation"])
        return [self.task(call, self.node.inputs, self.node.outputs)]


@register("deferred")
class Defer(RuntimeKernel):
    """Leaves the rest of the run to a Program under the attribute `continuation`."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.Deferred(self.node.attributes["continuation"]), self.node.inputs)]


@register("scan_list")
class ScanList(RuntimeKernel):
    """Gathers a scan output of a called body, as the attribute `step` says.

    That is "new_list", "append_item" or "stack_items"; the last takes the other attributes.
    """

    def tasks(self) -> list[Task]:
        from ms_dispatch.runtime.python_kernels import call_of

        attributes = dict(self.node.attributes)
        call = call_of(attributes.pop("step"), **attributes)
        return [self.task(call, self.node.inputs, self.node.outputs)]


@register("fail")
class Fail(RuntimeKernel):
    """Stands for an ill-formed branch or body, and raises the attribute `error` if it has one."""

    def tasks(self) -> list[Task]:
        from ms_dispatch.runtime.python_kernels import call_of

        error = self.node.attributes.get("error")
        if error is None:
            return [self.task(_native("refuse_branch"))]
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        call = call_of("fail", error=kind.__name__, message=str(error))
        return [self.task(call, (), self.node.outputs)]


@register("stream_active")
class StreamActive(RuntimeKernel):
    """Waits for the streams that are active, and starts `count` of them."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.ActivateStreams(self.node.attributes["count"]))]


@register("stream_switch")
class StreamSwitch(RuntimeKernel):
    """Puts the tasks that follow on the attribute `stream`."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.SwitchStream(self.node.attributes["stream"]))]


@register("stream_send")
class StreamSend(RuntimeKernel):
    """Sends the attribute `event`."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.Send(self.node.attributes["event"]))]


@register("stream_recv")
class StreamReceive(RuntimeKernel):
    """Waits for the attribute `event`."""

    def tasks(self) -> list[Task]:
        return [self.task(tasks.Receive(self.node.attributes["event"]))]


@register("profiling")
class Profiling(RuntimeKernel):
    """Gives the attribute `task`, between two marks."""

    def tasks(self) -> list[Task]:
        subject = self.node.attributes["task"]
        return [self.task(tasks.Mark()), subject, self.task(tasks.Mark(subject))]
