"""Reductions, running totals and rankings."""

#: The ops that each module defines.
OPS = {
    "cumulative": "CumProd CumSum LogCumSumExp ms_dispatch::CumExtreme",
    "ordering": """
        ms_dispatch::ArgPartition ms_dispatch::ArgSort ms_dispatch::Partition ms_dispatch::Sort
    """,
    "ranking": "NonMaxSuppression TopK ms_dispatch::SelectBoxes",
    "reduce": """
        ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare
    """,
    "searching": "ms_dispatch::Interp ms_dispatch::SearchSorted",
}
