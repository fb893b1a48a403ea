#include "python/transaction.h"

#include <memory>

#include "kernels/tensor/overwriting.h"
#include "python/control.h"
#include "python/function.h"
#include "python/journal.h"
#include "python/run.h"
#include "python/types.h"
#include "python/write_back.h"

namespace msd {
namespace {

// One call's journals, as its kernels see them.
struct UndoLog : MsdJournal {
  UndoLog()
      : MsdJournal{save_part}, address(Ref::steal(PyArray_SimpleNew(0, nullptr, NPY_UINT64))) {
    *static_cast<uint64_t *>(PyArray_DATA(address.array())) =
        reinterpret_cast<uintptr_t>(static_cast<MsdJournal *>(this));
  }

  static int save_part(MsdJournal *self, void *data, void *start, int64_t bytes) noexcept {
    for (Journal &journal : static_cast<UndoLog *>(self)->journals) {
      if (journal.data() != data || journal.is_complete()) continue;
      const int64_t offset = static_cast<char *>(start) - journal.data();
      try {
        journal.save(offset / journal.item_size(), bytes / journal.item_size());
      } catch (const std::bad_alloc &) {
        return MSD_SAVED_NOTHING;
      }
      return journal.is_complete() ? MSD_SAVED_ALL : MSD_SAVED_PART;
    }
    // It may be a copy of the argument, which a failure just drops.
    return MSD_SAVED_ALL;
  }

  Ref address;
  // One of each for each update.
  std::vector<Journal> journals;
  std::vector<WorkingCopy> copies;
};

// As `Coverage` in ms_dispatch/graph/traced.py.
enum Coverage : int { kAll, kStored, kMasked };

struct Update {
  Py_ssize_t output, input;
  Coverage coverage;
};

struct Transaction {
  Ref function;
  std::vector<Update> updates;
  // The arguments whose transposes the function takes.
  std::vector<size_t> transposed;
  Spare<UndoLog> idle;
};

using Object = Callable<Transaction>;

PyArrayObject *updated_array(const Update &update, PyObject *const *values, size_t count) {
  if (static_cast<size_t>(update.input) < count && PyArray_Check(values[update.input])) {
    PyArrayObject *array = as_array(values[update.input]);
    if (PyArray_ISWRITEABLE(array)) return array;
  }
  PyErr_SetString(PyExc_ValueError, "what is updated must be a writable array");
  throw PythonError();
}

// Whether the Program's stores go right into the input.
bool is_in_place(const Update &update, const Executable &executable) {
  if (static_cast<size_t>(update.output) >= executable.results.size()) return false;
  const int32_t slot = executable.operands[executable.results[update.output]].object_slot;
  return slot != kNone && executable.object_slot_contents[slot] == Py_True;
}

// What a run gets for an argument that it updates.
struct Written {
  Ref array;
  bool is_working_copy;
};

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
  FunctionObject &function = *transaction.function.as<FunctionObject>();
  Match match = find_or_plan(function, arguments);
  const Executable &executable = match.executable.as<ExecutableObject>()->executable;
  std::vector<Written> written;
  written.reserve(transaction.updates.size());
  for (size_t at = 0; at < transaction.updates.size(); at++) {
    const Update &update = transaction.updates[at];
    Ref &argument = arguments[update.input];
    const bool is_exact = update.coverage == kAll ||
                          (update.coverage == kStored && argument.get() == values[update.input] &&
                           is_in_place(update, executable));
    if (!is_exact) argument = log.copies[at].begin(argument.array());
    written.push_back({argument, !is_exact});
  }
  Ref results = Run(function, control).finish(std::move(match), std::move(arguments), nullptr);
  for (size_t at = 0; at < written.size(); at++) {
    const Update &update = transaction.updates[at];
    PyObject *result = PyList_GetItem(results.get(), update.output);
    require(result);
    const Ref content = PyArray_Check(result) ? Ref::borrow(result) : written[at].array;
    PyArrayObject *target = as_array(values[update.input]);
    if (written[at].is_working_copy) {
      log.copies[at].write_changes(target, content.array());
    } else if (content.array() != target) {
      write_all(target, content.array());
    }
    PyList_SetItem(results.get(), update.output, Py_NewRef(Py_None));
  }
  return results;
}

Ref transact(Transaction &transaction, PyObject *const *values, size_t count,
             ControlObject *control) {
  auto log = transaction.idle.take();
  if (!log) log = std::make_unique<UndoLog>();
  log->journals.resize(transaction.updates.size());
  log->copies.resize(transaction.updates.size());
  for (size_t at = 0; at < transaction.updates.size(); at++) {
    PyArrayObject *array = updated_array(transaction.updates[at], values, count);
    log->journals[at].begin(PyArray_DATA(array), PyArray_SIZE(array), PyArray_ITEMSIZE(array));
  }
  try {
    Ref results = run_logged(transaction, *log, values, count, control);
    const size_t bytes = held_bytes(log->journals) + held_bytes(log->copies);
    if (bytes <= kMaxIdleBytes) transaction.idle.keep(std::move(log));
    return results;
  } catch (const PythonError &) {
    roll_back(log->journals);
    throw;
  } catch (const std::bad_alloc &) {
    roll_back(log->journals);
    throw;
  }
}

PyObject *call(PyObject *self, PyObject *const *values, size_t flagged_count, PyObject *keywords) {
  if (keywords) return PyErr_Format(PyExc_TypeError, "a Transaction takes no keywords");
  return entry_point([&] {
    return transact(Object::of(self), values, PyVectorcall_NARGS(flagged_count), nullptr);
  });
}

PyObject *run(PyObject *self, PyObject *arguments) {
  return entry_point([&] {
    PyObject *values, *control;
    require(PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &values, &control));
    return transact(Object::of(self), PySequence_Fast_ITEMS(values), PyTuple_GET_SIZE(values),
                    control_from(control));
  });
}

PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *) {
  return entry_point([&] {
    PyObject *function, *updates, *transposed;
    require(PyArg_ParseTuple(arguments, "O!OO", &function_type, &function, &updates, &transposed));
    Ref self = Object::allocate(type, call);
    Transaction &transaction = Object::of(self.get());
    transaction.function = Ref::borrow(function);
    for (const Ref &row : items_of(updates)) {
      Update &update = transaction.updates.emplace_back();
      require(PyArg_ParseTuple(row.get(), "nni", &update.output, &update.input, &update.coverage));
    }
    for (const Ref &position : items_of(transposed)) {
      transaction.transposed.push_back(PyLong_AsSize_t(position.get()));
      require(!PyErr_Occurred());
    }
    return self;
  });
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(Object::of(self).function.get());
  return 0;
}

PyMethodDef methods[] = {{"run", run, METH_VARARGS, "run(arguments, control, /)"}, {}};

}  // namespace

PyTypeObject transaction_type = [] {
  PyTypeObject type = Object::define("ms_dispatch.native._native.Transaction",
                                     "Runs a Function, and updates its arguments if that succeeds.",
                                     create, traverse);
  type.tp_methods = methods;
  return type;
}();

}  // namespace msd
