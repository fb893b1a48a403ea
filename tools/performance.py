"""Remakes the tables in docs/performance.md and the README's chart from pytest-benchmark's runs.

python tools/performance.py build/bench.json [build/bench-no-gil.json]
"""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
BEGIN, END = "<!-- tables -->", "<!-- end of tables -->"
CHARTED = "Models, one thread"
#: What the names of tables start with, in the page's order. Any others come after these.
ORDER = (
    CHARTED,
    "Models",
    "Padded",
    "Token",
    "Start-up",
    "Loading",
    "Planning",
    "Peak",
    "Captured",
)
#: Users do not choose by these, so the page has only a summary of each, and its losses.
PARTS = (
    *("Convolution", "Matrix products", "Attention", "Recurrent layers"),
    *("Single ops, one thread", "Executor", "Packing"),
)
#: This has no peer, and is for whoever tunes a kernel.
LEFT_OUT = ("Share of the multiply-add peak",)
COLOURS = {"onnxruntime": "#2563eb", "OpenVINO": "#94a3b8"}
LEAST_SHOWN_SPREAD = 0.02

Result = dict[str, Any]


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def is_loss(ratio: float) -> bool:
    return round(ratio, 2) < 1


def speedup(ratio: float) -> str:
    return f"**{ratio:.2f}x**" if is_loss(ratio) else f"{ratio:.2f}x"


def cells(result: Result) -> dict[str, str]:
    """A result's columns. A loss is set in bold."""
    if "columns" in result:
        return dict(result["columns"])
    row = {"Time": duration(result["seconds"])}
    if result.get("flops"):
        row["GFLOP/s"] = f"{result['flops'] / result['seconds'] / 1e9:.3g}"
    if "tokens_per_second" in result:
        row["Tokens/s"] = f"{result['tokens_per_second']:,.0f}"
    for peer, ratio in result["speedups"].items():
        row[f"Against {peer}"] = speedup(ratio)
        if (spread := result.get("spreads", {}).get(peer, 0)) >= LEAST_SHOWN_SPREAD:
            row[f"Against {peer}"] += f" ±{spread:.0%}"
    return row


def table(group: str, results: list[Result]) -> str:
    rows = [cells(result) for result in results]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    for result, row in zip(results, rows, strict=True):
        lines.append([result["title"], *(row.get(name, "") for name in columns)])
    return f"### {group}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def summaries(group: str, results: list[Result]) -> Iterator[Result]:
    """A row for each peer, with the range of our speed-ups."""
    for peer in dict.fromkeys(peer for result in results for peer in result["speedups"]):
        ratios = [each["speedups"][peer] for each in results if peer in each["speedups"]]
        figures = {"Least": min(ratios), "Median": statistics.median(ratios), "Most": max(ratios)}
        columns = {name: speedup(ratio) for name, ratio in figures.items()}
        yield {
            "title": f"{group}, against {peer}",
            "columns": {"Cases": str(len(ratios))} | columns,
        }


def tables_of(groups: dict[str, list[Result]]) -> list[str]:
    def rank(group: str) -> int:
        return next((at for at, start in enumerate(ORDER) if group.startswith(start)), len(ORDER))

    whole = sorted((group for group in groups if group not in PARTS + LEFT_OUT), key=rank)
    parts = {group: groups[group] for group in PARTS if group in groups}
    losses = [
        result | {"title": f"{group}: {result['title']}", "flops": None}
        for group, results in parts.items()
        for result in results
        if any(map(is_loss, result["speedups"].values()))
    ]
    return [
        *(table(group, groups[group]) for group in whole),
        table("Single kernels", [row for each in parts.items() for row in summaries(*each)]),
        table("Every loss among single kernels", losses),
    ]


def chart(results: list[Result]) -> str:
    """Horizontal bars of our speed-up over each peer, as SVG."""
    left, width, top, pitch, longest = 190, 490, 56, 30, 6.0
    height = top + pitch * len(results) + 16

    def text(x: float, y: float, words: str, extra: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{escape(words)}</text>'

    def bar(x: float, y: float, length: float, peer: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="11" fill="{COLOURS[peer]}"/>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {height}" '
        'font-family="sans-serif" font-size="12" fill="#0f172a">',
        f'<rect width="780" height="{height}" fill="white"/>',
        text(12, 22, "How many times faster ms_dispatch is, on one thread", 'font-size="15"'),
    ]
    for index, peer in enumerate(COLOURS):
        x = left + 150 * index
        parts += [bar(x, 33, 11, peer), text(x + 16, 43, f"than {peer}")]
    for row, result in enumerate(results):
        y = top + pitch * row
        parts.append(text(left - 8, y + 16, result["title"], 'text-anchor="end"'))
        for index, peer in enumerate(COLOURS):
            if ratio := result["speedups"].get(peer):
                length = width * min(ratio, longest) / longest
                label = f"{ratio:.2f}x" + (" (cut off)" if ratio > longest else "")
                parts.append(bar(left, y + 12 * index, length, peer))
                parts.append(text(left + length + 4, y + 12 * index + 9, label, 'font-size="10"'))
    even = left + width / longest
    parts.append(f'<path d="M{even:.0f} {top - 4}V{height - 14}" stroke="#0f172a" opacity=".5"/>')
    parts.append(text(even, height - 3, "1x", 'text-anchor="middle" font-size="10"'))
    return "\n".join([*parts, "</svg>\n"])


def main(paths: list[str]) -> None:
    runs = [json.loads(Path(path).read_text()) for path in paths]
    groups: dict[str, list[Result]] = defaultdict(list)
    for benchmark in (each for run in runs for each in run["benchmarks"]):
        if "title" in benchmark["extra_info"]:
            groups[benchmark["group"]].append(benchmark["extra_info"])
    machine = runs[0]["machine_info"]
    hardware = (
        f"Measured on {machine['cpu']['brand_raw']} ({machine['cpu']['count']} cores), "
        f"Python {machine['python_version']}, {machine['setup']}.\n"
    )
    tables = "\n".join([hardware, *tables_of(groups)])
    page = DOCS / "performance.md"
    before, _, rest = page.read_text().partition(BEGIN)
    page.write_text(f"{before}{BEGIN}\n\n{tables}\n{END}{rest.partition(END)[2]}")
    (DOCS / "performance.svg").write_text(chart(groups[CHARTED]))


if __name__ == "__main__":
    main(sys.argv[1:])
