"""MLPerf Tiny's int8 models as firmware: RAM, and instructions as QEMU counts them."""

import pytest

import ms_dispatch as msd
from tests.support.exported import CORES, instructions
from tests.support.needs import shared
from tests.support.tiny import CMSIS_NN, TFLITE_MICRO

TITLES = {
    "kws_int8": "Keyword spotting",
    "vww_int8": "Visual wake word",
    "resnet8_int8": "ResNet-8",
    "ad_int8": "Anomaly detection",
}


@pytest.mark.parametrize("name", TITLES)
def test_firmware(benchmark, tmp_path, name):
    benchmark.group = "Firmware, int8"
    arguments = shared("models", f"{name}.onnx"), tmp_path
    report = benchmark.pedantic(msd.export_c, arguments, {"target": "cortex-m"})
    columns = {"RAM": f"{report.ram_bytes:,} B", "TFLite Micro's": f"{TFLITE_MICRO[name]:,} B"}
    for core in CORES:
        count, label = instructions(tmp_path, core), core.upper()
        columns[f"{label} instructions"] = f"{count:,}"
        columns[f"Against CMSIS-NN, {label}"] = f"{CMSIS_NN[core][name] / count:.2f}x"
    benchmark.extra_info.update(title=TITLES[name], columns=columns)
