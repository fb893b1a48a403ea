# The steps that find what a function reads, and check that it is as it was.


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
    MEMBER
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
    elif type(a) is range:
        return a.start == b.start and a.stop == b.stop and a.step == b.step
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


cpdef enum Order:
    C_DENSE
    C_STRIDED
    PERMUTED_DENSE
    PERMUTED_STRIDED
    # Elements repeat, as in sliding windows, other than along an axis that is broadcast.
    OVERLAPPING


cdef inline cnp.npy_intp step_of(cnp.ndarray array, int axis) noexcept:
    return abs(cnp.PyArray_STRIDE(array, axis)) if cnp.PyArray_DIM(array, axis) > 1 else 0


cpdef Order order_of(cnp.ndarray array) noexcept:
    """How its axes lie in memory, which NumPy passes on to what is computed from it."""
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        return C_DENSE
    cdef bint falls = True, is_dense = True
    cdef cnp.npy_intp step, inner, span
    cdef int axis, other
    for axis in range(cnp.PyArray_NDIM(array)):
        if cnp.PyArray_DIM(array, axis) == 1:
            continue
        step, span = step_of(array, axis), cnp.PyArray_ITEMSIZE(array)
        for other in range(cnp.PyArray_NDIM(array)):
            inner = step_of(array, other)
            if other != axis and inner <= step:
                span += inner * (cnp.PyArray_DIM(array, other) - 1)
            elif other > axis:
                falls = False
        if 0 < step < span:
            return OVERLAPPING
        falls = falls and step > 0
        is_dense = is_dense and cnp.PyArray_STRIDE(array, axis) == span
    return C_STRIDED if falls else PERMUTED_DENSE if is_dense else PERMUTED_STRIDED


cdef int64_t stride_rank(cnp.ndarray array, int axis, Order order) noexcept:
    """It compares with the other axes' as its stride does, and is 0 for one that makes no step."""
    cdef cnp.npy_intp step = step_of(array, axis)
    cdef int64_t rank = 0
    cdef int other
    if order == OVERLAPPING:
        # A slice with a step can change the order of such axes, so the very strides count.
        return step
    for other in range(cnp.PyArray_NDIM(array)):
        rank += 0 < step_of(array, other) <= step
    return rank


def stride_ranks(cnp.ndarray array):
    cdef Order order = order_of(array)
    return tuple([stride_rank(array, axis, order) for axis in range(cnp.PyArray_NDIM(array))])


cdef bint has_form(cnp.ndarray array, const int64_t *form) noexcept:
    """The form is: its Order, whether it is writable, its rank, sizes or -1, and stride ranks."""
    cdef int axis, rank = cnp.PyArray_NDIM(array)
    cdef Order order = order_of(array)
    if rank != form[2] or order != form[0]:
        return False
    for axis in range(rank):
        if form[3 + axis] >= 0 and cnp.PyArray_DIM(array, axis) != form[3 + axis]:
            return False
    if order != C_DENSE and order != C_STRIDED:
        for axis in range(rank):
            if stride_rank(array, axis, order) != form[3 + rank + axis]:
                return False
            if form[1] and not form[3 + rank + axis] and cnp.PyArray_DIM(array, axis) > 1:
                return False
    return not form[1] or (cnp.PyArray_ISWRITEABLE(array) and order != OVERLAPPING)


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
    elif code == MEMBER:
        return type_of_member(subject, guard.operand) == registers[guard.other]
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
