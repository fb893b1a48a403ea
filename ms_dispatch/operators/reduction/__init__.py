"""Reductions, running totals and rankings."""

#: The ops that each module defines.
OPS = {
    "cumulative": "CumProd CumSum LogCumSumExp",
    "ranking": "NonMaxSuppression TopK ms_dispatch::SelectBoxes",
    "reduce": """
        ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare
    """,
}
