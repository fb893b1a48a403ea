"""Remakes the table in docs/operators.md from the op definitions.

python tools/operator_table.py
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from onnx import defs

from ms_dispatch import operators
from ms_dispatch.graph import Node
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.plan import control_flow

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
BEGIN, END = "<!-- table -->", "<!-- end of table -->"
#: The page lists the ops up to these opsets, so that it does not depend on the onnx installed.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
WAYS = ("native", "composite", "reference", "refused")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


def native_types(definition: Operator) -> str:
    if not definition.has_lowering:
        return ""
    kernels = [
        kernel for kernel in definition.publish().kernels if kernel.native and kernel.builtin
    ]
    names = {str(kernel.place.precision) for kernel in kernels if kernel.place.target == "cpu"}
    if "any" in names:
        return "any"
    if names.issuperset(INTEGERS):
        names = names.difference(INTEGERS) | {"integers"}
    elif names.issuperset(INTEGERS[:-1]):
        names = names.difference(INTEGERS) | {"integers but uint64"}
    return ", ".join(sorted(names))


def support(key: str, schema: defs.OpSchema) -> tuple[str, str]:
    """How an op runs, and the types that its native kernels take."""
    if key == "Constant" or control_flow.handles(Node(key, [], [])):
        return "native", "any"
    definition = operators.load(key)
    if definition is None:
        has_body = schema.has_function or schema.has_context_dependent_function
        return "composite" if has_body else "refused", ""
    if types := native_types(definition):
        return "native", types
    if definition.object_kernel:
        return "native", "objects"
    return "composite" if definition.expand else "reference", ""


def table() -> str:
    newest = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if schema.since_version <= NEWEST_OPSETS.get(schema.domain, 0):
            newest[schema.domain, schema.name] = schema
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (domain, name), schema in sorted(newest.items()):
        key = f"{domain}::{name}" if domain else name
        groups[support(key, schema)].append(key)
    rows = [("Runs as", "Native types", "Ops"), ("---",) * 3]
    for way, types in sorted(groups, key=lambda group: (WAYS.index(group[0]), group[1])):
        rows.append((way, types, ", ".join(groups[way, types])))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def remade_page() -> str:
    before, _, rest = PAGE.read_text().partition(BEGIN)
    return f"{before}{BEGIN}\n{table()}{END}{rest.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(remade_page())
