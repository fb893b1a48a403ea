/* The products of jit/products.h for float32. */
#define REAL float
#define VECTOR vf
#define V(name) vf_##name
#include "jit/products.h"
