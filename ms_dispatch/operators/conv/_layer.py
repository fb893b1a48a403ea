"""The geometry of a convolution, by which its algorithms say whether and how fast they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import isqrt, prod
from typing import NamedTuple, TypeVar

from ms_dispatch.graph import Dim, same
from ms_dispatch.lowering.window import WindowAxis, image_axes

Verdict = TypeVar("Verdict")

#: Open sizes are judged in classes that start at so many output pixels. A stride of 2 leads from
#: each to the one before, so the layers of a network change class together, and plans stay few.
_SIZE_CLASSES = (3072, 768, 192, 48, 1)


class Layer(NamedTuple):
    """A convolution of `images` images. `inputs` and `outputs` count the channels of one group."""

    images: Dim
    groups: int
    inputs: int
    outputs: int
    rows: WindowAxis
    columns: WindowAxis
    #: Whether each output reads its own pixel of the input, and no other.
    is_pixelwise: bool

    @property
    def pixels(self) -> Dim:
        return self.images * self.rows.outputs * self.columns.outputs

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == 1

    def has_pixels(self, count: int) -> bool:
        """Whether there are so many outputs. Open sizes must reach the class of that count."""
        pixels = self.pixels
        if not isinstance(pixels, int):
            count = min((start for start in _SIZE_CLASSES if start >= count), default=count)
        return pixels >= count

    def judged(self, judge: Callable[[Layer], Verdict]) -> Verdict:
        """What `judge` says of this layer with plain sizes.

        Open sizes stand at the start of their class. Guards keep the plan to the classes that get
        the same verdict.
        """
        sizes = self.images, self.rows.outputs, self.columns.outputs
        if all(isinstance(size, int) for size in sizes):
            return judge(self)
        verdict, pixels = judge(self._sized_for(_SIZE_CLASSES[0])), self.pixels
        for start, next_start in pairwise(_SIZE_CLASSES):
            smaller = judge(self._sized_for(next_start))
            if smaller != verdict and pixels >= start:
                break
            verdict = smaller
        return verdict

    def _sized_for(self, pixels: int) -> Layer:
        """An open batch grows only where the sides are fixed."""
        sizes = [self.images, self.rows.outputs, self.columns.outputs]
        share = max(1, pixels // max(1, prod(size for size in sizes if isinstance(size, int))))
        open_sides = sum(not isinstance(side, int) for side in sizes[1:])
        side = isqrt(share - 1) + 1 if open_sides == 2 else share
        fillers = 1 if open_sides else share, side, side
        images, height, width = (
            size if isinstance(size, int) else filler
            for size, filler in zip(sizes, fillers, strict=True)
        )
        rows, columns = self.rows._replace(outputs=height), self.columns._replace(outputs=width)
        return self._replace(images=images, rows=rows, columns=columns)


def layer_of(
    shape: Sequence[Dim], slides: Sequence[WindowAxis], groups: int, filters: int
) -> Layer:
    """The convolution of signals, images or volumes of `shape`, as the kernels will meet it."""
    images = shape[0] * slides[0].outputs if len(slides) == 3 else shape[0]
    rows, columns = image_axes(slides)
    if len(slides) > 1 and runs_down_one_column(shape, slides):
        rows, columns = columns, rows
    is_pixelwise = all(
        slide.kernel == slide.stride == 1 and same(slide.before, 0) and same(slide.outputs, size)
        for slide, size in zip(slides[-2:], shape[2:][-2:], strict=True)
    )
    inputs = int(shape[1]) // groups
    return Layer(images, groups, inputs, filters // groups, rows, columns, is_pixelwise)


def runs_down_one_column(shape: Sequence[Dim], slides: Sequence[WindowAxis]) -> bool:
    """Such an image has its axes swapped, as the kernels are fastest along rows."""
    rows, columns = slides[-2:]
    if columns.kernel == 1 < rows.kernel:  # Which algorithms fit depends on it, so it is guarded.
        return bool(shape[-1] == 1 and columns.outputs == 1)
    return same(shape[-1], 1) and same(columns.outputs, 1) and not same(rows.outputs, 1)
