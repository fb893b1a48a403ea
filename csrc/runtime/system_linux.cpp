#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>

#include "runtime/system.h"

namespace msd::system {

void advise_huge_pages(void *start, int64_t bytes, bool are_wanted) {
  madvise(start, bytes, are_wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

#ifdef __aarch64__
bool has_dot_products() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

}  // namespace msd::system
#endif
