"""The subcommands about ops and kernels: `kernels` and `check`."""

from __future__ import annotations

from argparse import Namespace

from ms_dispatch import dispatch, operators
from ms_dispatch.cli.output import Row, print_json, print_table, progress
from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.checking import check as check_op
from ms_dispatch.errors import CheckError, Error


def _all_ops() -> list[dispatch.OpEntry]:
    operators.load_all()
    return sorted(dispatch.all_ops(), key=lambda op: ("::" in op.key, op.key))


def _tuned(op: dispatch.OpEntry) -> list[dispatch.KernelEntry]:
    return [kernel for kernel in op.kernels if kernel is not op.reference]


def list_kernels(options: Namespace) -> int:
    if options.op:
        kernels = sorted(need_op(options.op).kernels, key=lambda kernel: kernel.precedence)
        rows = list(map(_kernel_row, kernels))
    else:
        rows = list(map(_op_row, _all_ops()))
    (print_json if options.json else print_table)(rows)
    return 0


def _op_row(op: dispatch.OpEntry) -> Row:
    definition = operators.load(op.key) if op.builtin else None
    is_composite = definition is not None and definition.expand is not None
    return {
        "op": op.key,
        "runs_as": "kernels" if _tuned(op) else "other ops" if is_composite else "reference",
        "kernels": len(op.kernels),
        "precisions": ", ".join(sorted({kernel.place.precision for kernel in _tuned(op)})),
    }


def _kernel_row(kernel: dispatch.KernelEntry) -> Row:
    return {
        "kernel": kernel.name,
        **kernel.place._asdict(),
        "priority": kernel.priority,
        "native": kernel.native,
        "source": kernel.source,
    }


def check(options: Namespace) -> int:
    """Raises, after the report, if a kernel is wrong or could not be checked."""
    ops = list(map(need_op, options.ops)) or [*filter(_can_be_checked, _all_ops())]
    rows = [_check(op) for op in progress(ops, "Checking kernels")]
    failed = [row["op"] for row in rows if row["problem"]]
    if options.json:
        print_json(rows)
    else:
        print_table(rows)
        checked, kernels = (sum(row[key] for row in rows) for key in ("passed", "kernels"))
        print(f"{checked} of the {kernels} kernels of {len(rows)} ops were run and agree.")
    if failed:
        raise CheckError(f"the check failed for {', '.join(failed)}")
    return 0


def _can_be_checked(op: dispatch.OpEntry) -> bool:
    """A random op has no one right answer."""
    definition = operators.load(op.key) if op.builtin else None
    return definition is not None and definition.pure and bool(_tuned(op))


def _check(op: dispatch.OpEntry) -> Row:
    try:
        passed, problem = len(check_op(op.public)), None
    except Error as error:
        passed, problem = 0, str(error).partition("\n")[0]
    return {"op": op.key, "kernels": len(_tuned(op)), "passed": passed, "problem": problem}
