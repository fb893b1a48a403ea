#include "python/machine_code.h"

#include "python/types.h"

namespace msd {
namespace {

using Object = Callable<MachineCode>;

ArrayType array_type(PyObject *described) {
  PyObject *dtype;
  int rank;
  require(PyArg_ParseTuple(described, "O!i", &PyArrayDescr_Type, &dtype, &rank));
  return {Ref::borrow(dtype), rank};
}

std::vector<ArrayType> array_types(PyObject *described) {
  std::vector<ArrayType> types;
  for (const Ref &item : items_of(described)) types.push_back(array_type(item.get()));
  return types;
}

MachineInput machine_input(PyObject *described) {
  PyObject *type;
  int order, is_updated, needs_copy;
  require(PyArg_ParseTuple(described, "OCpp", &type, &order, &is_updated, &needs_copy));
  const int flag = order == 'C'   ? NPY_ARRAY_C_CONTIGUOUS
                   : order == 'F' ? NPY_ARRAY_F_CONTIGUOUS
                                  : 0;
  return {array_type(type), flag, is_updated != 0, needs_copy != 0};
}

CallSite call_site(PyObject *described) {
  PyObject *function, *arguments, *results;
  int copies;
  require(PyArg_ParseTuple(described, "OOOp", &function, &arguments, &results, &copies));
  return {Ref::borrow(function), array_types(arguments), array_types(results), copies != 0};
}

PyObject *call(PyObject *self, PyObject *const *arguments, size_t flagged_count, PyObject *names) {
  MachineCode &code = Object::of(self);
  if (names || static_cast<size_t>(PyVectorcall_NARGS(flagged_count)) != code.inputs.size()) {
    return PyErr_Format(PyExc_TypeError, "it takes %zu arrays, by position", code.inputs.size());
  }
  return entry_point([&] { return run_machine_code(code, arguments); });
}

PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *) {
  return entry_point([&] {
    unsigned long long address;
    long long slot_count;
    PyObject *inputs, *constants, *outputs, *sites, *failure;
    require(PyArg_ParseTuple(arguments, "KOOOOLO", &address, &inputs, &constants, &outputs, &sites,
                             &slot_count, &failure));
    Ref self = Object::allocate(type, call);
    MachineCode &code = Object::of(self.get());
    code.kernel = reinterpret_cast<const MsdKernel *>(address);
    for (const Ref &item : items_of(inputs)) code.inputs.push_back(machine_input(item.get()));
    for (const Ref &item : items_of(constants)) {
      code.constants.push_back(Ref::steal(PyArray_FROM_OF(item.get(), NPY_ARRAY_CARRAY_RO)));
    }
    for (const Ref &item : items_of(sites)) code.sites.push_back(call_site(item.get()));
    code.outputs = array_types(outputs);
    code.slot_count = slot_count;
    code.failure = Ref::borrow(failure);
    return self;
  });
}

int traverse(PyObject *self, visitproc visit, void *arg) {
  for (const CallSite &site : Object::of(self).sites) Py_VISIT(site.function.get());
  return 0;
}

}  // namespace

PyTypeObject machine_code_type =
    Object::define("ms_dispatch.native._native.MachineCode", "Runs a compiled function of arrays.",
                   create, traverse);

}  // namespace msd
