"""Products and factorisations of matrices."""

#: The ops that each module defines.
OPS = {
    "decompositions": """
        ms_dispatch::Eigh ms_dispatch::LeastSquares ms_dispatch::Qr ms_dispatch::SingularValues
        ms_dispatch::Svd
    """,
    "determinant": "Det",
    "einsum": "Einsum",
    "linear_systems": "ms_dispatch::Cholesky ms_dispatch::LogDet ms_dispatch::Solve",
    "matmul": "Gemm GroupedMatMul MatMul ms_dispatch::FusedGemm",
}
