// One run of a captured function's machine code, and the services that jit/run.h promises it.
#include <algorithm>

#include "python/gil.h"
#include "python/machine_code.h"

namespace msd {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kMaxSlotBytes = int64_t{1} << 56;

JitArray described(PyArrayObject *array) {
  return {PyArray_DATA(array), reinterpret_cast<const int64_t *>(PyArray_DIMS(array)),
          reinterpret_cast<const int64_t *>(PyArray_STRIDES(array))};
}

PyArray_Descr *new_reference(const Ref &dtype) {
  return reinterpret_cast<PyArray_Descr *>(Py_NewRef(dtype.get()));
}

Ref array_like(const ArrayType &type, const JitArray &like) {
  auto *dtype = type.dtype.as<PyArray_Descr>();
  return Ref::steal(new_array(dtype, type.rank, like.shape, like.strides, like.data));
}

bool fits(PyObject *object, const ArrayType &type, int flags) {
  if (!PyArray_Check(object)) return false;
  PyArrayObject *array = as_array(object);
  if (PyArray_NDIM(array) != type.rank || !PyArray_CHKFLAGS(array, flags | NPY_ARRAY_ALIGNED) ||
      !is_same_dtype(PyArray_DESCR(array), type.dtype.as<PyArray_Descr>())) {
    return false;
  }
  const npy_intp *strides = PyArray_STRIDES(array);
  return flags != 0 || std::all_of(strides, strides + type.rank, [&](npy_intp stride) {
           return stride % PyArray_ITEMSIZE(array) == 0;
         });
}

Ref fitting_copy(PyObject *object, const ArrayType &type, int order) {
  const int flags = order | NPY_ARRAY_ALIGNED | NPY_ARRAY_ENSURECOPY | NPY_ARRAY_ENSUREARRAY;
  Ref copy = Ref::steal(PyArray_FromAny(object, new_reference(type.dtype), 0, 0, flags, nullptr));
  if (PyArray_NDIM(copy.array()) == type.rank) return copy;
  PyErr_Format(PyExc_TypeError, "an array of rank %d is needed", type.rank);
  throw PythonError();
}

std::unique_ptr<Workspace> new_workspace(const MachineCode &code) {
  auto workspace = std::make_unique<Workspace>();
  const size_t count = code.inputs.size();
  workspace->slots.resize(code.slot_count);
  workspace->inputs.resize(count);
  for (const Ref &constant : code.constants) {
    workspace->inputs.push_back(described(constant.array()));
  }
  workspace->is_saved.resize(count);
  workspace->marks.resize(count);
  workspace->journals.resize(count);
  workspace->stand_ins.resize(count);
  workspace->copies.resize(count);
  workspace->scalars.resize(code.outputs.size());
  workspace->site_results.resize(code.sites.size());
  return workspace;
}

class MachineRun : JitRun {
 public:
  MachineRun(MachineCode &code, PyObject *const *arguments)
      : code_(code), arguments_(arguments), workspace_(code.idle.take()) {
    if (!workspace_) workspace_ = new_workspace(code);
    inputs = workspace_->inputs.data();
    slots = workspace_->slots.data();
    is_saved = workspace_->is_saved.data();
    marks = workspace_->marks.data();
    grow = service<&MachineRun::grow_slot>;
    save = service<&MachineRun::save_part>;
    poll = service<&MachineRun::let_others_run>;
    output = service<&MachineRun::make_output>;
    call_out = service<&MachineRun::call_site>;
  }

  ~MachineRun() {
    for (Refs &results : workspace_->site_results) results.clear();
    if (has_stand_ins_) {
      std::fill(workspace_->stand_ins.begin(), workspace_->stand_ins.end(), Ref());
    }
    if (workspace_->held_bytes() <= kMaxIdleBytes) code_.idle.keep(std::move(workspace_));
  }

  Ref finish() {
    for (size_t at = 0; at < code_.inputs.size(); at++) take_argument(at);
    results_ = Ref::steal(PyList_New(code_.outputs.size()));
    for (size_t at = 0; at < code_.outputs.size(); at++) {
      PyList_SET_ITEM(results_.get(), at, Py_NewRef(Py_None));
    }
    const int status = code_.kernel->run(static_cast<JitRun *>(this), nullptr);
    gil_.hold();
    if (status != MSD_OK) {
      roll_back(workspace_->journals);
      if (!PyErr_Occurred())
        PyErr_SetString(code_.failure.get(), "a check failed in compiled code");
      throw PythonError();
    }
    for (size_t at = 0; has_stand_ins_ && at < code_.inputs.size(); at++) {
      const Ref &stand_in = workspace_->stand_ins[at];
      if (stand_in && code_.inputs[at].is_updated) {
        workspace_->copies[at].write_changes(argument(at), stand_in.array());
      }
    }
    return std::move(results_);
  }

 private:
  // No exception may unwind through C.
  template <auto method, typename... Arguments>
  static int service(JitRun *run, Arguments... arguments) {
    auto &self = *static_cast<MachineRun *>(run);
    try {
      (self.*method)(arguments...);
      return MSD_OK;
    } catch (const std::bad_alloc &) {
      self.gil_.hold();
      PyErr_NoMemory();
    } catch (const PythonError &) {
    }
    return MSD_FAILED;
  }

  PyArrayObject *argument(size_t at) const { return as_array(arguments_[at]); }

  void take_argument(size_t at) {
    const MachineInput &input = code_.inputs[at];
    if (input.is_updated) {
      if (!PyArray_Check(arguments_[at]) || !PyArray_ISWRITEABLE(argument(at))) {
        PyErr_SetString(code_.failure.get(), "an array that is written to is read-only");
        throw PythonError();
      }
      PyArrayObject *array = argument(at);
      workspace_->journals[at].begin(PyArray_DATA(array), PyArray_SIZE(array),
                                     PyArray_ITEMSIZE(array));
      workspace_->is_saved[at] = false;
      workspace_->marks[at] = nullptr;
    }
    const bool does_fit = fits(arguments_[at], input.type, input.order);
    if (does_fit && !input.needs_copy) {
      workspace_->inputs[at] = described(argument(at));
      return;
    }
    has_stand_ins_ = true;
    workspace_->is_saved[at] = true;
    Ref &stand_in = workspace_->stand_ins[at];
    stand_in = does_fit ? Ref::borrow(arguments_[at])
                        : fitting_copy(arguments_[at], input.type, input.order);
    if (input.is_updated) stand_in = workspace_->copies[at].begin(stand_in.array());
    workspace_->inputs[at] = described(stand_in.array());
  }

  void grow_slot(JitSlot *slot, int64_t bytes, int64_t kept) {
    if (bytes < 0 || bytes > kMaxSlotBytes) throw std::bad_alloc();
    const int64_t capacity = (std::max(bytes, 2 * slot->capacity) / kAlignment + 1) * kAlignment;
    void *data = system::allocate_aligned(kAlignment, capacity);
    if (!data) throw std::bad_alloc();
    if (kept > 0) std::memcpy(data, slot->data, kept);
    system::free_aligned(slot->data);
    *slot = {data, capacity};
  }

  void save_part(int32_t input, int64_t first, int64_t count) {
    Journal &journal = workspace_->journals[input];
    journal.save(first, count);
    workspace_->is_saved[input] = journal.is_complete();
    workspace_->marks[input] = journal.marks();
  }

  void let_others_run() {
    const int64_t time = now();
    require(gil_.handle_signals(time));
    // Code that calls out would soon have to wait for the GIL again.
    gil_.offer(time, code_.sites.empty());
  }

  void make_output(int32_t position, const int64_t *shape, void **data) {
    gil_.hold();
    const ArrayType &type = code_.outputs[position];
    Ref &spare = workspace_->scalars[position];
    const bool is_spare = spare && !spare.is_shared() && fits(spare.get(), type, NPY_ARRAY_CARRAY);
    Ref array = is_spare ? spare : array_like(type, {nullptr, shape, nullptr});
    if (type.rank == 0) spare = array;
    *data = PyArray_DATA(array.array());
    PyList_SetItem(results_.get(), position, array.release());
  }

  void call_site(int32_t index, const JitArray *arguments, JitArray *results) {
    let_others_run();
    gil_.hold();
    const CallSite &site = code_.sites[index];
    Refs &held = workspace_->site_results[index];
    held.clear();
    for (size_t at = 0; at < site.arguments.size(); at++) {
      Ref view = array_like(site.arguments[at], arguments[at]);
      held.push_back(site.copies ? copy_of(view.array()) : view);
    }
    static_assert(sizeof(Ref) == sizeof(PyObject *));
    const Ref list =
        call_python(site.function.get(), reinterpret_cast<PyObject **>(held.data()), held.size());
    held.clear();
    for (size_t at = 0; at < site.results.size(); at++) {
      Ref result = Ref::steal(PySequence_GetItem(list.get(), at));
      if (!fits(result.get(), site.results[at], NPY_ARRAY_C_CONTIGUOUS)) {
        result = fitting_copy(result.get(), site.results[at], NPY_ARRAY_C_CONTIGUOUS);
      }
      results[at] = described(result.array());
      held.push_back(std::move(result));
    }
  }

  MachineCode &code_;
  PyObject *const *arguments_;
  std::unique_ptr<Workspace> workspace_;
  Ref results_;
  bool has_stand_ins_ = false;
  Gil gil_;
};

}  // namespace

Workspace::~Workspace() {
  for (const JitSlot &slot : slots) system::free_aligned(slot.data);
}

size_t Workspace::held_bytes() const {
  size_t bytes = msd::held_bytes(journals) + msd::held_bytes(copies);
  for (const JitSlot &slot : slots) bytes += slot.capacity;
  return bytes;
}

Ref run_machine_code(MachineCode &code, PyObject *const *arguments) {
  return MachineRun(code, arguments).finish();
}

}  // namespace msd
