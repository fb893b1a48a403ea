"""Writes small stateful programs at random."""

import random

_HEADER = """\
import math
import numpy as np

GAIN = 0.5


def blend(a, b, share=0.25):
    return a * share + b * (1 - share)


class Model:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.h, self.w = np.linspace(-1, 1, 4), np.arange(4.0)
        self.m = np.arange(16.0).reshape(4, 4) / 20 - 0.3
        self.t, self.level, self.on = 0, 0.25, True
        self.log, self.table = [], {"count": 1, "bias": np.full(4, 0.1)}

    def step(self, x, xs, n, rate):
        u, v, i, s = x * 1, self.h, n, rate
        found = []
"""
#: Templates by what they give. A field names what to put there: a Vector of four floats, a
#: vector that can be Written to, an Integer, a Float, a Condition, or a vector of any Length.
_EXPRESSIONS = {
    "W": ["u", "v", "x", "self.h", "self.w", "self.table['bias']"],
    "V": [
        *("{W}", "{W}", "self.m[{I} % 4]", "self.m[:, {I} % 4]", "{V}[::-1]", "{V}.copy()"),
        *("np.tanh({V} * {F})", "({V} / 2 - {V} / 2)", "np.sin(self.m @ {V})", "blend({V}, {V})"),
        *("np.where({V} > 0.123, {V}, {F})", "np.roll({V}, {I})", "({V} if {C} else {V})"),
        *("np.array([{F}, {F}, 1.0, {I} % 3])", "np.sort({V})", "np.cumsum({V} / 4)"),
    ],
    "L": [
        "xs",
        "xs[1:]",
        "xs[:{I}]",
        "xs[xs > 0.123]",
        "{V}",
        "np.cos({L})",
        "np.append({L}, {F})",
    ],
    "I": [
        *("i", "n", "self.t", "2", "-1", "self.table['count']", "len({L})", "len(found)"),
        *(
            "({I} + {I}) % 7",
            "({I} // 2)",
            "min({I}, 3)",
            "int({F} * 2.77 + 0.123) % 5",
            "int({C})",
        ),
    ],
    "F": [
        *("s", "rate", "self.level", "GAIN", "0.75", "{V}[{I} % 4]", "xs[{I}]", "{V}.mean()"),
        *("math.sin({F})", "float({L}.sum()) / 9", "max({F}, {F})", "({F} + {F}) / 2", "{I} / 8"),
        *("sum(found) / 50", "abs({F})", "({F} if {C} else {F})", "math.tanh({F} * {F})"),
    ],
    "C": [
        *("self.on", "{F} > 0.123", "{I} < {I}", "{I} % 2 == 0", "not {C}", "({C} and {C})"),
        *("({C} or {C})", "({V} > 0.321).any()", "bool(found)"),
    ],
}
_STATEMENTS = [
    *("u = {V}", "v = {V}", "u, v = v, u", "self.h = {V}", "self.table['bias'] = {V} * 0.5"),
    *("{W}[{I} % 4] = {F}", "{W}[1:3] = {V}[2:]", "{W} *= 0.5", "{W}[:] = {V}", "xs[{I}:] *= 0.9"),
    *("self.m[{I} % 4] = {V}", "self.m[{I} % 4, 1:] -= 0.1", "u[u > 0.123] = {F}", "i = {I}"),
    *(
        "s = {F}",
        "self.t += 1",
        "self.level = {F}",
        "self.on = {C}",
        "found.append({F})",
        "found.append({I})",
    ),
    *("self.table['count'] = {I}", "self.log.append(float({F}))", "s = self.rng.random()"),
]
_BLOCKS = ["if {C}:", "if {C}:", "for i in range({I} % 11):", "for s in {L}:", "for i in range(2):"]
_RESULT = "return {V}, {F}, {I}, {L}, found"


class _Writer:
    def __init__(self, seed):
        self.random, self.depth = random.Random(seed), 0

    def __getitem__(self, kind):
        options = _EXPRESSIONS[kind]
        if self.depth >= 2:
            options = [each for each in options if "{" not in each.replace("{W}", "")]
        return self.filled(self.random.choice(options))

    def filled(self, template):
        self.depth += 1
        text = template.format_map(self)
        self.depth -= 1
        return text

    def block(self, count, nesting, in_loop):
        for _ in range(count):
            chance = self.random.random()
            if chance < 0.25 and nesting < 2:
                head = self.random.choice(_BLOCKS)
                inner = (nesting + 1, in_loop or head.startswith("for"))
                yield self.filled(head)
                yield from (f"    {line}" for line in self.block(self.random.randint(1, 3), *inner))
                if self.random.random() < 0.3:
                    yield "else:"
                    yield from (f"    {line}" for line in self.block(1, nesting + 1, in_loop))
            elif chance < 0.33 and nesting:
                jump = self.random.choice([_RESULT, *["break", "continue"] * in_loop])
                yield self.filled("if {C}: " + jump)
            else:
                yield self.filled(self.random.choice(_STATEMENTS))


def source(seed):
    """A module with a class `Model`, whose method is `step(x, xs, n, rate)`."""
    writer = _Writer(seed)
    lines = [*writer.block(writer.random.randint(2, 6), 0, False), writer.filled(_RESULT)]
    return _HEADER + "".join(f"        {line}\n" for line in lines)
