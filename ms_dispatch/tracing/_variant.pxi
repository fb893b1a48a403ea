# One compiled form of a function: its guards, its inputs, its run and its effects.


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
    cdef Lock lock  # of `idle`
    cdef list operands
    cdef vector[Guard] guards
    cdef vector[int64_t] numbers
    cdef vector[Py_ssize_t] inputs
    #: The registers of the arrays that a run writes to.
    cdef vector[Py_ssize_t] written
    cdef vector[Py_ssize_t] boxed
    cdef list boxes
    cdef list effects
    cdef vector[vector[Py_ssize_t]] effect_arguments
    cdef Py_ssize_t result
    cdef readonly object runner
    cdef public object forward
    cdef public object notes
    cdef readonly Py_ssize_t calls
    #: The call at which to ask again whether the plain function would be quicker.
    cdef public Py_ssize_t next_review
    #: Whether it may take a mean of nothing or the like, of which NumPy warns in any error state.
    cdef public bint has_statistics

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
            if code == ARRAY and numbers[1]:
                self.written.push_back(subject)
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
