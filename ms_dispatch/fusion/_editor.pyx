# cython: auto_pickle=False, freethreading_compatible=True
"""The graph that `editor` exports. One thread plans with it, so it has no lock."""

cimport cython

from ms_dispatch.graph.dims cimport same_shape
from ms_dispatch.graph.nodes cimport Node, Value

from ms_dispatch.opdef.rules import NeedsValue

#: Stands for the op in the key of a rewrite that looks at all nodes.
WHOLE_GRAPH = "graph"


cpdef bint is_fusable(Node node) except -1:
    return node is not None and node.choice is not None and node.choice.fusable


@cython.final
cdef class _Readers:
    """The nodes that read each value, in the order in which they came to."""

    #: Most values have one, which stands for itself. Several are the keys of a dict.
    cdef dict by_value

    def __init__(self):
        self.by_value = {}

    cdef add(self, Value value, Node reader):
        found = self.by_value.setdefault(value, reader)
        if type(found) is dict:
            (<dict>found)[reader] = None
        elif found is not reader:
            self.by_value[value] = {found: None, reader: None}

    cdef discard(self, Value value, Node reader):
        found = self.by_value.get(value)
        if type(found) is dict:
            (<dict>found).pop(reader, None)
        elif found is reader:
            del self.by_value[value]

    cdef Py_ssize_t count(self, value) except -1:
        found = self.by_value.get(value)
        return len(<dict>found) if type(found) is dict else found is not None

    cdef list of(self, value):
        found = self.by_value.get(value)
        return list(<dict>found) if type(found) is dict else [] if found is None else [found]

    cdef list pop(self, Value value):
        readers = self.of(value)
        self.by_value.pop(value, None)
        return readers


@cython.final
cdef class Editor:
    """A typed graph that knows who writes and who reads each value. It holds no dead node."""

    cdef readonly object source
    cdef readonly list outputs
    #: Where a rewrite may keep notes during one stage.
    cdef readonly dict memo
    cdef public object padding
    #: The ops of all the nodes that the graph has held.
    cdef readonly set ops
    cdef list _nodes, _also
    cdef dict _writers
    cdef _Readers _readers
    cdef set _wanted, _live
    #: Whether the source may hold nodes that have not been taken.
    cdef bint _has_added

    def __init__(self, source, nodes, outputs):
        self.source, self.memo, self.ops, self._also = source, {}, set(), []
        self.set_nodes(nodes, outputs)

    @property
    def nodes(self):
        """The nodes, in an order in which they can run."""
        return [node for node in self._nodes if node in self._live]

    def set_nodes(self, nodes, outputs=None):
        """Replaces all nodes by these, less the ones that no output needs."""
        if outputs is not None:
            self.outputs, self._wanted = list(outputs), set(outputs)
        self._nodes = list(nodes)
        self._writers, self._readers, self._live = {}, _Readers(), set()
        for node in reversed(self._nodes):
            if self._is_needed(node):
                self._link(node)

    def add(self, op, /, *inputs, **attributes):
        self._has_added = True
        return self.source.add(op, *inputs, **attributes)

    def constant(self, content, dtype=None):
        return self.source.constant(content, dtype)

    def producer(self, value, *ops):
        """The node that writes `value`, if it is fusable and of one of `ops` (default: any)."""
        return self._producer(value, ops)

    def builtin_writer(self, value, *ops):
        """As `producer`, but it may also be a node that only its NumPy reference runs."""
        cdef Node node = self._writers.get(value)
        if node is None or (node.choice and node.choice.overrides):
            return None
        return node if node.op in ops else None

    def sole_producer(self, value, *ops):
        """As `producer`, where one node alone reads `value`, and nothing its other outputs."""
        cdef Node node = self._producer(value, ops)
        if node is None:
            return None
        for output in node.outputs:
            if output is not None and self.uses(output) != (output is value):
                return None
        return node

    def consumers(self, value):
        """The nodes that read `value`, fusable or not."""
        return self._readers.of(value)

    def is_output(self, value):
        return value in self._wanted

    cpdef Py_ssize_t uses(self, value) except -1:
        """The number of nodes that read `value`, plus one if it leaves the graph."""
        return self._readers.count(value) + (value in self._wanted)

    def spec(self, Value value not None):
        """The spec of an input or output of a fusable node."""
        assert value.spec is not None
        return value.spec

    def scalar(self, Value value):
        """The number in a constant of one element, of any rank, and else None."""
        if value is None or value.spec is None or value.spec.constant is None:
            return None
        for dim in value.spec.constant.shape:
            if dim != 1:
                return None
        return value.spec.constant.array.item()

    def replace(self, old, new):
        """Also replaces the output of a later node, if the running rewrite succeeds."""
        self._also.append((old, new))

    def run(self, rewrites):
        """Offers each fusable node, in order, to the rewrites of its op until one takes it."""
        cdef Node node
        cdef list done = []
        self.memo.clear()
        for function in rewrites.get(WHOLE_GRAPH, ()):
            function(self, Node(WHOLE_GRAPH, [], []))
        for node in self._nodes:
            if node not in self._live:
                continue
            functions = rewrites.get(node.op)
            if functions and is_fusable(node):
                done += self._offer(node, functions)
            if node in self._live:
                done.append(node)
        self._nodes = done

    def fold(self):
        """Folds the nodes of constants that were kept for the rewrites to see."""
        for node in self._nodes:
            if node in self._live and _reads_only_constants(node):
                if values := self.source.fold(node):
                    self._commit(node, tuple(values))

    cdef Node _producer(self, value, tuple ops):
        cdef Node node = self._writers.get(value)
        if node is None or (ops and node.op not in ops):
            return None
        return node if is_fusable(node) else None

    cdef list _offer(self, Node node, functions):
        """The nodes that the first rewrite to succeed has added."""
        for function in functions:
            try:
                result = function(self, node)
            except NeedsValue:
                result = None
            added = self._commit(node, result)
            if added is not None:
                return added
        return []

    cdef list _commit(self, Node node, result):
        """Puts a rewrite's result in the place of the node's outputs. Gives the nodes it added."""
        cdef Node each
        cdef list added = self.source.take_nodes() if self._has_added else []
        cdef list also = self._also
        self._has_added, self._also = False, []
        if result is None:
            return None
        for each in added:
            if not is_fusable(each):
                return None
        results = result if isinstance(result, tuple) else (result,)
        pairs = [(old, new) for old, new in zip(node.outputs, results) if old and new] + also
        for old, new in pairs:
            _check_alike(node, old, new)
        replaced = [self._writers[old] for old, _ in pairs]
        for old, new in pairs:
            self._redirect(old, new)
        for each in added:
            self._link(each)
        names = self._prune(added + replaced)
        for each in added:
            each.names = names
        return added

    cdef _redirect(self, Value old, Value new):
        cdef Node reader
        new.name = new.name or old.name
        for reader in self._readers.pop(old):
            reader.inputs = [new if value is old else value for value in reader.inputs]
            self._readers.add(new, reader)
        if old in self._wanted:
            self.outputs = [new if value is old else value for value in self.outputs]
            self._wanted = set(self.outputs)

    cdef _link(self, Node node):
        self._live.add(node)
        self.ops.add(node.op)
        for value in node.outputs:
            if value is not None:
                self._writers[value] = node
        for value in node.inputs:
            if value is not None:
                self._readers.add(value, node)

    cdef bint _is_needed(self, Node node) except -1:
        for value in node.outputs:
            if value is not None and self.uses(value):
                return True
        return False

    cdef tuple _prune(self, list suspects):
        """Removes the suspects that are dead, and what only they needed. Gives their names."""
        cdef Node node
        cdef list dead = []
        while suspects:
            node = suspects.pop()
            if node not in self._live or self._is_needed(node):
                continue
            self._live.remove(node)
            dead.append(node)
            for value in node.outputs:
                if value is not None:
                    del self._writers[value]
            for value in node.inputs:
                self._readers.discard(value, node)
                if value in self._writers:
                    suspects.append(self._writers[value])
        return tuple({name: None for node in reversed(dead) for name in node.names})


cdef bint _reads_only_constants(Node node) except -1:
    cdef Value value
    for value in node.inputs:
        if value is not None and (value.spec is None or value.spec.constant is None):
            return False
    return True


cdef _check_alike(Node node, Value old, Value new):
    if old.spec is None or new.spec is None or old.spec.dtype != new.spec.dtype:
        raise AssertionError(f"{node} changed type")
    if not same_shape(old.spec.shape, new.spec.shape) and old.spec.shape != new.spec.shape:
        raise AssertionError(f"a rewrite of {node} gave {new.spec}, not {old.spec}")
