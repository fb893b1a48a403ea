// Calls a C function whose signature is known only at run time.
//
// Every argument fits one word, so one call that fills all the argument registers and a few stack
// slots serves every signature: the function reads those that it has parameters for.
#include <cstring>

#include "python/foreign.h"

namespace msd {
namespace {

// The params are the function's address, and then a Source and a value for each argument.
// ms_dispatch/foreign/calls.py has the same numbers.
enum Source : int64_t {
  kInteger,       // the value itself
  kReal,          // the value is the bits of a double, or of a float in its low half
  kData,          // the address of that operand, counting the inputs and then the outputs
  kIntegerInput,  // the one element of that operand
  kDoubleInput,
  kFloatInput,
};

constexpr int kMaxArguments = 24;

template <typename To, typename From>
To bits_of(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof from);
  return to;
}

#if defined(_WIN64) && defined(__x86_64__)
#define MSD_KNOWS_CONVENTION
// Registers go by position, and a variadic call puts a double in those of both kinds.
class Arguments {
 public:
  void add_integer(int64_t word) { words_[count_++] = bits_of<double>(word); }
  void add_real(int64_t word) { add_integer(word); }
  void call(int64_t address) const { call(address, std::make_index_sequence<kMaxArguments>()); }

 private:
  template <size_t... Index>
  void call(int64_t address, std::index_sequence<Index...>) const {
    reinterpret_cast<void (*)(...)>(address)(words_[Index]...);
  }

  double words_[kMaxArguments] = {};
  int count_ = 0;
};
#elif defined(__x86_64__) || defined(__aarch64__)
#define MSD_KNOWS_CONVENTION
// Integers and reals each fill their own registers, and what is left over goes on the stack.
// Apple packs narrow arguments there, so ms_dispatch/foreign/arguments.py refuses such functions.
class Arguments {
 public:
  void add_integer(int64_t word) {
    (integer_count_ < kIntegerRegisters ? integers_[integer_count_++] : next_slot()) = word;
  }

  void add_real(int64_t word) {
    (real_count_ < kRealRegisters ? reals_[real_count_++] : next_slot()) = word;
  }

  void call(int64_t address) const {
    constexpr auto integers = std::make_index_sequence<kIntegerRegisters>();
    constexpr auto reals = std::make_index_sequence<kRealRegisters>();
    if (stack_count_ == 0) return call(address, integers, reals, std::index_sequence<>());
    call(address, integers, reals, std::make_index_sequence<kStackSlots>());
  }

 private:
#if defined(__x86_64__)
  static constexpr int kIntegerRegisters = 6;
#else
  static constexpr int kIntegerRegisters = 8;
#endif
  static constexpr int kRealRegisters = 8;
  static constexpr int kStackSlots = kMaxArguments - kIntegerRegisters;

  template <size_t, typename Type>
  using Each = Type;

  int64_t &next_slot() {
    if (stack_count_ == 0) std::memset(stack_, 0, sizeof stack_);
    return stack_[stack_count_++];
  }

  template <size_t... Integer, size_t... Real, size_t... Slot>
  void call(int64_t address, std::index_sequence<Integer...>, std::index_sequence<Real...>,
            std::index_sequence<Slot...>) const {
    using Function =
        void (*)(Each<Integer, int64_t>..., Each<Real, double>..., Each<Slot, int64_t>...);
    reinterpret_cast<Function>(address)(integers_[Integer]..., bits_of<double>(reals_[Real])...,
                                        stack_[Slot]...);
  }

  int64_t integers_[kIntegerRegisters] = {};
  int64_t reals_[kRealRegisters] = {};
  int64_t stack_[kStackSlots];
  int integer_count_ = 0, real_count_ = 0, stack_count_ = 0;
};
#endif

#ifdef MSD_KNOWS_CONVENTION
// The lowering lets through only int64, float32 and float64.
template <typename Number>
Number element_of(const MsdTensor &tensor) {
  if (tensor.dtype.code != MSD_FLOAT) return *static_cast<const int64_t *>(tensor.data);
  if (tensor.dtype.bits == 32) return *static_cast<const float *>(tensor.data);
  return *static_cast<const double *>(tensor.data);
}

int call_function(void *, MsdCall *call) {
  auto operand = [&](int64_t index) -> const MsdTensor & {
    return index < call->input_count ? call->inputs[index]
                                     : call->outputs[index - call->input_count];
  };
  Arguments arguments;
  for (int32_t at = 1; at < call->param_count; at += 2) {
    const int64_t value = call->params[at + 1];
    switch (call->params[at]) {
      case kInteger:
        arguments.add_integer(value);
        break;
      case kReal:
        arguments.add_real(value);
        break;
      case kData:
        arguments.add_integer(reinterpret_cast<intptr_t>(operand(value).data));
        break;
      case kIntegerInput:
        arguments.add_integer(element_of<int64_t>(operand(value)));
        break;
      case kDoubleInput:
        arguments.add_real(bits_of<int64_t>(element_of<double>(operand(value))));
        break;
      case kFloatInput:
        arguments.add_real(bits_of<int64_t>(element_of<float>(operand(value))));
        break;
    }
  }
  arguments.call(call->params[0]);
  return MSD_OK;
}
#endif

}  // namespace

const MsdKernel *c_function_kernel() {
#ifdef MSD_KNOWS_CONVENTION
  static const MsdKernel kernel = foreign_kernel("c_function", call_function);
  return &kernel;
#else
  return nullptr;
#endif
}

}  // namespace msd
