"""The small linear systems of filters and fits."""

from __future__ import annotations

from ms_dispatch.codegen.spelling import c_type
from ms_dispatch.codegen.targets.portable.lowering import REALS, coder, loop, whole
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor


def _matrices(ctx: LoweringContext, x: Tensor) -> Tensor:
    """The first element of each matrix, which is dense."""
    x = ctx.dense(x)
    return x.view(x.shape[:-2], x.strides[:-2])


def _eliminating(
    ctx: LoweringContext, body: str, inputs: list[Tensor], outputs: list[Tensor], order: int
) -> None:
    """Runs `body` with a copy of each matrix of the first input in `a`."""
    kind, last = c_type(inputs[0].dtype), len(inputs) + len(outputs)
    start = f"{kind} *a = &${last};\nmemcpy(a, &$0, {order * order} * sizeof *a);\n"
    scratch = whole(ctx.allocate(inputs[0].dtype, (order, order)))
    loop(ctx, start + body, inputs, [*outputs, scratch], templates=["elimination"])


@coder("ms_dispatch::Solve", *REALS)
def lower_solve(ctx: LoweringContext, a: Tensor, b: Tensor) -> Tensor:
    x, (order, columns) = ctx.output(), map(int, b.shape[-2:])
    body = (
        f"memcpy(&$2, &$1, {order * columns} * sizeof *a);\n"
        f"if (!eliminate_{c_type(a.dtype)}(a, {order}, &$2, {columns})) return 1;"
    )
    _eliminating(ctx, body, [_matrices(ctx, a), _matrices(ctx, b)], [_matrices(ctx, x)], order)
    return x


@coder("Det ms_dispatch::LogDet", *REALS)
def lower_determinant(ctx: LoweringContext, a: Tensor) -> tuple[Tensor, ...]:
    order = int(a.shape[-1])
    pivot, each = f"a[k * {order + 1}]", f"for (int32_t k = 0; k < {order}; k++)"
    body = f"$1 = eliminate_{c_type(a.dtype)}(a, {order}, a, 0);\n"
    if ctx.node.op == "Det":
        results = [ctx.output()]
        body += f"{each} $1 *= {pivot};"
    else:
        results = [ctx.allocate(a.dtype, a.shape[:-2]) for _ in ("sign", "logarithm")]
        body += f"$2 = 0;\n{each} $1 *= {pivot} < 0 ? -1 : 1, $2 += log(fabs({pivot}));"
    _eliminating(ctx, body, [_matrices(ctx, a)], results, order)
    return tuple(results)


@coder("ms_dispatch::Cholesky", *REALS)
def lower_cholesky(ctx: LoweringContext, a: Tensor) -> Tensor:
    factor, n, kind = ctx.output(), a.shape[-1], c_type(a.dtype)
    body = f"""
        {kind} *lower = &$1;
        memset(lower, 0, {n * n} * sizeof *lower);
        for (int32_t i = 0; i < {n}; i++) {{
          for (int32_t j = 0; j <= i; j++) {{
            {kind} rest = (&$0)[i * {n} + j];
            for (int32_t k = 0; k < j; k++) rest -= lower[i * {n} + k] * lower[j * {n} + k];
            if (i == j && !(rest > 0)) return 1;
            lower[i * {n} + j] = i == j ? sqrt(rest) : rest / lower[j * {n + 1}];
          }}
        }}"""
    loop(ctx, body, [_matrices(ctx, a)], [_matrices(ctx, factor)])
    return factor
