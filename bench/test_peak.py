"""Large products and convolutions beside a loop of bare multiply-adds, on each x86 vector level."""

import ctypes
import subprocess
import timeit
from functools import partial

import pytest

from ms_dispatch import native, runtime
from ms_dispatch.graph import Constant
from ms_dispatch.runtime.profiler import Profiler
from tests.support.cases import native_kernels
from tests.support.models import random

#: Each level's -march and the floats in its vector.
LEVELS = {"avx2": ("x86-64-v3", 8), "avx512": ("x86-64-v4", 16)}
CHAINS = 12
MULTIPLY_ADDS = """
typedef float vector __attribute__((vector_size(4 * LANES)));
void multiply_adds(long turns) {
  vector sums[CHAINS] = {0}, zero = {0};
  for (; turns > 0; turns--) {
    for (int i = 0; i < CHAINS; i++) {
      __asm__ volatile("vfmadd231ps %1, %1, %0" : "+v"(sums[i]) : "v"(zero));
    }
  }
}
"""

STRIDED = {"strides": (2, 2), "pads": (1, 1, 1, 1)}
#: The op, the shapes of the input and of the weights, and the attributes. None suits Winograd.
LAYERS = {
    "768x768 by 768x768": ("MatMul", (768, 768), (768, 768), {}),
    "128x384 by 384x1536": ("MatMul", (128, 384), (384, 1536), {}),
    "Conv 1x1, 256 to 256 channels": ("Conv", (1, 256, 28, 28), (256, 256, 1, 1), {}),
    "Conv 3x3, stride 2, 128 to 256": ("Conv", (1, 128, 56, 56), (256, 128, 3, 3), STRIDED),
    "The same, batch of 32": ("Conv", (32, 128, 28, 28), (256, 128, 3, 3), STRIDED),
}


class ProductTimer(timeit.Timer):
    """Times the tasks that multiply, without the conversions from and to NCHW around them."""

    def __init__(self, plan, x):
        super().__init__()
        self.profiler, self.x = Profiler(runtime.Function(lambda _: plan, threads=1)), x

    def spans(self):
        self.profiler.run([self.x])
        return [span for span in self.profiler.take() if span.macs]

    def timeit(self, number):
        return sum(span.end - span.begin for _ in range(number) for span in self.spans()) / 1e9


@pytest.fixture(scope="module", params=LEVELS)
def peak(request, tmp_path_factory):
    """A level, and a function that does so many floating-point operations as fast as it can."""
    level = request.param
    if level not in native.levels():
        pytest.skip(f"this processor has no {level}")
    march, lanes = LEVELS[level]
    library = tmp_path_factory.mktemp(level) / "peak.so"
    flags = ["-O3", f"-march={march}", f"-DLANES={lanes}", f"-DCHAINS={CHAINS}", "-shared"]
    command = ["cc", *flags, "-xc", "-", "-o", library]
    subprocess.run(command, input=MULTIPLY_ADDS, text=True, check=True)
    loop = ctypes.CDLL(library).multiply_adds
    return level, lambda flops: loop(ctypes.c_long(flops // (2 * lanes * CHAINS)))


@pytest.mark.parametrize("title", LAYERS)
def test_share_of_peak(race, benchmark, peak, title):
    (level, multiply_adds), (op, x_shape, w_shape, attributes) = peak, LAYERS[title]
    x, w = random(*x_shape), random(*w_shape)
    kernel = next(
        each for each in native_kernels(op, [x, w], attributes, (1,)) if each.level == level
    )
    ours = ProductTimer(kernel.runner.plan([True, Constant(w)], attributes, [x]), x)
    flops = 2 * sum(span.macs for span in ours.spans())
    group, bare = "Share of the multiply-add peak", partial(multiply_adds, flops)
    times = race(group, f"{title}, {level}", rounds=25, ours=ours, peak=bare)
    # Whatever shares the core slows a real kernel more than the bare loop, so the best counts too.
    best = min(times["ours"])
    benchmark.extra_info["columns"] = {
        "Best GFLOP/s": f"{flops / best / 1e9:.0f}",
        "Best, of the best peak": f"{min(times['peak']) / best:.0%}",
        "Median, of the peak": f"{benchmark.extra_info['speedups']['peak']:.0%}",
    }
