# cython: auto_pickle=False
"""The hot paths: a registry's lookup and an op's call. All that is rare is left to Python."""

cimport cython
cimport numpy as cnp
from cpython.object cimport Py_EQ, PyObject, PyObject_RichCompareBool, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.vector cimport vector

from ms_dispatch.dispatch._cxx cimport (
    Arguments, Elementwise, Fingerprint, FlatMap, Key, MsdKernel, PyCFunction_NewEx,
    PyContextVar_Get, PyMethodDef, PyTuple_GET_ITEM, PyTuple_GET_SIZE, PyTupleObject,
    PyUnicode_CheckExact, PyVectorcall_NARGS, add_method, argument_code, fast_definition, mix,
    pack_call, quick_call, quick_hash, scalar_array, set_vectorcall, vectorcallfunc,
)

from contextvars import ContextVar

from ms_dispatch.errors import InputError, KernelError

cnp.import_array()

cdef enum:
    # A dispatcher that has met this many kinds of call starts afresh.
    MAX_ROUTES = 4096
    MAX_SHORTCUTS = 1024
    MAX_PACKED_ARGUMENTS = 8


cdef tuple as_tuple(Arguments items, Py_ssize_t count):
    return tuple([<object>items[index] for index in range(count)])


cdef inline Arguments items_of(tuple key) noexcept:
    return <Arguments>&(<PyTupleObject *>key).ob_item[0]


@cython.final
cdef class Bucket:
    """What one key of an Index holds."""

    cdef tuple key
    cdef tuple values
    cdef Bucket collision


cdef inline int hash_key(Arguments parts, Py_ssize_t count, Key *hashed) except -1:
    cdef uint64_t state = 0
    cdef Py_ssize_t index
    for index in range(count):
        state = mix(state, <uint64_t>quick_hash(parts[index]))
    hashed.first, hashed.second = state, 0
    return 0


cdef inline bint is_same_key(PyObject *key, Arguments parts, Py_ssize_t count) noexcept:
    cdef Py_ssize_t index
    for index in range(count):
        if PyTuple_GET_ITEM(key, index) != parts[index]:
            return False
    return True


cdef Bucket find_equal(Bucket bucket, Arguments parts, Py_ssize_t count):
    cdef Py_ssize_t index
    while bucket is not None:
        for index in range(count):
            if not PyObject_RichCompareBool(bucket.key[index], <object>parts[index], Py_EQ):
                break
        else:
            return bucket
        bucket = bucket.collision
    return None


@cython.no_gc_clear
cdef class Index:
    """Maps keys of a fixed length to tuples. Readers need no lock; writers must share one."""

    cdef FlatMap table
    cdef set buckets  # owns what the table points to
    cdef Py_ssize_t length
    cdef readonly str name
    cdef readonly tuple key_names

    def __cinit__(self):
        self.buckets = set()

    def __init__(self, str name, tuple key_names):
        if self.key_names is not None:
            raise TypeError("a registry is initialised once")
        self.name, self.key_names, self.length = name, key_names, len(key_names)

    def _store(self, tuple key not None, tuple values not None):
        """Makes `key` give `values`; none removes it."""
        if len(key) != self.length:
            raise self.wrong_key()
        cdef Key hashed
        hash_key(items_of(key), self.length, &hashed)
        cdef void *found = self.table.find(hashed)
        cdef Bucket first = None if found == NULL else <Bucket>found
        cdef Bucket bucket = find_equal(first, items_of(key), self.length)
        if bucket is None:
            if not values:
                return
            bucket = Bucket.__new__(Bucket)
            bucket.key, bucket.values, bucket.collision = key, values, first
            self.buckets.add(bucket)
            self.table.set(hashed, <void *>bucket)
        elif values:
            bucket.values = values
        else:
            self.unlink(hashed, first, bucket)

    cdef unlink(self, Key hashed, Bucket first, Bucket bucket):
        if first is not bucket:
            while first.collision is not bucket:
                first = first.collision
            first.collision = bucket.collision
        elif bucket.collision is None:
            self.table.erase(hashed)
        else:
            self.table.set(hashed, <void *>bucket.collision)
        self.buckets.discard(bucket)

    cdef wrong_key(self):
        names = ", ".join(self.key_names or ())
        return InputError(f"a key of registry {self.name!r} is ({names}), given by position")


cdef inline PyObject *find_identical(Index index, Arguments parts, Py_ssize_t count) except? NULL:
    """The values of the key that has these very objects for parts, borrowed, or else NULL."""
    cdef Key hashed
    hash_key(parts, count, &hashed)
    cdef void *first = index.table.find(hashed)
    if first != NULL and is_same_key(<PyObject *>(<Bucket>first).key, parts, count):
        return <PyObject *>(<Bucket>first).values
    return NULL


cdef tuple find_values(Index index, Arguments parts):
    cdef Key hashed
    hash_key(parts, index.length, &hashed)
    cdef void *first = index.table.find(hashed)
    if first == NULL:
        return ()
    if is_same_key(<PyObject *>(<Bucket>first).key, parts, index.length):
        return (<Bucket>first).values
    cdef Bucket bucket = find_equal(<Bucket>first, parts, index.length)
    return () if bucket is None else bucket.values


cdef object index_lookup(PyObject *self, Arguments parts, Py_ssize_t count, PyObject *names):
    if count != (<Index>self).length or (names != NULL and PyTuple_GET_SIZE(names)):
        raise (<Index>self).wrong_key()
    return find_values(<Index>self, parts)


cdef PyMethodDef index_lookup_definition = fast_definition(
    "lookup",
    index_lookup,
    "lookup($self, /, *key)\n--\n\nThe values registered under exactly this key, newest first.",
)
add_method(Index, &index_lookup_definition)


cdef uint64_t scope_count = 0


@cython.final
cdef class Scope:
    """An order of places. Routes are remembered by its number, so equal scopes should be shared."""

    cdef readonly tuple places
    cdef uint64_t number

    def __cinit__(self, tuple places not None):
        global scope_count
        scope_count += 1
        self.places, self.number = places, scope_count


cdef object scope_variable = ContextVar("ms_dispatch.scope")
cdef Scope default_scope = Scope(())
# Looking for a variable that is not set is the slowest case, and most programs never set it.
cdef bint has_entered_scope = False


def enter_scope(Scope scope not None):
    """Sets the scope of this thread or task, and returns what `leave_scope` needs."""
    global has_entered_scope
    has_entered_scope = True
    return scope_variable.set(scope)


def leave_scope(token):
    scope_variable.reset(token)


def set_default_scope(Scope scope not None):
    global default_scope
    default_scope = scope


cpdef Scope current_scope():
    return scope_variable.get(default_scope)


cdef inline uint64_t current_scope_number() except 0:
    cdef PyObject *scope = NULL
    if has_entered_scope:
        PyContextVar_Get(<PyObject *>scope_variable, NULL, &scope)
    if scope == NULL:
        return default_scope.number
    cdef uint64_t number = (<Scope>scope).number
    Py_DECREF(<object>scope)
    return number


@cython.final
cdef class Route:
    """What to do with one kind of call: `call` if `when` allows it, and else `otherwise`."""

    cdef object call
    cdef bint is_plain
    cdef bint may_shortcut
    cdef object when
    cdef Route otherwise
    cdef Elementwise elementwise
    cdef object result_type  # keeps alive what `elementwise` borrows

    def __cinit__(self, call, when=None, Route otherwise=None):
        if when is not None and otherwise is None:
            raise TypeError("a route with a condition needs another for when it fails")
        self.call, self.when, self.otherwise = call, when, otherwise
        self.is_plain = when is None

    def allow_shortcuts(self):
        """Has the dispatcher ask its `_shortcut` about each call, and remember the answers."""
        self.may_shortcut, self.is_plain = True, False

    def bind_elementwise(self, uintptr_t address, params, input_types, result_type, bint has_out):
        """Runs the MsdKernel at `address` in place of `call` where the shapes allow.

        The arrays that the route serves must be contiguous, aligned and of `input_types`,
        followed, with `has_out`, by one of `result_type`.
        """
        cdef cnp.dtype dtype
        if self.elementwise.is_bound() or not 0 < len(input_types) <= MAX_PACKED_ARGUMENTS:
            return
        for param in params:
            self.elementwise.add_param(param)
        for dtype in (*input_types, result_type):
            self.elementwise.add_operand(dtype.kind, dtype.itemsize)
        self.result_type, self.is_plain = result_type, False
        self.elementwise.bind(<const MsdKernel *>address, result_type, has_out, KernelError)


cdef object follow_conditions(Route route, Arguments arguments, size_t flags, PyObject *names):
    while route.when is not None:
        if quick_call(<PyObject *>route.when, arguments, flags, names):
            break
        route = route.otherwise
    cdef PyObject *model = route.elementwise.accept(arguments)
    if model != NULL:
        return route.elementwise.run(arguments, model)
    return quick_call(<PyObject *>route.call, arguments, flags, names)


@cython.final
cdef class Shortcut:
    """Serves the calls of one fingerprint by a compiled function that gives a list of results.

    Each of `sources` makes one of its arguments: a position among the call's, such a position
    with the dtype for a number, or an array. `out` is the position of that argument, or -1.
    With no function, the calls take their route. `kept` must hold, or else watch, the objects
    that the fingerprint knows by address.
    """

    cdef vector[uint64_t] words
    cdef object function, run, copy_out, kept
    cdef tuple sources
    cdef Py_ssize_t out
    cdef bint depends_on_shapes

    def __cinit__(
        self, function=None, sources=(), out=-1, copy_out=None, depends_on_shapes=False, kept=None
    ):
        self.function, self.sources, self.out = function, tuple(sources), out
        self.run = None if function is None else function.run
        self.copy_out, self.depends_on_shapes, self.kept = copy_out, depends_on_shapes, kept

    cdef tuple gather(self, Arguments arguments):
        cdef Py_ssize_t index
        cdef tuple inputs = PyTuple_New(len(self.sources))
        for index, source in enumerate(self.sources):
            if type(source) is int:
                source = <object>arguments[<Py_ssize_t>source]
            elif type(source) is tuple:
                position, dtype = <tuple>source
                source = scalar_array(arguments[<Py_ssize_t>position], dtype)
            Py_INCREF(source)
            PyTuple_SET_ITEM(inputs, index, source)
        return inputs

    cdef object call(self, tuple inputs, Arguments arguments):
        cdef list results
        if self.out < 0:
            results = quick_call(<PyObject *>self.function, items_of(inputs), len(inputs), NULL)
            return results[0] if len(results) == 1 else tuple(results)
        out = <object>arguments[self.out]
        results = self.run(inputs, None, out)
        if len(results) == 1 and results[0] is out:
            return out
        return self.copy_out(tuple(results), out)


cdef Index no_kernels = Index("no kernels", ("target", "precision", "layout"))


@cython.no_gc_clear
cdef class Dispatcher:
    """A callable that remembers a Route for each kind of call.

    A subclass gives `_route(places, arguments, keywords)`, whose answer may depend only on the
    places, the keywords' names and `_describe(argument)`. It must pass itself to
    `enable_vectorcall`, and call `_forget` when its answers change. For a route that allows
    them, `_shortcut` takes the same and gives a Shortcut, or None to be asked again.
    """

    cdef vectorcallfunc vectorcall
    cdef FlatMap table
    cdef dict routes  # owns what the table points to, and serves the calls that fit no Key
    cdef FlatMap shortcut_table
    cdef list shortcuts  # owns what that table points to
    cdef tuple keywords
    cdef uint64_t generation
    cdef Index kernels

    def __cinit__(self):
        self.vectorcall = dispatch
        self.routes, self.shortcuts = {}, []
        self.keywords = ()
        self.kernels = no_kernels

    def __init__(self, tuple keywords not None, Index kernels not None=no_kernels):
        """Calls that use only `keywords` are the quickest; `lookup` reads `kernels`."""
        if kernels.length != 3:
            raise TypeError("kernels are kept by target, precision and layout")
        self.keywords, self.kernels = keywords, kernels
        self.forget()

    def _forget(self):
        self.forget()

    cdef forget(self):
        # Freeing the old ones can run any code, so that comes last.
        fresh, old = ({}, []), (self.routes, self.shortcuts)
        self.generation += 1
        self.table.clear()
        self.shortcut_table.clear()
        self.routes, self.shortcuts = fresh
        del old

    cdef dispatch_slowly(self, Route route, Arguments arguments, size_t flags, PyObject *names):
        """Serves a call by its shortcut, or else by `route`, which is None until it is found."""
        cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
        cdef tuple keywords = () if names == NULL else <tuple>names
        cdef Shortcut shortcut = None
        if self.shortcuts:
            shortcut = self.find_shortcut(arguments, count, names)
        if shortcut is None:
            if route is None:
                route = self.find_route(arguments, count, keywords)
            if route.may_shortcut and route.elementwise.accept(arguments) == NULL:
                shortcut = self.make_shortcut(arguments, count, keywords)
        if shortcut is not None and shortcut.function is not None:
            try:
                inputs = shortcut.gather(arguments)
            except OverflowError:
                pass  # The route has the words for a number that does not fit.
            else:
                return shortcut.call(inputs, arguments)
        if route is None:
            route = self.find_route(arguments, count, keywords)
        return follow_conditions(route, arguments, flags, names)

    cdef Shortcut find_shortcut(self, Arguments arguments, Py_ssize_t count, PyObject *names):
        cdef Fingerprint fingerprint
        if not fingerprint.take(arguments, count, names, current_scope_number()):
            return None
        cdef void *found = self.shortcut_table.find(fingerprint.key())
        if found == NULL and fingerprint.add_shapes():
            found = self.shortcut_table.find(fingerprint.key())
        if found != NULL and fingerprint.equals((<Shortcut>found).words):
            return <Shortcut>found
        return None

    cdef Shortcut make_shortcut(self, Arguments arguments, Py_ssize_t count, tuple names):
        cdef Scope scope = current_scope()
        cdef Fingerprint fingerprint
        if not fingerprint.take(arguments, count, <PyObject *>names, scope.number):
            return None
        if len(self.shortcuts) >= MAX_SHORTCUTS:
            self.forget()
        cdef uint64_t generation = self.generation
        keywords = dict(zip(names, as_tuple(arguments + count, len(names))))
        cdef Shortcut shortcut = self._shortcut(scope.places, as_tuple(arguments, count), keywords)
        if shortcut is None or (shortcut.depends_on_shapes and not fingerprint.add_shapes()):
            return shortcut
        if generation == self.generation:
            shortcut.words = fingerprint.words()
            self.shortcuts.append(shortcut)
            self.shortcut_table.set(fingerprint.key(), <void *>shortcut)
        return shortcut

    cdef Route find_route(self, Arguments arguments, Py_ssize_t count, tuple names):
        cdef Py_ssize_t index, total = count + len(names)
        cdef Scope scope = current_scope()
        cdef Key key
        cdef PyObject *known = <PyObject *>self.keywords
        cdef bint fits = pack_call(arguments, count, <PyObject *>names, known, &key)
        cdef list kinds = [scope, names]
        for index in range(total):
            # Among unusual arguments the others' ranks matter too, so codes alone will not do.
            code = argument_code(arguments[index])
            if not code:
                kinds.append(self._describe(<object>arguments[index]))
            elif not fits and cnp.PyArray_CheckExact(<object>arguments[index]):
                kinds.append((code, cnp.PyArray_NDIM(<cnp.ndarray>arguments[index])))
            else:
                kinds.append(code)
        kind = tuple(kinds)
        cdef uint64_t generation = self.generation
        cdef Route route = self.routes.get(kind)
        if route is None:
            keywords = dict(zip(names, as_tuple(arguments + count, len(names))))
            route = self._route(scope.places, as_tuple(arguments, count), keywords)
            if route is None:
                raise TypeError("_route must give a Route")
            # An answer from before a registration is good for this call, but for no later one.
            route = self.remember(kind, route, generation)
        if fits and generation == self.generation:
            key.second |= scope.number << 32
            self.table.set(key, <void *>route)
        return route

    cdef Route remember(self, tuple kind, Route route, uint64_t generation):
        if len(self.routes) >= MAX_ROUTES:
            self.forget()
        routes = self.routes
        return routes.setdefault(kind, route) if generation == self.generation else route


cdef object dispatch(PyObject *self, Arguments arguments, size_t flags, PyObject *names):
    cdef PyObject *known = <PyObject *>(<Dispatcher>self).keywords
    cdef Key key
    cdef void *found = NULL
    if pack_call(arguments, PyVectorcall_NARGS(flags), names, known, &key):
        key.second |= current_scope_number() << 32
        found = (<Dispatcher>self).table.find(key)
    if found == NULL:
        return (<Dispatcher>self).dispatch_slowly(None, arguments, flags, names)
    # The kernel may remove itself, and with it the table's reference to this route.
    cdef Route route = <Route>found
    if route.is_plain:
        return quick_call(<PyObject *>route.call, arguments, flags, names)
    cdef PyObject *model = route.elementwise.accept(arguments) if route.when is None else NULL
    if model != NULL:
        return route.elementwise.run(arguments, model)
    return (<Dispatcher>self).dispatch_slowly(route, arguments, flags, names)


def enable_vectorcall(type cls not None):
    """Makes instances of a Dispatcher subclass callable. Python 3.11 does not pass this on."""
    if not issubclass(cls, Dispatcher):
        raise TypeError("only a Dispatcher has a vectorcall slot")
    cdef Dispatcher sample = Dispatcher.__new__(Dispatcher)
    set_vectorcall(cls, <char *>&sample.vectorcall - <char *><PyObject *>sample)
    return cls


cdef Index known_ops = None
cdef type op_class = None
cdef object lookup_slowly = None


cdef tuple lookup_equal(Arguments parts):
    op = <object>parts[0]
    if type(op) is str:
        op = (find_values(known_ops, parts) or (None,))[0]
    return find_values((<Dispatcher>op).kernels, parts + 1) if type(op) is op_class else ()


cdef object kernel_lookup(PyObject *module, Arguments parts, Py_ssize_t count, PyObject *names):
    cdef PyObject *op
    cdef PyObject *found
    if count == 4 and names == NULL:
        op = parts[0]
        if PyUnicode_CheckExact(op):
            found = find_identical(known_ops, parts, 1)
            op = op if found == NULL else PyTuple_GET_ITEM(found, 0)
        if op.ob_type == <PyTypeObject *>op_class:
            found = find_identical((<Dispatcher>op).kernels, parts + 1, 3)
            if found != NULL:
                return <object>found
        kernels = lookup_equal(parts)
        if kernels:
            return kernels
    return quick_call(<PyObject *>lookup_slowly, parts, count, names)


cdef PyMethodDef kernel_lookup_definition = fast_definition(
    "lookup",
    kernel_lookup,
    "lookup(op, target='cpu', precision='any', layout='any')\n--\n\n"
    "The kernels of an op, or of its name, registered at exactly this place, newest first.",
)


def make_lookup(Index ops not None, type cls not None, fallback):
    """`msd.lookup`: finds keys spelt as they are stored, and leaves the rest to `fallback`."""
    global known_ops, op_class, lookup_slowly
    if ops.length != 1 or not issubclass(cls, Dispatcher):
        raise TypeError("ops are Dispatchers, kept by name")
    known_ops, op_class, lookup_slowly = ops, cls, fallback
    return PyCFunction_NewEx(&kernel_lookup_definition, NULL, "ms_dispatch.dispatch")
