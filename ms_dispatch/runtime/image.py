"""A linked Program: the rows of numbers that csrc/python/loading.cpp reads.

The enums mirror those of csrc/runtime/program.h and shape_program.h, which say what they mean.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.graph.elements import Array
from ms_dispatch.native._native import Function
from ms_dispatch.runtime.externals import Plan
from ms_dispatch.runtime.reporter import Reporter

NONE = -1


class Opcode(enum.IntEnum):
    ADD = 0
    MULTIPLY = 1
    FLOOR_DIVIDE = 2
    MODULO = 3
    MINIMUM = 4
    MAXIMUM = 5
    REAL_OF_INTEGER = 6
    REAL_OF_FLOAT32 = 7
    REAL_ADD = 8
    REAL_MULTIPLY = 9
    REAL_DIVIDE = 10
    ROUND_TO_FLOAT32 = 11
    FLOOR = 12
    REQUIRE_EQUAL = 13
    REQUIRE_NOT_EQUAL = 14
    REQUIRE_AT_LEAST = 15


class StepKind(enum.IntEnum):
    KERNEL = 0
    LABEL = 1
    JUMP = 2
    SWITCH = 3
    APPEND = 4
    ACTIVATE = 5
    SECTION = 6
    SEND = 7
    RECEIVE = 8
    MARK_BEGIN = 9
    MARK_END = 10
    PYTHON = 11
    CALL = 12
    ASSIGN = 13
    COLLECT = 14
    STORE = 15
    DEFERRED = 16


#: An opcode, then the registers of its target and its two operands.
Instruction = tuple[Opcode, int, int, int]
# A Program has many of the next two, and the cycle collector soon stops looking at a plain tuple.
#: Its kind, size word and first step; the buffer that it overwrites, and those below it; its array.
BufferRow = tuple[int, int, int, int, Sequence[int], Array | None]
#: Its object slot, buffer, dtype, type code and rank; the words of its shape, strides and offset;
#: and whether it is all of an input or an output.
OperandRow = tuple[int, int, np.dtype[Any] | None, int, int, int, int, int, bool]


class ParameterRow(NamedTuple):
    dtype: np.dtype[Any] | None
    slot: int
    dims: Sequence[int]


class ProbeRow(NamedTuple):
    argument: int
    axis: int
    element: int
    #: Those of a Padding whose mark is `element`, where the probe counts tokens; else NONE.
    padding_flags: int = NONE


class StepRow(NamedTuple):
    kind: StepKind
    first_operand: int
    input_count: int
    output_count: int
    params_word: int
    param_count: int
    macs_word: int
    stream: int
    argument: int = 0
    targets: Sequence[int] = ()
    kernel_address: int = 0
    #: What the step calls or refers to. For a kernel, it gives the rows of its attributes.
    subject: object = None


class AttributeRow(NamedTuple):
    name: str
    kind: int
    length: int
    values: Array


@dataclass(eq=False, repr=False)
class Image:
    """The executor borrows the objects in these lists, so they must never change."""

    plan: Plan
    #: The Function under each index that a deferred task or a body call holds.
    continuations: Sequence[Function]
    reporter: Reporter
    parameters: list[ParameterRow]
    probes: list[ProbeRow]
    registers: list[int]
    guard_code: list[Instruction]
    layout_code: list[Instruction]
    words: list[int]
    buffers: list[BufferRow]
    operands: list[OperandRow]
    object_slots: list[object]
    steps: list[StepRow]
    allocated: list[int]
    #: The position in `allocated` where the outputs end and the state begins.
    first_state: int
    results: list[int]
    threads: int
    stream_count: int
    event_count: int
    scan_buffer_count: int
    guard_bytes: bool
