"""Which positions of a padded batch are worked on. csrc's token_spans.h has the same rule."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ms_dispatch.graph.elements import Array

#: The types of array that can mark padding.
MARK_TYPES = ("bool", "int32", "int64", "float32")


class Padding(NamedTuple):
    """How a [batch, positions] array marks its padding.

    Only a row whose real tokens form one run is trimmed to it. Any other is worked on whole, as
    the model has it: one with holes, with no real token, or with marks of neither kind.
    """

    #: What a padded position holds.
    mark: int = 0
    #: Whether the real tokens hold `1 - mark`, as in a mask. Else they hold anything but `mark`.
    is_binary: bool = True
    #: Whether a row that starts with padding is left whole too.
    is_anchored: bool = False

    @property
    def flags(self) -> int:
        return self.is_binary + 2 * self.is_anchored

    def spans(self, marks: Array) -> Array:
        """For each row: where its tokens start, their number, and that of all earlier rows."""
        if marks.dtype.kind == "f":
            marks = np.where((marks == 0) & ~np.signbit(marks), 0, np.where(marks == 1, 1, -1))
        is_padded = marks == self.mark
        is_real = marks == 1 - self.mark if self.is_binary else ~is_padded
        starts = np.logical_and.accumulate(is_padded, axis=1).sum(1)
        trailing = np.logical_and.accumulate(is_padded[:, ::-1], axis=1).sum(1)
        lengths = marks.shape[1] - starts - trailing
        is_trimmed = (is_real.sum(1) == lengths) & ~(self.is_anchored & (starts > 0))
        lengths = np.where(is_trimmed, lengths, marks.shape[1])
        columns = starts * is_trimmed, lengths, np.cumsum(lengths) - lengths
        return np.stack(columns, axis=1).astype(np.int64)
