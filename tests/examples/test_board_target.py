"""The example of an export target from outside the package."""

import sys

from tests.support.exported import run_selftest, shell
from tests.support.needs import ROOT


def test_the_board_keeps_helium_and_adds_no_copies(tmp_path):
    printed = shell(sys.executable, ROOT / "examples/board_target/export.py", tmp_path).stdout
    *layers, _, ram = printed.splitlines()
    assert layers == ["Conv: HeliumConvCoder", "LeakyRelu: BoardLeakyRelu", "Conv: HeliumConvCoder"]
    assert int(ram.split()[0].replace(",", "")) < 30 * 30 * 8 * 4 / 2
    assert "passed" in run_selftest(tmp_path, core="m55").stdout
