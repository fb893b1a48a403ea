#include "python/transaction.h"

#include <memory>

#include "kernels/tensor/overwriting.h"
#include "python/control.h"
#include "python/function.h"
#include "python/journal.h"
#include "python/run.h"

namespace msd {
namespace {

// A log that has grown beyond this is not kept for the next call.
constexpr size_t kMaxIdleBytes = 32 << 20;

// One call's journal, as its kernels see it.
struct UndoLog : MsdJournal {
  UndoLog()
      : MsdJournal{save_part}, address(Ref::steal(PyArray_SimpleNew(0, nullptr, NPY_UINT64))) {
    *static_cast<uint64_t *>(PyArray_DATA(address.array())) =
        reinterpret_cast<uintptr_t>(static_cast<MsdJournal *>(this));
  }

  static int save_part(MsdJournal *self, void *data, void *start, int64_t bytes) noexcept {
    auto &log = *static_cast<UndoLog *>(self);
    for (Journal::Array &array : log.arrays) {
      if (array.data != data || array.bytes == 0) continue;
      try {
        log.journal.save(array, start, bytes);
      } catch (const std::bad_alloc &) {
        return MSD_SAVED_NOTHING;
      }
      return array.is_saved() ? MSD_SAVED_ALL : MSD_SAVED_PART;
    }
    // It is a copy of the argument, which a failure just drops.
    return MSD_SAVED_ALL;
  }

  Ref address;
  Journal journal;
  std::vector<Journal::Array> arrays;
};

struct Update {
  Py_ssize_t output, input;
};

struct Transaction {
  Ref function;
  std::vector<Update> updates;
  // The arguments whose transposes the function takes.
  std::vector<size_t> transposed;
  Spare<UndoLog> idle;
};

struct TransactionObject {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Transaction transaction;
};

Transaction &transaction_of(PyObject *self) {
  return reinterpret_cast<TransactionObject *>(self)->transaction;
}

void copy_into(PyArrayObject *target, PyArrayObject *source) {
  const bool are_alike = PyArray_IS_C_CONTIGUOUS(target) && PyArray_IS_C_CONTIGUOUS(source) &&
                         PyArray_NBYTES(target) == PyArray_NBYTES(source) &&
                         is_same_dtype(PyArray_DESCR(target), PyArray_DESCR(source));
  if (are_alike) {
    std::memmove(PyArray_DATA(target), PyArray_DATA(source), PyArray_NBYTES(target));
  } else {
    require(PyArray_CopyInto(target, source) == 0);
  }
}

Ref run_logged(const Transaction &transaction, UndoLog &log, PyObject *const *values, size_t count,
               ControlObject *control) {
  Refs arguments(count + 1, log.address);
  for (size_t at = 0; at < count; at++) arguments[at] = Ref::borrow(values[at]);
  for (const size_t at : transaction.transposed) {
    if (at < count && PyArray_Check(values[at])) {
      arguments[at] = Ref::steal(PyArray_Transpose(arguments[at].array(), nullptr));
    }
  }
  normalize(arguments);
  Refs written;
  written.reserve(transaction.updates.size());
  for (const auto [output, input] : transaction.updates) {
    auto *array = static_cast<size_t>(input) < count && PyArray_Check(values[input])
                      ? reinterpret_cast<PyArrayObject *>(values[input])
                      : nullptr;
    if (!array || !PyArray_ISWRITEABLE(array)) {
      PyErr_SetString(PyExc_ValueError, "what is updated must be a writable array");
      throw PythonError();
    }
    log.arrays.push_back({PyArray_DATA(array), PyArray_NBYTES(array)});
    written.push_back(arguments[input]);
  }
  FunctionObject &function = *transaction.function.as<FunctionObject>();
  Match match = find_or_plan(function, arguments);
  Ref results = Run(function, control).finish(std::move(match), std::move(arguments), nullptr);
  for (size_t at = 0; at < written.size(); at++) {
    const auto [output, input] = transaction.updates[at];
    PyObject *result = PyList_GetItem(results.get(), output);
    require(result);
    PyObject *content = PyArray_Check(result) ? result : written[at].get();
    if (content != values[input]) {
      copy_into(reinterpret_cast<PyArrayObject *>(values[input]),
                reinterpret_cast<PyArrayObject *>(content));
    }
    PyList_SetItem(results.get(), output, Py_NewRef(Py_None));
  }
  return results;
}

Ref transact(Transaction &transaction, PyObject *const *values, size_t count,
             ControlObject *control) {
  auto log = transaction.idle.take();
  if (!log) log = std::make_unique<UndoLog>();
  log->journal.clear();
  log->arrays.clear();
  try {
    Ref results = run_logged(transaction, *log, values, count, control);
    if (log->journal.held_bytes() <= kMaxIdleBytes) transaction.idle.keep(std::move(log));
    return results;
  } catch (const PythonError &) {
    log->journal.roll_back();
    throw;
  } catch (const std::bad_alloc &) {
    log->journal.roll_back();
    throw;
  }
}

PyObject *call(PyObject *self, PyObject *const *values, size_t flagged_count, PyObject *keywords) {
  if (keywords) return PyErr_Format(PyExc_TypeError, "a Transaction takes no keywords");
  return entry_point([&] {
    return transact(transaction_of(self), values, PyVectorcall_NARGS(flagged_count), nullptr);
  });
}

PyObject *run(PyObject *self, PyObject *arguments) {
  return entry_point([&] {
    PyObject *values, *control;
    require(PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &values, &control));
    return transact(transaction_of(self), PySequence_Fast_ITEMS(values), PyTuple_GET_SIZE(values),
                    control_from(control));
  });
}

PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *) {
  return entry_point([&] {
    PyObject *function, *updates, *transposed;
    require(PyArg_ParseTuple(arguments, "O!OO", &function_type, &function, &updates, &transposed));
    Transaction transaction{Ref::borrow(function)};
    for (const Ref &pair : items_of(updates)) {
      Update &update = transaction.updates.emplace_back();
      require(PyArg_ParseTuple(pair.get(), "nn", &update.output, &update.input));
    }
    for (const Ref &position : items_of(transposed)) {
      transaction.transposed.push_back(PyLong_AsSize_t(position.get()));
      require(!PyErr_Occurred());
    }
    Ref self = Ref::steal(type->tp_alloc(type, 0));
    self.as<TransactionObject>()->vectorcall = call;
    new (&transaction_of(self.get())) Transaction(std::move(transaction));
    return self;
  });
}

void destroy(PyObject *self) {
  PyObject_GC_UnTrack(self);
  transaction_of(self).~Transaction();
  Py_TYPE(self)->tp_free(self);
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(transaction_of(self).function.get());
  return 0;
}

PyMethodDef methods[] = {{"run", run, METH_VARARGS, "run(arguments, control, /)"}, {}};

}  // namespace

PyTypeObject transaction_type = [] {
  PyTypeObject type =
      plain_type("ms_dispatch.native._native.Transaction", sizeof(TransactionObject),
                 "Runs a Function, and updates its arguments if that succeeds.");
  type.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(TransactionObject, vectorcall);
  type.tp_call = PyVectorcall_Call;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_traverse = traverse;
  type.tp_methods = methods;
  return type;
}();

}  // namespace msd
