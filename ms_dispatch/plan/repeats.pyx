# cython: auto_pickle=False, freethreading_compatible=True
"""Repeats the tasks of one of our lowerings for later nodes that would get the same.

Those are alike as `precedents` says, and have the same kernel, results and strides. They also have
the very constants that the lowering has looked at. Only the buffers and the names differ.
"""

cimport cython

from ms_dispatch.graph.nodes cimport Node, Value
from ms_dispatch.plan.precedents cimport describe_dims, is_compared, kind_of, looks_at
from ms_dispatch.program.tensors cimport Buffer, Tensor

from ms_dispatch.program import BufferKind, NativeCall, Provenance, Task

cdef object ARENA = BufferKind.ARENA, CONSTANT = BufferKind.CONSTANT


@cython.final
cdef class _Lowered:
    """What a lowering has made of its inputs."""

    cdef object choice
    cdef list inputs, tasks, results
    #: The positions of the inputs whose elements it depends on.
    cdef list looked_at
    #: The buffers that it has allocated.
    cdef list own

    cdef bint serves(self, list inputs) except -1:
        for at in self.looked_at:
            if (<Tensor>inputs[at]).buffer is not (<Tensor>self.inputs[at]).buffer:
                return False
        return True

    cdef bint find_own_buffers(self) except -1:
        """Tells whether all the others are inputs, or weights that any node may read."""
        cdef Buffer buffer
        cdef list operands = list(self.results)
        for task in self.tasks:
            if type(task.action) is not NativeCall:
                return False
            operands += task.inputs + task.outputs
        if not _are_plain_tensors(operands):
            return False
        given = {x.buffer for x in self.inputs if x is not None}
        self.own = []
        for buffer in {x.buffer: None for x in operands if x is not None}:
            if buffer in given:
                continue
            if buffer.kind is ARENA:
                self.own.append(buffer)
            elif buffer.kind is not CONSTANT or buffer.constant is None:
                return False
        return True

    cdef tuple repeat(self, Node node, list inputs, list tasks):
        cdef Buffer buffer
        cdef dict buffers = {buffer: Buffer(ARENA, buffer.size) for buffer in self.own}
        for at, x in enumerate(inputs):
            if x is not None:
                buffers[(<Tensor>self.inputs[at]).buffer] = (<Tensor>x).buffer
        for task in self.tasks:
            kernel, place, op, _, reason, source = task.provenance
            provenance = tuple.__new__(Provenance, (kernel, place, op, node.names, reason, source))
            reads, writes = _moved(task.inputs, buffers), _moved(task.outputs, buffers)
            hints = task.in_place, task.macs, task.looks_up
            tasks.append(Task(task.action, reads, writes, provenance, *hints))
        return _moved(self.results, buffers)


@cython.final
cdef class Repeater:
    """Serves one Program under construction."""

    cdef object _builder, _assumptions
    #: None for a kind whose tasks cannot be repeated.
    cdef dict _by_kind

    def __init__(self, builder):
        self._builder, self._assumptions, self._by_kind = builder, builder.inputs.assumptions, {}

    def lower(self, Node node not None, list inputs not None, emit):
        """The node's results. `emit(node, inputs)` lowers it, if its tasks are not known yet."""
        cdef _Lowered earlier
        kind = self._kind_of(node, inputs)
        if kind is None:
            return emit(node, inputs)
        earlier = self._by_kind.get(kind)
        if earlier is not None and earlier.serves(inputs):
            return earlier.repeat(node, inputs, self._builder.tasks)
        if kind in self._by_kind:
            return emit(node, inputs)
        return self._record(kind, node, inputs, emit)

    cdef tuple _kind_of(self, Node node, list inputs):
        cdef Tensor x
        cdef Value value
        cdef list kind = kind_of(node, self._assumptions), buffers = []
        if kind is None or not _are_plain_tensors(inputs):
            return None
        kind.append(id(node.choice))
        for value in node.outputs:
            if value is None or value.spec is None or value.spec.items is not None:
                return None
            kind.append(value.spec.dtype)
            describe_dims(value.spec.shape, kind)
        for x in inputs:
            if x is not None:
                buffers.append(x.buffer)
                kind += buffers.index(x.buffer), x.buffer.kind is ARENA, x.buffer.constant is None
                describe_dims((x.offset, x.buffer.size) + x.shape + x.strides, kind)
                if x.buffer in self._builder.unwritten:
                    return None
        return tuple(kind)

    cdef _record(self, kind, Node node, list inputs, emit):
        cdef _Lowered lowered = _Lowered.__new__(_Lowered)
        builder = self._builder
        start, consulted, looks = len(builder.tasks), builder.consulted, _looks(node, inputs)
        results = emit(node, inputs)
        # Holding the choice keeps its id its own.
        lowered.choice, lowered.inputs = node.choice, inputs
        lowered.tasks, lowered.results = builder.tasks[start:], list(results)
        later_looks = _looks(node, inputs)
        lowered.looked_at = [at for at in range(len(inputs)) if looks[at] != later_looks[at]]
        is_repeatable = builder.consulted == consulted and lowered.find_own_buffers()
        self._by_kind[kind] = lowered if is_repeatable else None
        return results


cdef list _looks(Node node, list inputs):
    cdef Tensor x
    cdef Value value
    return [
        None
        if x is None or x.buffer.constant is None or is_compared(value.spec)
        else looks_at(x.buffer.constant)
        for value, x in zip(node.inputs, inputs)
    ]


cdef bint _are_plain_tensors(list operands) except -1:
    for x in operands:
        if x is not None and not (isinstance(x, Tensor) and (<Tensor>x).items is None):
            return False
    return True


cdef tuple _moved(operands, dict buffers):
    cdef Tensor x
    return tuple([None if x is None else x.on(buffers.get(x.buffer, x.buffer)) for x in operands])
