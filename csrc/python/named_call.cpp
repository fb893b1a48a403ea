// NamedCall: runs a Function on a dict of feeds, with no Python where a cached Program matches.
#include <algorithm>

#include "python/control.h"
#include "python/function.h"
#include "python/process.h"
#include "python/run.h"
#include "python/types.h"

namespace msd {
namespace {

struct NamedCall {
  Ref function;
  Ref names;  // a tuple
  Ref prepare;
  Ref texts;       // a dict of the declared shapes of the string inputs, or empty
  Ref maps;        // a dict of what converts each input that is a map, or empty
  Ref state;       // a dict, or empty
  Ref busy_error;  // makes the exception for a second writer of the state
  // The generation of the process in which the state has a writer, or 0.
  uint64_t claimed_in = 0;
  Lock claim_lock;
  Refs spares;  // see Run::spares; whoever has the claim may use them
};

using Object = Callable<NamedCall>;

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
  explicit StateClaim(NamedCall &owner) : owner_(owner) {
    const uint64_t generation = process_generation();
    if (exchange_claim(generation) == generation)
      raise(call_python(owner.busy_error.get(), nullptr, 0));
  }
  StateClaim(const StateClaim &) = delete;
  ~StateClaim() { exchange_claim(0); }

  // Readers see all of the new values or none. Freeing an old one can run Python code, and so let
  // another thread in, which is why `values` is left holding those.
  void commit(NamedValues &values) const {
    const DictSection section(owner_.state.get());
    for (auto &[name, value] : values) {
      Ref old = Ref::borrow(PyDict_GetItem(owner_.state.get(), name.get()));
      require(PyDict_SetItem(owner_.state.get(), name.get(), value.get()) == 0);
      value = std::move(old);
    }
  }

  // After `commit`, makes the old values the copies that the next step writes. State that changes
  // its shape, as a growing cache does, would have no use for one.
  void keep_as_spares(const NamedValues &old_values) const {
    owner_.spares.clear();
    for (auto entry = old_values.rbegin(); entry != old_values.rend(); ++entry) {
      const auto &[name, old] = *entry;
      PyObject *current = PyDict_GetItem(owner_.state.get(), name.get());
      if (!current || !is_numeric_array(current)) continue;
      const bool is_useful = old && is_numeric_array(old.get()) && PyArray_CheckExact(old.get()) &&
                             PyArray_CHKFLAGS(old.array(), NPY_ARRAY_OWNDATA) &&
                             PyArray_SAMESHAPE(old.array(), as_array(current));
      owner_.spares.push_back(is_useful ? old : Ref());
    }
  }

 private:
  uint64_t exchange_claim(uint64_t generation) {
    const Locked locked(owner_.claim_lock);
    return std::exchange(owner_.claimed_in, generation);
  }

  NamedCall &owner_;
};

// Whether `value` is a dense array of str, in the shape that its input declares: None, or a tuple
// in which the integers count.
bool is_ready_text(const NamedCall &self, PyObject *name, PyObject *value) {
  PyObject *declared = self.texts ? PyDict_GetItem(self.texts.get(), name) : nullptr;
  if (!declared || !PyArray_CheckExact(value)) return false;
  PyArrayObject *array = as_array(value);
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
Ref ready_map(const NamedCall &self, PyObject *name, PyObject *value) {
  PyObject *convert = self.maps ? PyDict_GetItem(self.maps.get(), name) : nullptr;
  if (!convert) return {};
  Ref map = call_python(convert, &value, 1);
  return map.get() == Py_NotImplemented ? Ref() : map;
}

// Returns false unless the feeds and the state hold a ready value for each name, and no more.
bool gather(const NamedCall &self, PyObject *feeds, Refs &arguments) {
  if (!PyDict_CheckExact(feeds)) return false;
  const Py_ssize_t count = PyTuple_GET_SIZE(self.names.get());
  if (PyDict_GET_SIZE(feeds) + (self.state ? PyDict_GET_SIZE(self.state.get()) : 0) != count)
    return false;
  arguments.reserve(count);
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *name = PyTuple_GET_ITEM(self.names.get(), index);
    Ref value = Ref::item(feeds, name);
    if (!value && self.state) value = Ref::item(self.state.get(), name);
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
Ref run_feeds(NamedCall &self, PyObject *feeds, ControlObject *control, const StateClaim *claim) {
  auto &function = *self.function.as<FunctionObject>();
  Refs arguments;
  Match match;
  if (gather(self, feeds, arguments)) {
    normalize(arguments);
    match = find_cached(function, arguments);
  }
  if (!match.instance) {
    arguments = items_of(call_python(self.prepare.get(), &feeds, 1).get());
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
    NamedCall &named = Object::of(self);
    ControlObject *control = control_from(count > 1 ? values[1] : nullptr);
    if (!named.state) return run_feeds(named, values[0], control, nullptr);
    const StateClaim claim(named);
    return run_feeds(named, values[0], control, &claim);
  });
}

PyObject *set_state(PyObject *self, PyObject *values) {
  if (!Object::of(self).state || !PyDict_Check(values)) {
    return PyErr_Format(PyExc_TypeError, "expected a dict, and a NamedCall that has state");
  }
  return entry_point([&] {
    NamedValues items;
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(values, &position, &name, &value);) {
      items.emplace_back(Ref::borrow(name), Ref::borrow(value));
    }
    StateClaim(Object::of(self)).commit(items);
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
    Ref self = Object::allocate(type, call);
    NamedCall &made = Object::of(self.get());
    made.function = Ref::borrow(function);
    made.names = Ref::steal(PySequence_Tuple(names));
    made.prepare = Ref::borrow(prepare);
    made.texts = Ref::borrow(texts);
    made.maps = Ref::borrow(maps);
    made.state = Ref::borrow(state);
    made.busy_error = Ref::borrow(busy_error);
    return self;
  });
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  const NamedCall &named = Object::of(self);
  for (const Ref *part : {&named.function, &named.names, &named.prepare, &named.texts, &named.maps,
                          &named.state, &named.busy_error}) {
    Py_VISIT(part->get());
  }
  return 0;
}

PyMethodDef methods[] = {{"set_state", set_state, METH_O, nullptr}, {}};

PyGetSetDef attributes[] = {
    {"prepare", [](PyObject *self, void *) { return Py_NewRef(Object::of(self).prepare.get()); }},
    {},
};

}  // namespace

PyTypeObject named_call_type = [] {
  PyTypeObject type = Object::define("ms_dispatch.runtime.NamedCall",
                                     "Runs a Function on a dict of feeds.", create, traverse);
  type.tp_methods = methods;
  type.tp_getset = attributes;
  return type;
}();

}  // namespace msd
