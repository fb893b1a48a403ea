# The kernels on maps. A map is a dict, whose numbers are NumPy's scalars so that they keep a type.

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libcpp.pair cimport pair


cdef extern from "<algorithm>" namespace "std":
    void sort_entries "std::sort"(pair[int64_t, size_t] *first, pair[int64_t, size_t] *last)


cdef extern from "numpy/arrayscalars.h":
    """
    #define NEW_FLOAT32() PyArrayScalar_New(Float)
    #define FLOAT32_IN(scalar) (&PyArrayScalar_VAL(scalar, Float))
    """
    # The usual type is spared NumPy's search for the dtype of a scalar.
    object new_float32 "NEW_FLOAT32"()
    float *float32_in "FLOAT32_IN"(object scalar)
    object PyArray_Scalar(void *data, cnp.dtype descr, PyObject *base)


cdef type FLOAT32 = np.float32, FLOAT64 = np.float64, INT64 = np.int64
cdef dict VALUE_DTYPES = {
    "tensor(float)": np.dtype(FLOAT32),
    "tensor(double)": np.dtype(FLOAT64),
    "tensor(int64)": np.dtype(INT64),
    "tensor(string)": np.dtype(object),
}


cdef inline bint read_integer(value, int64_t *integer) except -1:
    """Whether it is an int that fits."""
    cdef int overflows = 0
    if type(value) is not int:
        return False
    integer[0] = PyLong_AsLongLongAndOverflow(value, &overflows)
    return not overflows


cdef inline bint read_real(value, double *real) except -1:
    """Whether it is a number that a double holds exactly."""
    cdef int64_t integer
    if type(value) is FLOAT32:
        real[0] = float32_in(value)[0]
    elif type(value) is float or type(value) is FLOAT64:
        real[0] = value
    elif read_integer(value, &integer) and -(2**53) < integer < 2**53:
        real[0] = <double>integer
    else:
        return False
    return True


cdef inline object as_element(value, cnp.dtype dtype):
    """None where it takes more thought."""
    cdef int64_t integer
    cdef double real
    if dtype.type_num == cnp.NPY_OBJECT:
        return value if type(value) is str else None
    if dtype.type_num == cnp.NPY_INT64:
        return PyArray_Scalar(&integer, dtype, NULL) if read_integer(value, &integer) else None
    if not read_real(value, &real):
        return None
    if dtype.type_num == cnp.NPY_FLOAT64:
        return PyArray_Scalar(&real, dtype, NULL)
    single = new_float32()
    float32_in(single)[0] = <float>real
    return single


def convert_map(str key_type, str value_type, feed):
    """What a session makes of a dict that is fed for a map of ONNX's types."""
    dtype = VALUE_DTYPES.get(value_type)
    cdef bint has_strings = key_type == "string"
    cdef int64_t integer
    if type(feed) is not dict or dtype is None or not (has_strings or key_type == "int64"):
        return NotImplemented
    cdef dict converted = PyDict_Copy(feed)
    # Only values are replaced, which a dict allows while it is walked.
    for key, value in converted.items():
        element = as_element(value, dtype)
        is_key = type(key) is str if has_strings else read_integer(key, &integer)
        if element is None or not is_key:
            return NotImplemented
        converted[key] = element
    return converted


cdef cnp.ndarray blank_row(cnp.dtype dtype, Py_ssize_t width, str blank):
    """Zeros, or in a row of strings `blank`."""
    cdef cnp.npy_intp[2] shape = [1, width]
    row = cnp.PyArray_ZEROS(2, shape, dtype.type_num, 0)
    if dtype.type_num == cnp.NPY_OBJECT:
        row.fill(blank)
    return row


def vectorize(dict index, Py_ssize_t width, x):
    if type(x) is not dict or len(index) != width:
        return NotImplemented
    kind = type(next(iter(x.values()))) if x else FLOAT32
    if kind not in (FLOAT32, str, float, FLOAT64, INT64):
        return NotImplemented
    y = blank_row(np.dtype(object if kind is str else kind), width, "")
    cdef char *row = cnp.PyArray_BYTES(y)
    cdef Py_ssize_t column, size = cnp.PyArray_ITEMSIZE(y)
    for key, value in (<dict>x).items():
        if type(value) is not kind:
            return NotImplemented
        column = position_of(index, key)
        if column < 0:
            continue
        if kind is FLOAT32:
            (<float *>row)[column] = float32_in(value)[0]
        else:
            cnp.PyArray_SETITEM(y, row + column * size, value)
    return y


cdef list in_order_of_keys(dict x):
    """The values, or None unless the keys are integers."""
    cdef vector[pair[int64_t, size_t]] entries
    cdef list values = []
    cdef int64_t integer
    for key, value in x.items():
        if not read_integer(key, &integer):
            return None
        entries.push_back(pair[int64_t, size_t](integer, entries.size()))
        values.append(value)
    sort_entries(entries.data(), entries.data() + entries.size())
    return [values[entry.second] for entry in entries]


cdef inline bint cast_into(cnp.ndarray y, Py_ssize_t column, value) except -1:
    """Whether the value could be stored."""
    cdef double real
    if cnp.PyArray_TYPE(y) == cnp.NPY_OBJECT:
        if type(value) is not str and not read_real(value, &real):
            return False
        y[0, column] = value if type(value) is str else format(real, "f")
        return True
    if type(value) is str:
        try:
            real = float(value)
        except ValueError:
            return False
    elif not read_real(value, &real):
        return False
    if cnp.PyArray_TYPE(y) == cnp.NPY_FLOAT32:
        (<float *>cnp.PyArray_DATA(y))[column] = <float>real
    elif -(2.0**63) < real < 2.0**63:
        (<int64_t *>cnp.PyArray_DATA(y))[column] = <int64_t>real
    else:
        return False
    return True


def cast_dense_map(str dtype, x):
    cdef list values = in_order_of_keys(x) if type(x) is dict else None
    if values is None:
        return NotImplemented
    y = blank_row(np.dtype(dtype), len(values), "0")
    for column in range(len(values)):
        if not cast_into(y, column, values[column]):
            return NotImplemented
    return y


def cast_sparse_map(str dtype, Py_ssize_t width, x):
    if type(x) is not dict or width < 0:
        return NotImplemented
    cdef int64_t column
    y = blank_row(np.dtype(dtype), width, "0")
    for key, value in (<dict>x).items():
        if not read_integer(key, &column):
            return NotImplemented
        if 0 <= column < width and not cast_into(y, column, value):
            return NotImplemented
    return y


def zip_map(tuple labels, dict blank, x):
    """`blank` has the labels as its keys: a copy of it need neither grow nor hash them again."""
    if not has_type(x, cnp.NPY_FLOAT32) or cnp.PyArray_NDIM(x) != 2:
        return NotImplemented
    if cnp.PyArray_DIM(x, 1) != len(labels):
        return NotImplemented
    if not is_dense(x, cnp.NPY_FLOAT32):
        x = np.array(x, np.float32, order="C")
    cdef const float *score = <float *>cnp.PyArray_DATA(x)
    cdef list maps = []
    cdef dict scores
    for _ in range(cnp.PyArray_DIM(x, 0)):
        scores = PyDict_Copy(blank)
        for label in labels:
            scores[label] = score[0]
            score += 1
        maps.append(scores)
    return maps
