import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.models import random

modes = pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
paddings = pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])


@modes
@paddings
@pytest.mark.parametrize("aligns", [0, 1])
def test_grids_of_one_to_three_axes(mode, padding, aligns):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": aligns}
    for shape in [(2, 1, 5), (2, 19, 4, 7), (1, 3, 1, 3, 4)]:
        rank = len(shape) - 2
        grid = 1.5 * random(shape[0], *[5] * rank, rank)
        check_op("GridSample", random(*shape), grid, atol=1e-5, threads=(1,), **attributes)


@modes
@paddings
def test_wild_coordinates_stay_inside_the_image(mode, padding):
    grid = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e20, 0]).reshape(1, 1, 3, 2)
    result = check_op("GridSample", random(1, 2, 3, 4), grid, mode=mode, padding_mode=padding)
    assert np.isfinite(result).all()


def test_threads_share_a_large_grid():
    check_op("GridSample", random(3, 8, 9, 9), random(3, 30, 31, 2), atol=1e-5)


def regions(count):
    """Some reach outside the image, and some are inside out."""
    corners = np.random.default_rng(count).uniform(-6, 30, (count, 4)).astype(np.float32)
    corners[::2] = np.sort(corners[::2].reshape(-1, 2, 2), 1).reshape(-1, 4)
    return corners, np.arange(count) % 2


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [0, 2, 5])
def test_regions_are_pooled(mode, transformation, ratio):
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    attributes |= {"output_height": 3, "output_width": 2, "sampling_ratio": ratio}
    x = random(2, 37, 9, 12)
    check_op("RoiAlign", x, *regions(40), spatial_scale=0.5, atol=1e-5, **attributes)


@pytest.mark.parametrize("place", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("corner", "image", "message"),
    [(1, 2, "out of range"), (1, -1, "out of range"), (1e30, 0, "large"), (np.nan, 0, "large")],
)
def test_a_wild_region_is_an_error(place, corner, image, message):
    with msd.use(place), pytest.raises(msd.Error, match=message):
        msd.ops.roi_align(random(2, 1, 4, 4), np.float32([[0, 0, corner, 1]]), [image])
