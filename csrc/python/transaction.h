// Transaction: runs a Function that updates some of its arguments, either wholly or not at all.
#pragma once

#include "python/api.h"

namespace msd {

extern PyTypeObject transaction_type;

}  // namespace msd
