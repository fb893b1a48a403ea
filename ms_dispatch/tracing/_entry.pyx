# cython: auto_pickle=False, binding=False, boundscheck=False, wraparound=False
# cython: freethreading_compatible=True
"""The call of a captured function: checks guards, gathers inputs, runs, and applies the effects.

All of it works on numbered registers. The first two hold the call's arguments and keywords.
With no GIL, nothing is borrowed from the user's containers, and a public attribute that can be
replaced is reached through its property, which takes the object's lock.
"""

cimport cython
cimport numpy as cnp
from cpython.complex cimport PyComplex_ImagAsDouble, PyComplex_RealAsDouble
from cpython.dict cimport PyDict_Contains, PyDict_Next, PyDict_Size
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from cpython.long cimport PyLong_AsLongLong, PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.object cimport Py_EQ, Py_SIZE, PyObject, PyObject_GenericGetAttr
from cpython.object cimport PyObject_RichCompareBool
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF
from cpython.sequence cimport PySequence_Fast_GET_ITEM
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memset
from libcpp.vector cimport vector

from ms_dispatch.dispatch._lock cimport Lock, find_item, is_sole_reference, kHasGil

cdef extern from "Python.h":
    int PyContextVar_Get(PyObject *variable, PyObject *default, PyObject **value) except -1
    object PyObject_Vectorcall(object function, PyObject **values, size_t count, PyObject *names)
    bint PyFunction_Check(object candidate)
    PyObject *PyFunction_GET_CODE(object function)
    PyObject *PyFunction_GET_GLOBALS(object function)
    bint PyMethod_Check(object candidate)
    PyObject *PyMethod_GET_FUNCTION(object method)
    PyObject *PyMethod_GET_SELF(object method)

cdef extern from "numpy/arrayobject.h":
    object PyArray_GETITEM(cnp.ndarray array, const char *element)

cnp.import_array()


cpdef enum Code:
    # These put what they find into the register `other`, and miss if it is not there.
    ITEM
    INDEX
    ATTRIBUTE
    CLASS_ATTRIBUTE
    METHOD_FUNCTION
    METHOD_SELF
    NUMBERS
    LISTED
    RESULT
    # Where the subject is the operand, this skips as many steps as its number says.
    SKIP
    # These only check.
    NO_ITEM
    NO_ATTRIBUTE
    IS
    TYPE
    EQUAL
    LENGTH
    KEYS
    SAME
    DISTINCT
    BETWEEN
    ARRAY
    DTYPE
    SAME_SIZE
    APART
    FUNCTION


cdef struct Guard:
    Code code
    Py_ssize_t subject
    Py_ssize_t other
    PyObject *operand
    Py_ssize_t first_number


cdef object MISS = object()
cdef int64_t MAX_INTEGER = 0x3FFF_FFFF_FFFF_FFFF


cdef bint is_equal(object a, object b) except -1:
    """Floats are compared by their bits, so that 0.0 is not -0.0, and a NaN is itself."""
    cdef double[4] left, right
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    memset(left, 0, sizeof(left))
    memset(right, 0, sizeof(right))
    if PyFloat_Check(a):
        left[0], right[0] = PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b)
    elif type(a) is complex:
        left[0], left[1] = PyComplex_RealAsDouble(a), PyComplex_ImagAsDouble(a)
        right[0], right[1] = PyComplex_RealAsDouble(b), PyComplex_ImagAsDouble(b)
    elif cnp.PyArray_CheckScalar(a):
        cnp.PyArray_ScalarAsCtype(a, left)
        cnp.PyArray_ScalarAsCtype(b, right)
    else:
        return PyObject_RichCompareBool(a, b, Py_EQ)
    return memcmp(left, right, sizeof(left)) == 0


cdef bint has_keys(object mapping, tuple keys) except -1:
    cdef Py_ssize_t position = 0, count = 0
    cdef PyObject *key
    if PyDict_Size(mapping) != len(keys):
        return False
    if type(mapping) is not dict:
        return tuple(mapping) == keys
    if not kHasGil:
        mapping = (<dict>mapping).copy()
        if PyDict_Size(mapping) != len(keys):
            return False
    while PyDict_Next(mapping, &position, &key, NULL):
        if not is_equal(<object>key, keys[count]):
            return False
        count += 1
    return True


cdef inline bint has_dtype(object candidate, PyObject *dtype) noexcept:
    if not cnp.PyArray_CheckExact(candidate):
        return False
    cdef PyObject *own = <PyObject *>cnp.PyArray_DESCR(<cnp.ndarray>candidate)
    return own == dtype or cnp.PyArray_EquivTypes(<cnp.dtype>own, <cnp.dtype>dtype)


cdef bint has_form(cnp.ndarray array, const int64_t *form) noexcept:
    """The form is: whether it is C-contiguous, whether writable, its rank, and sizes or -1."""
    cdef int axis
    if cnp.PyArray_NDIM(array) != form[2] or cnp.PyArray_IS_C_CONTIGUOUS(array) != form[0]:
        return False
    for axis in range(form[2]):
        if form[3 + axis] >= 0 and cnp.PyArray_DIM(array, axis) != form[3 + axis]:
            return False
    return not form[1] or (cnp.PyArray_ISWRITEABLE(array) and (form[0] or is_one_to_one(array)))


cdef bint is_one_to_one(cnp.ndarray array) noexcept:
    """Whether each axis steps over all that the axes of smaller strides span."""
    cdef int axis, other
    cdef cnp.npy_intp span, stride, inner
    for axis in range(cnp.PyArray_NDIM(array)):
        span, stride = cnp.PyArray_ITEMSIZE(array), abs(cnp.PyArray_STRIDE(array, axis))
        for other in range(cnp.PyArray_NDIM(array)):
            inner = abs(cnp.PyArray_STRIDE(array, other))
            if other != axis and inner <= stride:
                span += inner * (cnp.PyArray_DIM(array, other) - 1)
        if cnp.PyArray_DIM(array, axis) > 1 and stride < span:
            return False
    return True


cdef (char *, char *) extent(cnp.ndarray array) noexcept:
    cdef char *low = cnp.PyArray_BYTES(array)
    cdef char *high = low + cnp.PyArray_ITEMSIZE(array)
    cdef cnp.npy_intp reach
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        if cnp.PyArray_DIM(array, axis) == 0:
            return low, low
        reach = cnp.PyArray_STRIDE(array, axis) * (cnp.PyArray_DIM(array, axis) - 1)
        if reach < 0:
            low += reach
        else:
            high += reach
    return low, high


cdef bint is_apart(cnp.ndarray array, PyObject **registers, const int64_t *others) noexcept:
    """`others` is a count, and so many registers that hold arrays."""
    cdef char *low
    cdef char *high
    cdef char *other_low
    cdef char *other_high
    cdef int64_t at
    low, high = extent(array)
    for at in range(others[0]):
        other_low, other_high = extent(<cnp.ndarray>registers[others[1 + at]])
        if other_low < high and low < other_high:
            return False
    return True


cdef inline object attribute_of(object holder, object name, bint is_class):
    try:
        return getattr(holder, name) if is_class else PyObject_GenericGetAttr(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return MISS


cdef object as_vector(list numbers, PyObject *cls):
    """The items as float64 or int64, provided that all are of that very type, and fit 63 bits."""
    if not kHasGil:
        numbers = numbers.copy()
    cdef cnp.npy_intp at, count = len(numbers)
    cdef bint is_float = issubclass(<object>cls, float)
    cdef cnp.ndarray result = cnp.PyArray_SimpleNew(
        1, &count, cnp.NPY_FLOAT64 if is_float else cnp.NPY_INT64
    )
    cdef double *floats = <double *>cnp.PyArray_DATA(result)
    cdef int64_t *integers = <int64_t *>cnp.PyArray_DATA(result)
    cdef int overflow = 0
    for at in range(count):
        number = numbers[at]
        if <PyObject *>(<PyObject *>number).ob_type != cls:
            return MISS
        if is_float:
            floats[at] = PyFloat_AS_DOUBLE(number)
        else:
            integers[at] = PyLong_AsLongLongAndOverflow(number, &overflow)
            if overflow or not -MAX_INTEGER <= integers[at] <= MAX_INTEGER:
                return MISS
    return result


cdef inline object find(const Guard *guard, object subject):
    cdef PyObject *found = NULL
    cdef Py_ssize_t index
    if guard.code == ITEM:
        found = find_item(subject, <object>guard.operand)
        if found != NULL:
            item = <object>found
            Py_DECREF(item)
            return item
    elif guard.code == INDEX and not kHasGil and isinstance(subject, list):
        try:
            return list.__getitem__(subject, <object>guard.operand)
        except IndexError:
            pass
    elif guard.code == INDEX:
        index = PyLong_AsLongLong(<object>guard.operand)
        index += Py_SIZE(subject) if index < 0 else 0
        if 0 <= index < Py_SIZE(subject):
            found = PySequence_Fast_GET_ITEM(subject, index)
    elif guard.code == ATTRIBUTE or guard.code == CLASS_ATTRIBUTE:
        return attribute_of(subject, <object>guard.operand, guard.code == CLASS_ATTRIBUTE)
    elif guard.code == RESULT:
        return subject()
    elif guard.code == LISTED:
        return list(subject)
    elif guard.code == NUMBERS:
        return as_vector(<list>subject, guard.operand)
    elif PyMethod_Check(subject):
        is_self = guard.code == METHOD_SELF
        found = PyMethod_GET_SELF(subject) if is_self else PyMethod_GET_FUNCTION(subject)
    return MISS if found == NULL else <object>found


cdef inline bint holds(
    const Guard *guard, object subject, PyObject **registers, const int64_t *numbers
) except -1:
    cdef int overflow = 0
    cdef int64_t number
    cdef Code code = guard.code
    if code == IS:
        return <PyObject *>subject == guard.operand
    elif code == TYPE:
        return <PyObject *>(<PyObject *>subject).ob_type == guard.operand
    elif code == ARRAY:
        return has_dtype(subject, guard.operand) and has_form(<cnp.ndarray>subject, numbers)
    elif code == DTYPE:
        return has_dtype(subject, guard.operand)
    elif code == EQUAL:
        return is_equal(subject, <object>guard.operand)
    elif code == LENGTH:
        return Py_SIZE(subject) == numbers[0]
    elif code == KEYS:
        return has_keys(subject, <tuple>guard.operand)
    elif code == NO_ITEM:
        return not PyDict_Contains(subject, <object>guard.operand)
    elif code == NO_ATTRIBUTE:
        return attribute_of(subject, <object>guard.operand, False) is MISS
    elif code == SAME or code == DISTINCT:
        return (<PyObject *>subject == registers[guard.other]) == (code == SAME)
    elif code == BETWEEN:
        if not PyLong_CheckExact(subject):
            return False
        number = PyLong_AsLongLongAndOverflow(subject, &overflow)
        return not overflow and numbers[0] <= number <= numbers[1]
    elif code == SAME_SIZE:
        number = cnp.PyArray_DIM(<cnp.ndarray>registers[guard.other], numbers[1])
        return cnp.PyArray_DIM(<cnp.ndarray>subject, numbers[0]) == number
    elif code == APART:
        return is_apart(<cnp.ndarray>subject, registers, numbers)
    return (
        PyFunction_Check(subject)
        and PyFunction_GET_CODE(subject) == guard.operand
        and PyFunction_GET_GLOBALS(subject) == registers[guard.other]
    )


cdef object call(object function, PyObject **registers, const vector[Py_ssize_t] &positions):
    cdef PyObject *few[16]
    cdef vector[PyObject *] many
    cdef PyObject **values = few
    cdef size_t at
    if positions.size() > 16:
        many.resize(positions.size())
        values = many.data()
    for at in range(positions.size()):
        values[at] = registers[positions[at]]
    return PyObject_Vectorcall(function, values, positions.size(), NULL)


@cython.final
cdef class Registers:
    """Those of one call. It borrows a Variant's constants, and holds what the call puts in it."""

    cdef vector[PyObject *] items
    cdef vector[PyObject *] held

    cdef inline int put(self, Py_ssize_t at, object content) except -1:
        self.held.push_back(<PyObject *>content)
        Py_INCREF(content)
        self.items[at] = <PyObject *>content
        return 0

    cdef inline int append(self, object content) except -1:
        self.items.push_back(NULL)
        return self.put(self.items.size() - 1, content)

    cdef void release(self) noexcept:
        cdef size_t at
        for at in range(self.held.size()):
            Py_XDECREF(self.held[at])
        self.held.clear()

    def __dealloc__(self):
        self.release()


@cython.final
cdef class Variant:
    """Serves the calls that pass its guards: by a compiled segment, or else by `forward`.

    `registers` is how they start. `guards` are (code, subject, other, operand, numbers). `inputs`
    are (register, dtype of a number or None), and `effects` are (function, registers); the outputs
    and then the effects' results are appended to the registers.
    """

    cdef list registers
    #: Those of the latest call, for the next.
    cdef Registers idle
    cdef Lock lock  # of `idle` and `calls`
    cdef list operands
    cdef vector[Guard] guards
    cdef vector[int64_t] numbers
    cdef vector[Py_ssize_t] inputs
    cdef vector[Py_ssize_t] boxed
    cdef list boxes
    cdef list effects
    cdef vector[vector[Py_ssize_t]] effect_arguments
    cdef Py_ssize_t result
    cdef readonly object runner
    cdef public object forward
    cdef public object notes
    cdef readonly Py_ssize_t calls

    def __init__(self, registers, guards, inputs=(), runner=None, effects=(), result=0):
        self.registers, self.operands, self.boxes, self.effects = list(registers), [], [], []
        self.runner, self.result = runner, result
        for code, subject, other, operand, numbers in guards:
            self.operands.append(operand)
            self.guards.push_back(
                Guard(code, subject, other, <PyObject *>operand, self.numbers.size())
            )
            for number in numbers:
                self.numbers.push_back(number)
        for register, dtype in inputs:
            if dtype is None:
                self.inputs.push_back(register)
            else:
                self.inputs.push_back(len(self.registers) + self.boxed.size())
                self.boxed.push_back(register)
                self.boxes.append(cnp.PyArray_SimpleNew(0, NULL, dtype.num))
        for function, arguments in effects:
            self.effects.append(function)
            self.effect_arguments.push_back(arguments)

    cdef Registers match(self, tuple arguments, dict keywords):
        """The registers, or None where a guard fails."""
        cdef const Guard *guard
        cdef size_t at
        self.lock.lock()
        cdef Registers registers = self.idle
        self.idle = None
        self.lock.unlock()
        if registers is None:
            registers = Registers.__new__(Registers)
            for constant in self.registers:
                registers.items.push_back(<PyObject *>constant)
        cdef PyObject **items = registers.items.data()
        items[0], items[1] = <PyObject *>arguments, <PyObject *>keywords
        at = 0
        while at < self.guards.size():
            guard = &self.guards[at]
            at += 1
            if guard.code <= RESULT:
                found = find(guard, <object>items[guard.subject])
                if found is MISS:
                    break
                registers.put(guard.other, found)
            elif guard.code == SKIP:
                at += self.numbers[guard.first_number] * (items[guard.subject] == guard.operand)
            elif not holds(
                guard, <object>items[guard.subject], items, self.numbers.data() + guard.first_number
            ):
                break
        else:
            return registers
        self.put_back(registers)
        return None

    cdef void put_back(self, Registers registers) noexcept:
        registers.release()
        registers.items.resize(len(self.registers))
        self.lock.lock()
        if self.idle is None:
            self.idle = registers
        self.lock.unlock()

    cdef object box(self, Py_ssize_t at, object number):
        """The number as a 0-d array: the same one each time, unless a run still has it."""
        cdef bint is_free = kHasGil and is_sole_reference(PySequence_Fast_GET_ITEM(self.boxes, at))
        cdef cnp.ndarray array = <cnp.ndarray>self.boxes[at]
        if not is_free:
            array = cnp.PyArray_SimpleNew(0, NULL, cnp.PyArray_TYPE(array))
        cdef void *element = cnp.PyArray_DATA(array)
        if PyFloat_Check(number):
            (<double *>element)[0] = PyFloat_AS_DOUBLE(number)
        elif PyLong_CheckExact(number):
            (<int64_t *>element)[0] = PyLong_AsLongLong(number)
        else:
            array[()] = number
        return array

    cdef list run(self, Registers registers):
        """The segment's outputs. Its numbers are boxed in registers of their own meanwhile."""
        cdef size_t at
        for at in range(self.boxed.size()):
            registers.append(self.box(at, <object>registers.items[self.boxed[at]]))
        outputs = call(self.runner.call, registers.items.data(), self.inputs)
        registers.items.resize(len(self.registers))
        return outputs

    cdef object commit(self, Registers registers, list outputs):
        cdef size_t at
        for output in outputs:
            registers.append(output)
        for at in range(self.effect_arguments.size()):
            done = call(self.effects[at], registers.items.data(), self.effect_arguments[at])
            registers.append(done)
        result = <object>registers.items[self.result]
        self.put_back(registers)
        return result


def numpy_scalar(cnp.ndarray array not None):
    return cnp.PyArray_ToScalar(cnp.PyArray_DATA(array), array)


def python_scalar(cnp.ndarray array not None):
    return PyArray_GETITEM(array, cnp.PyArray_BYTES(array))


def make_tuple(*items):
    return items


cdef object error_state = None
cdef object quiet_state = MISS
cdef Lock quiet_lock


def watch_error_state(variable):
    """Names the context variable that np.errstate sets."""
    global error_state
    error_state = variable


cdef class Entry:
    """Tries the `_variants` in order. All that is rare is left to a subclass's methods."""

    cdef public tuple _variants
    #: Where set, it takes the calls that no variant serves.
    cdef public object _forward
    cdef public Variant _latest
    cdef object __weakref__

    def __cinit__(self):
        self._variants = ()

    def __call__(self, /, *arguments, **keywords):
        cdef Variant variant
        cdef Registers registers
        for variant in self._variants if kHasGil else <tuple>(<object>self)._variants:
            registers = variant.match(arguments, keywords)
            if registers is not None:
                break
        else:
            forward = self._forward if kHasGil else (<object>self)._forward
            if forward is not None:
                return forward(*arguments, **keywords)
            variant = self._compile(arguments, keywords)
            registers = None if variant is None else variant.match(arguments, keywords)
            if registers is None:
                return self._function(*arguments, **keywords)
        variant.lock.lock()
        variant.calls += 1
        variant.lock.unlock()
        if kHasGil:
            self._latest, forward = variant, variant.forward
        else:
            (<object>self)._latest, forward = variant, (<object>variant).forward
        if forward is not None:
            variant.put_back(registers)
            return forward(*arguments, **keywords)
        if variant.runner is None:
            return variant.commit(registers, [])
        if not self.is_quiet():
            return self._function(*arguments, **keywords)
        try:
            outputs = variant.run(registers)
        except Exception as error:
            failure = error
        else:
            return variant.commit(registers, outputs)
        variant.put_back(registers)
        return self._recover(variant, failure, arguments, keywords)

    cdef bint is_quiet(self) except -1:
        """Whether NumPy would at most warn of floating-point errors."""
        global quiet_state
        cdef PyObject *found = NULL
        if error_state is None:
            return self._ignores_errors()
        PyContextVar_Get(<PyObject *>error_state, NULL, &found)
        state = <object>found if found != NULL else None
        Py_XDECREF(found)
        quiet_lock.lock()
        cdef bint is_known = state is quiet_state
        quiet_lock.unlock()
        if not is_known:
            if not self._ignores_errors():
                return False
            quiet_lock.lock()
            quiet_state, state = state, quiet_state
            quiet_lock.unlock()
        return True
