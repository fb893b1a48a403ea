"""The `race` fixture: times ours with pytest-benchmark, and beside its peers in turns."""

import contextlib
import importlib.metadata
import os
import statistics
import time
import timeit

# Set before anything imports onnxruntime or NumPy.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A benchmark of the cache names a folder of its own.
os.environ["MS_DISPATCH_CACHE"] = "off"

import pytest

ROUNDS = 9
SECONDS_PER_TURN = 0.04
SECONDS_PER_SAMPLE = 2e-4
RESULTS = pytest.StashKey[list]()


def seconds_per_call(timer):
    number = max(1, int(SECONDS_PER_SAMPLE / (timer.timeit(1) + 1e-9)))
    samples, end = [], time.perf_counter() + SECONDS_PER_TURN
    while len(samples) < 2 or time.perf_counter() < end:
        samples.append(timer.timeit(number) / number)
    return statistics.median_low(samples)


def spread(ratios):
    """The median distance from the median, as a share of it."""
    middle = statistics.median(ratios)
    return statistics.median(abs(each - middle) for each in ratios) / middle


@pytest.fixture
def race(benchmark, request):
    """`race(group, title, ours=f, peer=g, ...)` records each one's time, and our speed-ups.

    A contender is a function or a `timeit.Timer`. Absolute times drift on a shared machine, so a
    speed-up is the median of the ratios within rounds. `pause` lets spinning threads fall asleep
    between turns. `flops` is the arithmetic in one call. It returns each one's time in each round.
    """

    def run(group, title, *, pause=0.0, flops=None, rounds=ROUNDS, **contenders):
        timers = {
            name: call if isinstance(call, timeit.Timer) else timeit.Timer(call)
            for name, call in contenders.items()
        }
        benchmark.group = group
        benchmark.pedantic(timers["ours"].timeit, (1,), rounds=5, warmup_rounds=1)
        times = {name: [] for name in timers}
        for _ in range(rounds):
            for name, timer in timers.items():
                time.sleep(pause)
                times[name].append(seconds_per_call(timer))
        ours = times["ours"]
        ratios = {
            name: [theirs / mine for mine, theirs in zip(ours, each, strict=True)]
            for name, each in times.items()
            if name != "ours"
        }
        speedups = {name: statistics.median(each) for name, each in ratios.items()}
        spreads = {name: spread(each) for name, each in ratios.items()}
        result = {"title": title, "seconds": statistics.median(ours), "speedups": speedups}
        benchmark.extra_info.update(result, flops=flops, spreads=spreads)
        request.config.stash.setdefault(RESULTS, []).append((group, result))
        return times

    return run


def pytest_terminal_summary(terminalreporter, config):
    for group, result in config.stash.get(RESULTS, []):
        against = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in result["speedups"].items())
        microseconds = result["seconds"] * 1e6
        terminalreporter.line(f"{group}: {result['title']}: {microseconds:,.3f} us  {against}")


def pytest_benchmark_update_machine_info(config, machine_info):
    from ms_dispatch import native

    setup = [f"ISA level {native.levels()[-1]}"]
    for package in ("numpy", "numba", "onnxruntime", "openvino"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            setup.append(f"{package} {importlib.metadata.version(package)}")
    machine_info["setup"] = ", ".join(setup)
