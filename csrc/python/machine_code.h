// The machine code of a captured function, as a Python callable.
#pragma once

#include <memory>

#include "jit/run.h"
#include "python/api.h"
#include "python/journal.h"
#include "python/write_back.h"

namespace msd {

struct ArrayType {
  Ref dtype;
  int rank;
};

struct MachineInput {
  ArrayType type;
  // NumPy's flag for the order that the code was printed for, or 0 where it reads any strides.
  int order;
  bool is_updated;
  // Whether the code overwrites elements that the function leaves alone, and so must have a copy.
  bool needs_copy;
};

// A node that the code hands back, to be run by `function`.
struct CallSite {
  Ref function;
  std::vector<ArrayType> arguments, results;
  // Whether the function is given copies, as it might keep them.
  bool copies;
};

// The memory of one run. The next run takes it over.
struct Workspace {
  ~Workspace();
  size_t held_bytes() const;

  std::vector<JitSlot> slots;
  std::vector<JitArray> inputs;
  std::vector<uint8_t> is_saved;
  std::vector<bool *> marks;
  std::vector<Journal> journals;
  std::vector<WorkingCopy> copies;
  // For each argument that the code cannot have as it lies, the copy that it gets.
  Refs stand_ins;
  // The latest results of rank 0. The caller usually takes the number, and lets go of the array.
  Refs scalars;
  std::vector<Refs> site_results;
};

struct MachineCode {
  const MsdKernel *kernel;
  std::vector<MachineInput> inputs;
  Refs constants;
  std::vector<ArrayType> outputs;
  std::vector<CallSite> sites;
  int64_t slot_count;
  // The exception class for a run that fails a check.
  Ref failure;
  Spare<Workspace> idle;
};

// Gives the list of results. If it throws, the arguments are as they were.
Ref run_machine_code(MachineCode &code, PyObject *const *arguments);

extern PyTypeObject machine_code_type;

}  // namespace msd
