/* What a Python extension module needs to register kernels, and to call them.
 *
 * It links to nothing of ours. Cython modules get all this from `cimport ms_dispatch`. Each
 * function needs the GIL, and returns NULL with an exception set if it fails. */
#ifndef MS_DISPATCH_EXTENSION_H
#define MS_DISPATCH_EXTENSION_H

#include <Python.h>

#include "ms_dispatch/kernel.h"

#define MSD_RESOLVED_CAPSULE "ms_dispatch.MsdResolved"

typedef int (*MsdRun)(void *state, MsdCall *call);

/* A kernel that is ready for arrays of fixed dtypes and shapes. It serves one thread at a time. */
typedef struct MsdResolved {
  /* Needs no GIL. Takes the data of each array argument and of each result, dense in C order.
   * No result may overlap an argument. */
  int (*run)(struct MsdResolved *self, const void *const *inputs, void *const *outputs);
  const char *error; /* why the last run failed */
  int32_t input_count;
  int32_t output_count;
  const MsdTensor *outputs; /* the dtype and shape of each result, with no data */
} MsdResolved;

/* Takes over `arguments`. The version comes first, so that any release can read it. */
static inline PyObject *msd_call_package(const char *function, PyObject *arguments) {
  PyObject *module = arguments ? PyImport_ImportModule("ms_dispatch.foreign.extension") : NULL;
  PyObject *result =
      module ? PyObject_CallMethod(module, "serve", "isO", MSD_ABI_VERSION, function, arguments)
             : NULL;
  Py_XDECREF(module);
  Py_XDECREF(arguments);
  return result;
}

/* An object for `op.register(...)`, from a copy of `kernel`. Only its name and its functions are
 * read, as `register` says where it goes. */
static inline PyObject *msd_described_kernel(const MsdKernel *kernel) {
  MsdKernel copy = *kernel;
  if (!copy.run) return PyErr_Format(PyExc_ValueError, "a kernel needs a run function");
  copy.abi_version = MSD_ABI_VERSION;
  copy.size = sizeof copy;
  copy.op = "";
  PyObject *descriptor = PyBytes_FromStringAndSize((const char *)&copy, sizeof copy);
  return msd_call_package("native_kernel", Py_BuildValue("(Nz)", descriptor, copy.name));
}

/* The same for a kernel that has no attributes and needs no workspace. */
static inline PyObject *msd_native_kernel(MsdRun run) {
  MsdKernel kernel;
  memset(&kernel, 0, sizeof kernel);
  kernel.run = run;
  return msd_described_kernel(&kernel);
}

/* Prepares the kernel that `op(*arguments, **attributes)` would run. `op` may be a Kernel too, and
 * `attributes` None. Gives a capsule, which owns what `msd_resolved` finds in it. */
static inline PyObject *msd_resolve(PyObject *op, PyObject *arguments, PyObject *attributes) {
  return msd_call_package("resolve", Py_BuildValue("(OOO)", op, arguments, attributes));
}

static inline MsdResolved *msd_resolved(PyObject *capsule) {
  return (MsdResolved *)PyCapsule_GetPointer(capsule, MSD_RESOLVED_CAPSULE);
}

#endif
