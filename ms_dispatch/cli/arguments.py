"""The command's grammar. Each subcommand names the module and the function that carry it out."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Sequence
from typing import NoReturn, TypeAlias

from ms_dispatch import __version__
from ms_dispatch.settings import SPELLINGS
from ms_dispatch.text import printable

_USAGE_ERROR = 2
_Commands: TypeAlias = "argparse._SubParsersAction[_Parser]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = printable(message)
        self.exit(_USAGE_ERROR, f"ms-dispatch: error: {message} (see `{self.prog} --help`)\n")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    sizes = sizes.strip("[]() ").removesuffix(",")
    parts = sizes.replace("x", ",").split(",") if sizes else []
    if not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like NAME=1,3,224,224 or DIM=8")
    return name, tuple(map(int, parts))


def _pair(form: str, text: str) -> tuple[str, str]:
    left, separator, right = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not like {form}")
    return left, right


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")


def _existing(text: str) -> str:
    if not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return text


def _shared_options() -> tuple[_Parser, ...]:
    """The options of any report, of any command on a model, and of those that run it or plan."""
    report = _Parser(add_help=False)
    # With a default, the action in `cache --json list` would undo the option before it.
    report.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, not tables"
    )
    model = _Parser(add_help=False, parents=[report])
    model.add_argument("model", metavar="MODEL", help="an .onnx file")
    model.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="an input's shape (x=1,3,48,320) or a named dim's size (batch=8); others are 1",
    )
    model.add_argument(
        "--threads", type=_count, default=1, metavar="N", help="for each kernel; default: 1"
    )
    fed = _Parser(add_help=False, parents=[model])
    fed.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]SOURCE",
        help="a .npy, .npz, .json or .pb file, or JSON (sr=16000); other inputs are generated",
    )
    fed.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the generated inputs; default: 0"
    )
    planned = _Parser(add_help=False)
    planned.add_argument(
        "--tuning", type=_existing, metavar="FILE", help="pin the kernels that `tune` saved there"
    )
    planned.add_argument(
        "--matmul-precision",
        choices=list(SPELLINGS["matmul_precision"]),
        help="high and medium let a CPU with AMX multiply in bfloat16; default: highest",
    )
    return report, model, fed, planned


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="ms-dispatch", description="Run, explain, check and export ONNX models.")
    parser.add_argument("--version", action="version", version=f"ms-dispatch {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    report, model, fed, planned = _shared_options()

    def add(
        name: str, handler: str, summary: str, *shared: _Parser, under: _Commands = commands
    ) -> _Parser:
        command = under.add_parser(name, help=summary, description=summary, parents=shared)
        command.set_defaults(handler=handler.split("."))
        return command

    command = add("kernels", "registry.list_kernels", "list the ops, or one op's kernels", report)
    command.add_argument("op", nargs="?", metavar="OP", help="as ONNX spells it, such as MatMul")

    command = add("check", "registry.check", "check every kernel against its reference", report)
    command.add_argument("ops", nargs="*", metavar="OP", help="only these ops")

    command = add("run", "models.run", "run a model and summarise its outputs", fed, planned)
    command.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="save the outputs as .npz or .json, or one as .npy or .pb",
    )

    command = add(
        "explain", "explain.explain", "show each task's kernel, reason and time", fed, planned
    )
    command.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help="write one self-contained page; by default MODEL's name with .html, in this folder",
    )

    command = add(
        "bench", "bench.bench", "time a model, beside onnxruntime if installed", fed, planned
    )
    command.add_argument(
        "--seconds", type=_amount, default=2.0, metavar="S", help="for each engine; default: 2"
    )

    command = add("tune", "tune.tune", "find and save the fastest kernel for each node", fed)
    command.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the tuning file, which is made or added to",
    )

    command = add(
        "compare",
        "models.compare",
        "find the first node whose result differs from NumPy's",
        fed,
        planned,
    )
    command.add_argument(
        "--tolerance",
        type=_amount,
        metavar="T",
        help="as a share of a tensor's largest element; default for float32: 0.001",
    )

    command = add("export", "models.export", "write a model as C source", model)
    command.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the folder for the C"
    )
    command.add_argument(
        "--name", default="net", help="the prefix of files and symbols; default: net"
    )
    command.add_argument(
        "--target", default="portable", help="portable (the default), cortex-m, host, or a plugin's"
    )
    command.add_argument(
        "--state",
        type=functools.partial(_pair, "OUTPUT=INPUT"),
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="an output that is kept as an input of the next run",
    )
    command.add_argument(
        "--constant",
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help="an input that is fixed for good: JSON (sr=16000), or a file as for `run -i`",
    )

    command = add("cache", "cache.list_items", "list, clear or fill the plan cache", report)
    actions = command.add_subparsers(metavar="ACTION")
    add("list", "cache.list_items", "list what it holds; the default", report, under=actions)
    add("clear", "cache.clear", "remove all that it holds", report, under=actions)
    command = add(
        "fill", "cache.fill", "run a model once, and keep its plans", fed, planned, under=actions
    )
    command.add_argument("--shared", action="store_true", help="let other users read its entry")
    command.add_argument(
        "--config",
        type=functools.partial(_pair, "KEY=VALUE"),
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a config entry that the sessions will have",
    )

    command = add(
        "exec", "scripts.execute", "run a Python program with onnxruntime swapped out", planned
    )
    command.add_argument(
        "--skip-padding",
        action="store_true",
        default=None,
        help="do no work on padded positions, which become zeros in the outputs",
    )
    command.add_argument("script", type=_existing, metavar="SCRIPT", help="a Python file")
    command.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARG", help="its own"
    ).required = False
    words = _keeping_the_model(sys.argv[1:] if argv is None else argv)
    return parser.parse_args(words, argparse.Namespace(json=False))


def _keeping_the_model(words: Sequence[str]) -> list[str]:
    """In `explain --html net.onnx`, the option's optional value must not swallow the model."""
    pairs = itertools.zip_longest(words, words[1:], fillvalue="")
    is_explain = list(words[:1]) == ["explain"]
    return [
        "--html=" if is_explain and word == "--html" and following.endswith(".onnx") else word
        for word, following in pairs
    ]
