"""8-bit networks on a Cortex-M4. Under QEMU, instruction counts are exact."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import run_program, run_selftest
from tests.support.needs import shared
from tests.support.quantized import Layer

#: Bytes of RAM that TensorFlow Lite Micro takes (less for vww), and CMSIS-NN's instructions.
BUDGETS = {
    "kws_int8": (24_272, 7_700_000),
    "vww_int8": (60_000, 24_090_000),
    "resnet8_int8": (55_984, 29_860_000),
    "ad_int8": (3_984, 580_000),
}
INSTRUCTIONS_PER_TICK = 40

COUNTER = r"""
#include <stdio.h>
#include "net.h"

static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(64)));

int main(void) {
  enum { CONTROL, RELOAD, VALUE };
  volatile uint32_t *const systick = (volatile uint32_t *)0xE000E010;
  systick[RELOAD] = 0xFFFFFF;
  systick[CONTROL] = 5;
  while (!systick[VALUE]) {}
  const uint32_t before = systick[VALUE];
  const int status = net_run(arena);
  printf("%lu\n", (unsigned long)(before - systick[VALUE]));
  return status;
}
"""


def instructions(folder):
    (folder / "main.c").write_text(COUNTER)
    return int(run_program(folder, folder.glob("*.c"), on_m4=True).stdout) * INSTRUCTIONS_PER_TICK


def separable_block():
    """One of the keyword spotter's four: a depthwise and a pointwise layer on 25x5x64."""
    net = Layer(np.int8)
    x = net.input(1, 64, 25, 5)
    x = net.add("Conv", x, net.weights(64, 1, 3, 3, axis=0), net.bias(64), group=64, pads=[1] * 4)
    step = np.float32(0.05), net.zero(-128)
    x = net.add("DequantizeLinear", net.add("QuantizeLinear", x, *step), *step)
    return net.finish(net.add("Conv", x, net.weights(64, 64, 1, 1, axis=0), net.bias(64)), 0.2)[0]


def test_a_separable_block_is_right_and_within_its_share_of_the_budget(tmp_path):
    report = msd.export_c(separable_block(), tmp_path, target="cortex-m")
    assert report.ram_bytes <= 2 * 25 * 5 * 64 + 256
    assert "passed" in run_selftest(tmp_path, on_m4=True).stdout
    assert report.macs / 2 < instructions(tmp_path) <= BUDGETS["kws_int8"][1] / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", BUDGETS)
def test_mlperf_tiny_is_right_and_within_budget(tmp_path, name):
    most_bytes, most_instructions = BUDGETS[name]
    report = msd.export_c(shared("models", f"{name}.onnx"), tmp_path, target="cortex-m")
    assert report.ram_bytes <= most_bytes
    assert "passed" in run_selftest(tmp_path, on_m4=True).stdout
    assert report.macs / 2 < instructions(tmp_path) <= most_instructions
