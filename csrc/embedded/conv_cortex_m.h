/* 8-bit convolution, on Helium or else on the DSP instructions. Both read the same constants.
 *
 * A quad is four consecutive terms of a sum. The weights are int8 [group, filter pair, quad, 2, 4],
 * with 24 bytes to spare at the end. Inputs are multiplied as int8, zero point and all: a filter's
 * bias makes up for that, or else, where the sums are kept, it is the sum of the filter's weights.
 */
#include "embedded/helium.h"

#if HAS_HELIUM
#include "embedded/conv_helium.h"
#else
#include "embedded/conv_dsp.h"
#endif
