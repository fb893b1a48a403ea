# An op's call.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ms_dispatch.dispatch._cxx cimport (
    Arguments, Fingerprint, FlatMap, Key, PyVectorcall_Call, PyVectorcall_NARGS, argument_code,
    pack_call, quick_call, set_vectorcall, vectorcallfunc,
)
from ms_dispatch.dispatch._lock cimport Lock


cdef enum:
    # A dispatcher that has met this many kinds of call starts afresh.
    MAX_ROUTES = 4096
    MAX_SHORTCUTS = 1024


cdef tuple as_tuple(Arguments items, Py_ssize_t count):
    return tuple([<object>items[index] for index in range(count)])


cdef object kind_of_items(object argument):
    """The codes and ranks in a list or tuple of ordinary arrays; None for anything else."""
    if type(argument) is not list and type(argument) is not tuple:
        return None
    cdef list kinds = []
    cdef unsigned code, kind, previous = 0
    for item in tuple(argument):  # Another thread may be changing a list.
        code = argument_code(<PyObject *>item)
        if not code:
            return None
        kind = code << 8 | (cnp.PyArray_NDIM(item) if cnp.PyArray_CheckExact(item) else 0)
        if kind != previous and kind not in kinds:
            kinds.append(kind)
        previous = kind
    return ("items", *kinds)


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
    cdef Lock lock  # of the tables, their owners and the generation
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

    def __call__(self, /, *arguments, **keywords):
        # Calls do not come this way, but `Callable` and mocks look for the name.
        return PyVectorcall_Call(self, arguments, keywords)

    def _forget(self):
        self.forget()

    cdef forget(self):
        # Freeing the old ones can run any code, so that comes last.
        cdef dict routes = {}
        cdef list shortcuts = []
        self.lock.lock()
        self.generation += 1
        self.table.clear()
        self.shortcut_table.clear()
        self.routes, routes = routes, self.routes
        self.shortcuts, shortcuts = shortcuts, self.shortcuts
        self.lock.unlock()

    cdef dispatch_slowly(self, Route route, Arguments arguments, size_t flags, PyObject *names):
        """Serves a call by its shortcut, or else by `route`, which is None until it is found."""
        cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
        cdef tuple keywords = () if names == NULL else <tuple>names
        cdef Shortcut shortcut = None
        self.lock.lock()
        cdef bint has_shortcuts = self.shortcut_table.size() > 0
        self.lock.unlock()
        if has_shortcuts:
            shortcut = self.find_shortcut(arguments, count, names)
        if shortcut is None:
            if route is None:
                route = self.find_route(arguments, count, keywords)
            if route.may_shortcut and route.elementwise.accept(arguments) == NULL:
                shortcut = self.make_shortcut(arguments, count, keywords)
        if shortcut is not None and shortcut.function is not None:
            if shortcut.only_borrows:
                return shortcut.call_borrowing(arguments)
            try:
                inputs = shortcut.gather(arguments)
            except OverflowError:
                pass  # The route has the words for a number that does not fit.
            else:
                return shortcut.call(items_of(inputs), arguments)
        if route is None:
            route = self.find_route(arguments, count, keywords)
        return follow_conditions(route, arguments, flags, names)

    cdef Shortcut find_shortcut(self, Arguments arguments, Py_ssize_t count, PyObject *names):
        cdef Fingerprint fingerprint
        if not fingerprint.take(arguments, count, names, current_scope_number()):
            return None
        self.lock.lock()
        cdef void *found = self.shortcut_table.find(fingerprint.key())
        if found == NULL and fingerprint.add_shapes():
            found = self.shortcut_table.find(fingerprint.key())
        cdef bint is_equal = found != NULL and fingerprint.equals((<Shortcut>found).words)
        cdef Shortcut shortcut = <Shortcut>found if is_equal else None
        self.lock.unlock()
        return shortcut

    cdef Shortcut make_shortcut(self, Arguments arguments, Py_ssize_t count, tuple names):
        cdef Scope scope = current_scope()
        cdef Fingerprint fingerprint
        if not fingerprint.take(arguments, count, <PyObject *>names, scope.number):
            return None
        self.lock.lock()
        cdef uint64_t generation = self.generation
        cdef bint is_full = len(self.shortcuts) >= MAX_SHORTCUTS
        self.lock.unlock()
        if is_full:
            self.forget()
            generation += 1
        keywords = dict(zip(names, as_tuple(arguments + count, len(names))))
        cdef Shortcut shortcut = self._shortcut(scope.places, as_tuple(arguments, count), keywords)
        if shortcut is None or (shortcut.depends_on_shapes and not fingerprint.add_shapes()):
            return shortcut
        self.lock.lock()
        try:
            if generation == self.generation:
                shortcut.words = fingerprint.words()
                self.shortcuts.append(shortcut)
                self.shortcut_table.set(fingerprint.key(), <void *>shortcut)
        finally:
            self.lock.unlock()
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
                argument = <object>arguments[index]
                kinds.append(kind_of_items(argument) or self._describe(argument))
            elif not fits and cnp.PyArray_CheckExact(<object>arguments[index]):
                kinds.append((code, cnp.PyArray_NDIM(<cnp.ndarray>arguments[index])))
            else:
                kinds.append(code)
        kind = tuple(kinds)
        self.lock.lock()
        cdef uint64_t generation = self.generation
        cdef dict routes = self.routes
        self.lock.unlock()
        cdef Route route = routes.get(kind)
        if route is None:
            keywords = dict(zip(names, as_tuple(arguments + count, len(names))))
            route = self._route(scope.places, as_tuple(arguments, count), keywords)
            if route is None:
                raise TypeError("_route must give a Route")
            if len(routes) >= MAX_ROUTES:
                self.forget()
            route = routes.setdefault(kind, route)
        if fits:
            key.second |= scope.number << 32
            self.remember(key, route, generation)
        return route

    cdef remember(self, Key key, Route route, uint64_t generation):
        self.lock.lock()
        try:
            # An answer from before a registration is good for its call, but for no later one.
            if generation == self.generation:
                self.table.set(key, <void *>route)
        finally:
            self.lock.unlock()


cdef object dispatch(PyObject *self, Arguments arguments, size_t flags, PyObject *names):
    cdef PyObject *known = <PyObject *>(<Dispatcher>self).keywords
    cdef Key key
    if not pack_call(arguments, PyVectorcall_NARGS(flags), names, known, &key):
        return (<Dispatcher>self).dispatch_slowly(None, arguments, flags, names)
    key.second |= current_scope_number() << 32
    (<Dispatcher>self).lock.lock()
    cdef void *found = (<Dispatcher>self).table.find(key)
    if found == NULL:
        (<Dispatcher>self).lock.unlock()
        return (<Dispatcher>self).dispatch_slowly(None, arguments, flags, names)
    # The kernel may remove itself, and with it the table's reference to this route.
    cdef Route route = <Route>found
    (<Dispatcher>self).lock.unlock()
    if route.is_plain:
        return quick_call(<PyObject *>route.call, arguments, flags, names)
    cdef PyObject *model = route.elementwise.accept(arguments) if route.when is None else NULL
    if model != NULL:
        return route.elementwise.run(arguments, model)
    return (<Dispatcher>self).dispatch_slowly(route, arguments, flags, names)


def enable_vectorcall(type cls not None):
    """Makes the instances of a subclass callable. Python 3.11 does not pass this on."""
    cdef vectorcallfunc *slot
    cdef object sample
    if issubclass(cls, Dispatcher):
        sample = Dispatcher.__new__(Dispatcher)
        slot = &(<Dispatcher>sample).vectorcall
    elif issubclass(cls, Forwarder):
        sample = Forwarder.__new__(Forwarder)
        slot = &(<Forwarder>sample).vectorcall
    else:
        raise TypeError("only a Dispatcher or a Forwarder has a vectorcall slot")
    set_vectorcall(cls, <char *>slot - <char *><PyObject *>sample)
    return cls
