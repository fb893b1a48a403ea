#ifdef __APPLE__
#include <sys/sysctl.h>

#include "runtime/system.h"

namespace msd::system {

void advise_huge_pages(void *, int64_t, bool) {}

#ifdef __aarch64__
// Before macOS 12 the name is unknown, and the kernels do without.
bool has_dot_products() {
  int32_t is_present = 0;
  size_t size = sizeof is_present;
  const char *name = "hw.optional.arm.FEAT_DotProd";
  return sysctlbyname(name, &is_present, &size, nullptr, 0) == 0 && is_present;
}
#endif

}  // namespace msd::system
#endif
