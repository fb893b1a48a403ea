// NamedCall: runs a Function on a dict of feeds, with no Python where a cached Program matches.
#include <cstddef>

#include "python/control.h"
#include "python/function.h"
#include "python/run.h"

namespace msd {
namespace {

struct NamedCallObject {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *function;
  PyObject *names;  // a tuple
  PyObject *prepare;
  PyObject *state;  // a dict, or null
};

NamedCallObject &named_call_of(PyObject *self) {
  return *reinterpret_cast<NamedCallObject *>(self);
}

// Returns false unless the feeds and the state hold a numeric array for each name, and no more.
bool gather(const NamedCallObject &self, PyObject *feeds, Refs &arguments) {
  if (!PyDict_CheckExact(feeds)) return false;
  const Py_ssize_t count = PyTuple_GET_SIZE(self.names);
  if (PyDict_GET_SIZE(feeds) + (self.state ? PyDict_GET_SIZE(self.state) : 0) != count)
    return false;
  arguments.reserve(count);
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *name = PyTuple_GET_ITEM(self.names, index);
    PyObject *value = PyDict_GetItem(feeds, name);
    if (!value && self.state) value = PyDict_GetItem(self.state, name);
    if (!value || !is_numeric_array(value)) return false;
    arguments.push_back(Ref::borrow(value));
  }
  return true;
}

Ref run_feeds(const NamedCallObject &self, PyObject *feeds, ControlObject *control) {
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
  Ref results = run.finish(std::move(match), std::move(arguments), nullptr);
  if (self.state) {
    for (const auto &[name, value] : run.stored) {
      require(PyDict_SetItem(self.state, name.get(), value.get()) == 0);
    }
  }
  return results;
}

PyObject *call(PyObject *self, PyObject *const *values, size_t flagged_count, PyObject *keywords) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (count < 1 || count > 2 || (keywords && PyTuple_GET_SIZE(keywords))) {
    return PyErr_Format(PyExc_TypeError, "expected a dict of feeds, and optionally a RunControl");
  }
  return entry_point([&] {
    return run_feeds(named_call_of(self), values[0], control_from(count > 1 ? values[1] : nullptr));
  });
}

PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static const char *keyword_names[] = {"function", "input_names", "prepare", "state", nullptr};
  return entry_point([&] {
    PyObject *function, *names, *prepare, *state = nullptr;
    require(PyArg_ParseTupleAndKeywords(arguments, keywords, "O!OO|O!",
                                        const_cast<char **>(keyword_names), &function_type,
                                        &function, &names, &prepare, &PyDict_Type, &state));
    Ref name_tuple = Ref::steal(PySequence_Tuple(names));
    Ref self = Ref::steal(type->tp_alloc(type, 0));
    NamedCallObject &made = named_call_of(self.get());
    made.vectorcall = call;
    made.function = Py_NewRef(function);
    made.names = name_tuple.release();
    made.prepare = Py_NewRef(prepare);
    made.state = Py_XNewRef(state);
    return self;
  });
}

void destroy(PyObject *self) {
  PyObject_GC_UnTrack(self);
  const NamedCallObject &named = named_call_of(self);
  for (PyObject *part : {named.function, named.names, named.prepare, named.state}) Py_XDECREF(part);
  Py_TYPE(self)->tp_free(self);
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  const NamedCallObject &named = named_call_of(self);
  for (PyObject *part : {named.function, named.names, named.prepare, named.state}) Py_VISIT(part);
  return 0;
}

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
  type.tp_getset = attributes;
  return type;
}();

}  // namespace msd
