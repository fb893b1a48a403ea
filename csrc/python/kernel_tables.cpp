// The build defines MSD_TABLES(X) as X(source, level) for each kernel object that it links.
#include "python/kernel_tables.h"

#define MSD_DECLARE(source, level) extern "C" const MsdKernel msd_##source##_##level[];
MSD_TABLES(MSD_DECLARE)

namespace msd {

std::vector<KernelTable> kernel_tables() {
#define MSD_LIST(source, level) {#source, #level, msd_##source##_##level},
  return {MSD_TABLES(MSD_LIST)};
}

}  // namespace msd
