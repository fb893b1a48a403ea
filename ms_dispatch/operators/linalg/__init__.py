"""Products and factorisations of matrices."""

#: The ops that each module defines.
OPS = {
    "determinant": "Det",
    "einsum": "Einsum",
    "matmul": "Gemm GroupedMatMul MatMul ms_dispatch::FusedGemm",
}
