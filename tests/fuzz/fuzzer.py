"""Loads, plans and runs spoiled models. Each must give outputs or an `msd.Error`, and soon.

    python -m tests.fuzz.fuzzer FIRST COUNT [--node-tests] [--show]

A case follows from its number alone. Cases run in a forked child, so a crash names its case.
"""

import argparse
import collections
import faulthandler
import os
import random
import signal
import sys
import threading
import traceback
import warnings

import numpy as np
import onnx

import ms_dispatch as msd
from ms_dispatch import importer, operators, plan, runtime
from ms_dispatch.ort.feeds import prepare
from tests.fuzz import seeds
from tests.fuzz.mutations import mutated
from tests.support.memory import cap_memory

#: A model may loop for ever, so a run is asked to stop; anything that then goes on is a hang.
_STOP_SECONDS, _HANG_CPU_SECONDS = 2, 20
_SPARE_BYTES = 1 << 30


def spoiled(number, originals):
    rng = random.Random(number)
    return mutated(rng.choice(originals), rng)


def attempt(content, feeds):
    """As a session does it, but with guard bytes round each buffer."""
    graph = importer.load(content).graph
    planner = plan.Planner(graph, plan.Snapshot())
    function = runtime.Function(planner.plan, threads=1, guard_bytes=True)
    if (draft := planner.draft()) is not None:
        function.add(draft)
    control = runtime.RunControl()
    timer = threading.Timer(_STOP_SECONDS, setattr, (control, "terminate", True))
    timer.start()
    try:
        function.run(prepare(graph.inputs, feeds), control)
    finally:
        timer.cancel()


def outcome(content, feeds):
    try:
        attempt(content, feeds)
    except msd.Error as error:
        return f"fault: {error}" if "it wrote outside" in str(error) else "refused"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"fault: {error!r} at {place.filename}:{place.lineno}"
    return "ran"


def _work(numbers, originals, pipe):
    cap_memory(_SPARE_BYTES)
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, _HANG_CPU_SECONDS)
        print(ascii(outcome(*spoiled(number, originals)))[1:-1], file=pipe, flush=True)


def outcomes(numbers, originals):
    """For each case "ran", "refused", or "fault: " and what went wrong."""
    results = []
    while len(results) < len(numbers):
        reading, writing = os.pipe()
        child = os.fork()
        if not child:
            try:
                _work(numbers[len(results) :], originals, open(writing, "w"))  # noqa: SIM115
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(writing)
        with open(reading) as pipe:
            results += pipe.read().splitlines()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if len(results) < len(numbers):
            results.append(
                "fault: a hang" if status == -signal.SIGPROF else f"fault: exit {status}"
            )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--node-tests", action="store_true", help="start from ONNX's node tests")
    parser.add_argument("--show", action="store_true", help="print each case and run it here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    operators.load_all()
    originals = seeds.node_tests() if options.node_tests else seeds.built()
    numbers = range(options.first, options.first + options.count)
    if options.show:
        for content, feeds in (spoiled(number, originals) for number in numbers):
            with np.printoptions(threshold=20):
                print(onnx.printer.to_text(onnx.ModelProto.FromString(content)), feeds)
            attempt(content, feeds)
        return 0
    results = outcomes(numbers, originals)
    for number, result in zip(numbers, results, strict=True):
        if result.startswith("fault"):
            print(number, result)
    counts = collections.Counter(result.partition(":")[0] for result in results)
    print(f"{counts['ran']} ran, {counts['refused']} refused, {counts['fault']} faults")
    return bool(counts["fault"])


if __name__ == "__main__":
    sys.exit(main())
