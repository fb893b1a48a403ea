#include "python/function.h"

#include <algorithm>

#include "python/control.h"
#include "python/run.h"
#include "python/straight.h"
#include "python/types.h"

namespace msd {
namespace {

constexpr size_t kMaxPrograms = 64;

FunctionObject &function_of(PyObject *self) { return *reinterpret_cast<FunctionObject *>(self); }

Ref normalized(Ref value) {
  if (!PyArray_Check(value.get())) return scalar_as_array(std::move(value));
  if (PyArray_ISCARRAY_RO(value.array()) || !is_numeric_array(value.get())) return value;
  PyArray_Descr *dtype = PyArray_DescrNewByteorder(PyArray_DESCR(value.array()), NPY_NATIVE);
  require(dtype);
  const int wanted = NPY_ARRAY_CARRAY_RO | NPY_ARRAY_ENSUREARRAY;
  return Ref::steal(
      parking_at_shutdown([&] { return PyArray_FromArray(value.array(), dtype, wanted); }));
}

Match try_executable(const Ref &executable, const Refs &arguments) {
  auto instance = executable.as<ExecutableObject>()->executable.match(arguments);
  return instance ? Match{executable, std::move(instance)} : Match{};
}

Ref run_function(PyObject *self, Refs arguments, ControlObject *control, PyObject *out) {
  normalize(arguments);
  Match match = find_or_plan(function_of(self), arguments);
  Run run(function_of(self), control);
  return run.finish(std::move(match), std::move(arguments), out);
}

PyObject *call(PyObject *self, PyObject *const *values, size_t flagged_count, PyObject *keywords) {
  if (keywords && PyTuple_GET_SIZE(keywords)) {
    return PyErr_Format(PyExc_TypeError, "a Function takes no keywords");
  }
  return entry_point([&] {
    Refs arguments(PyVectorcall_NARGS(flagged_count));
    for (size_t index = 0; index < arguments.size(); index++) {
      arguments[index] = Ref::borrow(values[index]);
    }
    return run_function(self, std::move(arguments), nullptr, nullptr);
  });
}

PyObject *run(PyObject *self, PyObject *const *values, Py_ssize_t count) {
  if (count < 1 || count > 3) return PyErr_Format(PyExc_TypeError, "run takes 1 to 3 arguments");
  return entry_point([&] {
    ControlObject *control = control_from(count > 1 ? values[1] : nullptr);
    return run_function(self, items_of(values[0]), control, count > 2 ? values[2] : nullptr);
  });
}

PyObject *insert(PyObject *self, PyObject *executable) {
  if (!Py_IS_TYPE(executable, &executable_type)) {
    return PyErr_Format(PyExc_TypeError, "expected an Executable");
  }
  return entry_point([&] {
    Ref evicted;  // Dropping it can run Python code, so that comes last.
    const Locked locked(function_of(self).lock);
    Refs &cache = function_of(self).cache;
    cache.insert(cache.begin(), Ref::borrow(executable));
    if (cache.size() > kMaxPrograms) {
      evicted = std::move(cache.back());
      cache.pop_back();
    }
    return Ref::borrow(Py_None);
  });
}

PyObject *find(PyObject *self, PyObject *values) {
  return entry_point([&] {
    Refs arguments = items_of(values);
    normalize(arguments);
    Match match = find_cached(function_of(self), arguments);
    if (!match.instance) return Ref::borrow(Py_None);
    match.executable.as<ExecutableObject>()->executable.put_back(std::move(match.instance));
    return match.executable;
  });
}

PyObject *resolve_for(PyObject *self, PyObject *pair) {
  return entry_point([&] {
    PyObject *arguments, *positions;
    require(PyArg_ParseTuple(pair, "OO", &arguments, &positions));
    Refs values = items_of(arguments);
    std::vector<int32_t> moving;
    for (const Ref &position : items_of(positions)) {
      moving.push_back(static_cast<int32_t>(PyLong_AsLong(position.get())));
    }
    require(!PyErr_Occurred());
    return resolve(self, std::move(values), moving);
  });
}

PyObject *get_straight_entry(PyObject *, void *) {
  return PyLong_FromVoidPtr(reinterpret_cast<void *>(call_straight));
}

PyObject *create(PyTypeObject *type, PyObject *, PyObject *) {
  // Before 3.12, a subclass inherits the vectorcall slot but not the flag that enables it.
#if PY_VERSION_HEX < 0x030C0000
  if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
#endif
  PyObject *self = type->tp_alloc(type, 0);
  if (!self) return nullptr;
  FunctionObject &function = function_of(self);
  function.vectorcall = call;
  new (&function.lock) Lock;
  new (&function.cache) Refs;
  new (&function.arenas) ArenaPool;
  return self;
}

int clear(PyObject *self) {
  const Refs dropped = std::move(function_of(self).cache);
  return 0;
}

void destroy(PyObject *self) {
  PyObject_GC_UnTrack(self);
  function_of(self).cache.~Refs();
  function_of(self).arenas.~ArenaPool();
  Py_TYPE(self)->tp_free(self);
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  for (const Ref &executable : function_of(self).cache) Py_VISIT(executable.get());
  return 0;
}

PyObject *get_executables(PyObject *self, void *) {
  return entry_point([&] {
    const Locked locked(function_of(self).lock);
    return list_of(function_of(self).cache);
  });
}

PyObject *get_arena_bytes(PyObject *self, void *) {
  return PyLong_FromLongLong(function_of(self).arenas.held_bytes());
}

PyMethodDef methods[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void *>(run)), METH_FASTCALL,
     "run(arguments, control=None, out=None, /)"},
    {"_insert", insert, METH_O, nullptr},
    {"_find", find, METH_O, nullptr},
    {"resolve", resolve_for, METH_VARARGS, "resolve(arguments, moving, /)"},
    {},
};

PyGetSetDef attributes[] = {
    {"_executables", get_executables},
    {"straight_entry", get_straight_entry},
    {"arena_bytes", get_arena_bytes, nullptr, "The size of the arenas that it holds."},
    {},
};

}  // namespace

PyTypeObject function_type = [] {
  PyTypeObject type = callable_type<FunctionObject>(
      "ms_dispatch.native._native.Function", "Runs the cached Program that its arguments match.");
  type.tp_flags |= Py_TPFLAGS_BASETYPE;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_traverse = traverse;
  type.tp_clear = clear;
  type.tp_methods = methods;
  type.tp_getset = attributes;
  return type;
}();

void normalize(Refs &arguments) {
  for (Ref &argument : arguments) argument = normalized(std::move(argument));
}

Match find_cached(FunctionObject &function, const Refs &arguments) {
  const Locked locked(function.lock);
  Refs &cache = function.cache;
  for (auto entry = cache.begin(); entry != cache.end(); ++entry) {
    Match match = try_executable(*entry, arguments);
    if (!match.instance) continue;
    std::rotate(cache.begin(), entry, entry + 1);
    return match;
  }
  return {};
}

Match find_or_plan(FunctionObject &function, const Refs &arguments) {
  Match match = find_cached(function, arguments);
  if (match.instance) return match;
  const Ref planned = call_method(&function.ob_base, "_miss", "(O)", list_of(arguments).get());
  if (!Py_IS_TYPE(planned.get(), &executable_type)) {
    PyErr_SetString(PyExc_TypeError, "_miss must return an Executable");
    throw PythonError();
  }
  match = try_executable(planned, arguments);
  if (match.instance) return match;
  raise(call_method(planned.as<ExecutableObject>()->executable.reporter, "unfit", "()"));
}

}  // namespace msd
