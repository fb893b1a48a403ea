"""All the kernels that fit one call, side by side in pytest-benchmark's own table."""

import ms_dispatch as msd
from pytest_ms_dispatch import each_kernel
from tests.support.models import random

ROWS = (random(128, 384),)
PRODUCT = random(128, 384), msd.pack(random(384, 384), "panels")
LAYER = random(1, 64, 28, 28), msd.pack(random(64, 64, 3, 3), "filter_panels")


@each_kernel("Softmax", ROWS)
def test_softmax(benchmark, kernel):
    benchmark(kernel, *ROWS)


@each_kernel("MatMul", PRODUCT)
def test_product(benchmark, kernel):
    benchmark(kernel, *PRODUCT)


@each_kernel("Conv", LAYER)
def test_convolution(benchmark, kernel):
    benchmark(kernel, *LAYER)
