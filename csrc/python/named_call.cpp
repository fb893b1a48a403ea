// NamedCall: runs a Function on a dict of feeds, with no Python where a cached Program matches.
#include <algorithm>
#include <cstddef>

#include "python/control.h"
#include "python/function.h"
#include "python/process.h"
#include "python/run.h"

namespace msd {
namespace {

struct NamedCallObject {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *function;
  PyObject *names;  // a tuple
  PyObject *prepare;
  PyObject *texts;       // a dict of the declared shapes of the string inputs, or null
  PyObject *maps;        // a dict of what converts each input that is a map, or null
  PyObject *state;       // a dict, or null
  PyObject *busy_error;  // makes the exception for a second writer of the state
  // The generation of the process in which the state has a writer, or 0.
  uint64_t claimed_in;
  Lock claim_lock;
  Refs spares;  // see Run::spares; whoever has the claim may use them
};

NamedCallObject &named_call_of(PyObject *self) {
  return *reinterpret_cast<NamedCallObject *>(self);
}

// Keeps `dict.copy` in other threads from seeing part of a change.
class DictSection {
#ifdef Py_GIL_DISABLED
 public:
  explicit DictSection(PyObject *dict) { PyCriticalSection_Begin(&section_, dict); }
  ~DictSection() { PyCriticalSection_End(&section_); }

 private:
  PyCriticalSection section_;
#else
 public:
  explicit DictSection(PyObject *) {}
#endif
};

// The sole right to change the state. A forked child is not bound by the claims of its parent's
// threads, which it does not have.
class StateClaim {
 public:
  explicit StateClaim(NamedCallObject &owner) : owner_(owner) {
    const uint64_t generation = process_generation();
    if (exchange_claim(generation) == generation) raise(call_python(owner.busy_error, nullptr, 0));
  }
  StateClaim(const StateClaim &) = delete;
  ~StateClaim() { exchange_claim(0); }

  // Readers see all of the new values or none. Freeing an old one can run Python code, and so let
  // another thread in, which is why `values` is left holding those.
  void commit(NamedValues &values) const {
    const DictSection section(owner_.state);
    for (auto &[name, value] : values) {
      Ref old = Ref::borrow(PyDict_GetItem(owner_.state, name.get()));
      require(PyDict_SetItem(owner_.state, name.get(), value.get()) == 0);
      value = std::move(old);
    }
  }

  // After `commit`, makes the old values the copies that the next step writes. State that changes
  // its shape, as a growing cache does, would have no use for one.
  void keep_as_spares(const NamedValues &old_values) const {
    owner_.spares.clear();
    for (auto entry = old_values.rbegin(); entry != old_values.rend(); ++entry) {
      const auto &[name, old] = *entry;
      PyObject *current = PyDict_GetItem(owner_.state, name.get());
      if (!current || !is_numeric_array(current)) continue;
      const bool is_useful =
          old && is_numeric_array(old.get()) && PyArray_CheckExact(old.get()) &&
          PyArray_CHKFLAGS(old.array(), NPY_ARRAY_OWNDATA) &&
          PyArray_SAMESHAPE(old.array(), reinterpret_cast<PyArrayObject *>(current));
      owner_.spares.push_back(is_useful ? old : Ref());
    }
  }

 private:
  uint64_t exchange_claim(uint64_t generation) {
    const Locked locked(owner_.claim_lock);
    return std::exchange(owner_.claimed_in, generation);
  }

  NamedCallObject &owner_;
};

// Whether `value` is a dense array of str, in the shape that its input declares: None, or a tuple
// in which the integers count.
bool is_ready_text(const NamedCallObject &self, PyObject *name, PyObject *value) {
  PyObject *declared = self.texts ? PyDict_GetItem(self.texts, name) : nullptr;
  if (!declared || !PyArray_CheckExact(value)) return false;
  auto *array = reinterpret_cast<PyArrayObject *>(value);
  if (PyArray_TYPE(array) != NPY_OBJECT || !PyArray_ISCARRAY_RO(array)) return false;
  if (PyTuple_Check(declared)) {
    if (PyTuple_GET_SIZE(declared) != PyArray_NDIM(array)) return false;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
      PyObject *dim = PyTuple_GET_ITEM(declared, axis);
      if (PyLong_Check(dim) && PyLong_AsLongLong(dim) != PyArray_DIM(array, axis)) return false;
    }
  }
  auto *items = static_cast<PyObject **>(PyArray_DATA(array));
  return std::all_of(items, items + PyArray_SIZE(array),
                     [](PyObject *item) { return item && PyUnicode_CheckExact(item); });
}

// `value` as a Program takes it, or nothing unless it is a map that is quickly converted.
Ref ready_map(const NamedCallObject &self, PyObject *name, PyObject *value) {
  PyObject *convert = self.maps ? PyDict_GetItem(self.maps, name) : nullptr;
  if (!convert) return {};
  Ref map = call_python(convert, &value, 1);
  return map.get() == Py_NotImplemented ? Ref() : map;
}

// Returns false unless the feeds and the state hold a ready value for each name, and no more.
bool gather(const NamedCallObject &self, PyObject *feeds, Refs &arguments) {
  if (!PyDict_CheckExact(feeds)) return false;
  const Py_ssize_t count = PyTuple_GET_SIZE(self.names);
  if (PyDict_GET_SIZE(feeds) + (self.state ? PyDict_GET_SIZE(self.state) : 0) != count)
    return false;
  arguments.reserve(count);
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *name = PyTuple_GET_ITEM(self.names, index);
    Ref value = Ref::item(feeds, name);
    if (!value && self.state) value = Ref::item(self.state, name);
    if (!value) return false;
    if (!is_numeric_array(value.get()) && !is_ready_text(self, name, value.get())) {
      value = ready_map(self, name, value.get());
      if (!value) return false;
    }
    arguments.push_back(std::move(value));
  }
  return true;
}

// Given a claim, it also updates the state.
Ref run_feeds(NamedCallObject &self, PyObject *feeds, ControlObject *control,
              const StateClaim *claim) {
  auto &function = *reinterpret_cast<FunctionObject *>(self.function);
  Refs arguments;
  Match match;
  if (gather(self, feeds, arguments)) {
    normalize(arguments);
    match = find_cached(function, arguments);
  }
  if (!match.instance) {
    arguments = items_of(call_python(self.prepare, &feeds, 1).get());
    normalize(arguments);
    match = find_or_plan(function, arguments);
  }
  Run run(function, control);
  if (claim) run.spares = &self.spares;
  Ref results = run.finish(std::move(match), std::move(arguments), nullptr);
  if (claim) {
    claim->commit(run.stored);
    claim->keep_as_spares(run.stored);
  }
  return results;
}

PyObject *call(PyObject *self, PyObject *const *values, size_t flagged_count, PyObject *keywords) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (count < 1 || count > 2 || (keywords && PyTuple_GET_SIZE(keywords))) {
    return PyErr_Format(PyExc_TypeError, "expected a dict of feeds, and optionally a RunControl");
  }
  return entry_point([&] {
    NamedCallObject &named = named_call_of(self);
    ControlObject *control = control_from(count > 1 ? values[1] : nullptr);
    if (!named.state) return run_feeds(named, values[0], control, nullptr);
    const StateClaim claim(named);
    return run_feeds(named, values[0], control, &claim);
  });
}

PyObject *set_state(PyObject *self, PyObject *values) {
  if (!named_call_of(self).state || !PyDict_Check(values)) {
    return PyErr_Format(PyExc_TypeError, "expected a dict, and a NamedCall that has state");
  }
  return entry_point([&] {
    NamedValues items;
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(values, &position, &name, &value);) {
      items.emplace_back(Ref::borrow(name), Ref::borrow(value));
    }
    StateClaim(named_call_of(self)).commit(items);
    return Ref::borrow(Py_None);
  });
}

PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static const char *keyword_names[] = {"function",   "input_names", "prepare", "state",
                                        "busy_error", "texts",       "maps",    nullptr};
  return entry_point([&] {
    PyObject *function, *names, *prepare, *state = nullptr, *busy_error = PyExc_RuntimeError;
    PyObject *texts = nullptr, *maps = nullptr;
    require(PyArg_ParseTupleAndKeywords(arguments, keywords, "O!OO|O!OO!O!",
                                        const_cast<char **>(keyword_names), &function_type,
                                        &function, &names, &prepare, &PyDict_Type, &state,
                                        &busy_error, &PyDict_Type, &texts, &PyDict_Type, &maps));
    Ref name_tuple = Ref::steal(PySequence_Tuple(names));
    Ref self = Ref::steal(type->tp_alloc(type, 0));
    NamedCallObject &made = named_call_of(self.get());
    new (&made.claim_lock) Lock;
    new (&made.spares) Refs;
    made.vectorcall = call;
    made.function = Py_NewRef(function);
    made.names = name_tuple.release();
    made.prepare = Py_NewRef(prepare);
    made.texts = Py_XNewRef(texts);
    made.maps = Py_XNewRef(maps);
    made.state = Py_XNewRef(state);
    made.busy_error = Py_NewRef(busy_error);
    return self;
  });
}

void destroy(PyObject *self) {
  PyObject_GC_UnTrack(self);
  const NamedCallObject &named = named_call_of(self);
  for (PyObject *part : {named.function, named.names, named.prepare, named.texts, named.maps,
                         named.state, named.busy_error}) {
    Py_XDECREF(part);
  }
  named.spares.~Refs();
  Py_TYPE(self)->tp_free(self);
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  const NamedCallObject &named = named_call_of(self);
  for (PyObject *part : {named.function, named.names, named.prepare, named.texts, named.maps,
                         named.state, named.busy_error}) {
    Py_VISIT(part);
  }
  return 0;
}

PyMethodDef methods[] = {{"set_state", set_state, METH_O, nullptr}, {}};

PyGetSetDef attributes[] = {
    {"prepare", [](PyObject *self, void *) { return Py_NewRef(named_call_of(self).prepare); }},
    {},
};

}  // namespace

PyTypeObject named_call_type = [] {
  PyTypeObject type = plain_type("ms_dispatch.runtime.NamedCall", sizeof(NamedCallObject),
                                 "Runs a Function on a dict of feeds.");
  type.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(NamedCallObject, vectorcall);
  type.tp_call = PyVectorcall_Call;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_traverse = traverse;
  type.tp_methods = methods;
  type.tp_getset = attributes;
  return type;
}();

}  // namespace msd
