#include "runtime/amx.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "runtime/x86.h"

namespace msd {
namespace {

// Of arch_prctl, since Linux 5.16.
constexpr long kGetSupportedState = 0x1021, kRequestStatePermission = 0x1023;
// State components, as XCR0 and Linux number them.
constexpr long kTileConfig = 17, kTileData = 18;

bool has_instructions() {
  constexpr long kBf16 = 22, kTile = 24, kInt8 = 25;
  const unsigned features = cpuid(7, 0).edx;
  return has_bit(features, kBf16) && has_bit(features, kTile) && has_bit(features, kInt8);
}

// Eight tiles of 16 rows of 64 bytes, and a multiplier that takes them whole.
bool has_whole_tiles() {
  if (cpuid(0x1d, 0).eax < 1) return false;
  const CpuidLeaf palette = cpuid(0x1d, 1), multiplier = cpuid(0x1e, 0);
  const unsigned tiles = palette.ebx >> 16, row_bytes = palette.ebx & 0xffff;
  const unsigned rows = palette.ecx & 0xffff;
  const unsigned most_rows = multiplier.ebx & 0xff, most_bytes = multiplier.ebx >> 8 & 0xffff;
  return tiles >= 8 && rows >= 16 && row_bytes >= 64 && most_rows >= 16 && most_bytes >= 64;
}

bool system_saves_tiles() {
  const unsigned enabled = saved_state();
  uint64_t supported = 0;
  return has_bit(enabled, kTileConfig) && has_bit(enabled, kTileData) &&
         syscall(SYS_arch_prctl, kGetSupportedState, &supported) == 0 &&
         has_bit(supported, kTileData);
}

}  // namespace

bool has_amx() { return has_instructions() && has_whole_tiles() && system_saves_tiles(); }

bool request_amx() { return syscall(SYS_arch_prctl, kRequestStatePermission, kTileData) == 0; }

}  // namespace msd

#else

bool msd::has_amx() { return false; }
bool msd::request_amx() { return false; }

#endif
