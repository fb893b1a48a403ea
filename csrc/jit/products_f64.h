/* The products of jit/products.h for float64. */
#define REAL double
#define VECTOR vd
#define V(name) vd_##name
#include "jit/products.h"
