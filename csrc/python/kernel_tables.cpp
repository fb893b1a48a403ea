// The build defines MSD_TABLES(X) as X(family, source, level) for each kernel object it links.
#include "python/kernel_tables.h"

#define MSD_DECLARE(family, source, level) extern "C" const MsdKernel msd_##source##_##level[];
MSD_TABLES(MSD_DECLARE)

namespace msd {

std::vector<KernelTable> kernel_tables() {
#define MSD_LIST(family, source, level) {#family "/" #source, #level, msd_##source##_##level},
  return {MSD_TABLES(MSD_LIST)};
}

}  // namespace msd
