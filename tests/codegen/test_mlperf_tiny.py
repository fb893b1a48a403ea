"""MLPerf Tiny's int8 models on a Cortex-M4. Under QEMU, instruction counts are exact."""

import pytest

import ms_dispatch as msd
from tests.support.exported import run_program, run_selftest
from tests.support.needs import shared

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


@pytest.mark.parametrize("name", BUDGETS)
def test_it_is_right_and_within_budget(tmp_path, name):
    most_bytes, most_instructions = BUDGETS[name]
    report = msd.export_c(shared("models", f"{name}.onnx"), tmp_path, target="cortex-m")
    assert report.ram_bytes <= most_bytes
    assert "passed" in run_selftest(tmp_path, on_m4=True).stdout
    (tmp_path / "main.c").write_text(COUNTER)
    ticks = int(run_program(tmp_path, tmp_path.glob("*.c"), on_m4=True).stdout)
    assert report.macs / 2 < ticks * INSTRUCTIONS_PER_TICK <= most_instructions
