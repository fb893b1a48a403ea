# A registry's hot table.

cimport cython
from cpython.object cimport Py_EQ, PyObject, PyObject_RichCompareBool
from libc.stdint cimport uint64_t

from ms_dispatch.dispatch._cxx cimport (
    Arguments, FlatMap, Key, PyMethodDef, PyTuple_GET_ITEM, PyTuple_GET_SIZE, PyTupleObject,
    add_method, fast_definition, mix, quick_hash,
)
from ms_dispatch.dispatch._lock cimport Lock

from ms_dispatch.errors import InputError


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


cdef Bucket find_equal(Index owner, Bucket bucket, Arguments parts):
    cdef Py_ssize_t index
    while bucket is not None:
        for index in range(owner.length):
            if not PyObject_RichCompareBool(bucket.key[index], <object>parts[index], Py_EQ):
                break
        else:
            return bucket
        owner.lock.lock()
        collision = bucket.collision
        owner.lock.unlock()
        bucket = collision
        del collision
    return None


@cython.no_gc_clear
cdef class Index:
    """Maps keys of a fixed length to tuples. Readers need no lock; writers must share one."""

    cdef Lock lock  # between a writer and the readers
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
        # TSan cannot see the lock that writers share, which is Python's.
        self.lock.lock()
        cdef void *found = self.table.find(hashed)
        self.lock.unlock()
        cdef Bucket first = None if found == NULL else <Bucket>found
        cdef Bucket bucket = find_equal(self, first, items_of(key))
        if bucket is None:
            if not values:
                return
            bucket = Bucket.__new__(Bucket)
            bucket.key, bucket.values, bucket.collision = key, values, first
            self.buckets.add(bucket)
            self.put_first(hashed, bucket)
        elif values:
            self.lock.lock()
            bucket.values, values = values, bucket.values
            self.lock.unlock()
        else:
            self.unlink(hashed, first, bucket)

    cdef unlink(self, Key hashed, Bucket first, Bucket bucket):
        if first is not bucket:
            while first.collision is not bucket:
                first = first.collision
            self.lock.lock()
            first.collision = bucket.collision
            self.lock.unlock()
        else:
            self.put_first(hashed, bucket.collision)
        self.buckets.discard(bucket)

    cdef put_first(self, Key hashed, Bucket bucket):
        self.lock.lock()
        try:
            if bucket is None:
                self.table.erase(hashed)
            else:
                self.table.set(hashed, <void *>bucket)
        finally:
            self.lock.unlock()

    cdef wrong_key(self):
        names = ", ".join(self.key_names or ())
        return InputError(f"a key of registry {self.name!r} is ({names}), given by position")


cdef inline PyObject *find_identical(Index index, Arguments parts, Py_ssize_t count) except? NULL:
    """The values of the key that has these very objects for parts, borrowed, or else NULL.

    Only a GIL keeps them alive for the caller.
    """
    cdef Key hashed
    hash_key(parts, count, &hashed)
    cdef void *first = index.table.find(hashed)
    if first != NULL and is_same_key(<PyObject *>(<Bucket>first).key, parts, count):
        return <PyObject *>(<Bucket>first).values
    return NULL


cdef tuple find_values(Index index, Arguments parts):
    cdef Key hashed
    hash_key(parts, index.length, &hashed)
    cdef tuple values
    cdef Bucket bucket
    index.lock.lock()
    cdef void *first = index.table.find(hashed)
    if first == NULL:
        values = ()
    elif is_same_key(<PyObject *>(<Bucket>first).key, parts, index.length):
        values = (<Bucket>first).values
    else:
        bucket = <Bucket>first
        index.lock.unlock()
        bucket = find_equal(index, bucket, parts)
        index.lock.lock()
        values = () if bucket is None else bucket.values
    index.lock.unlock()
    return values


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
