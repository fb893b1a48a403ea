"""Where a random op is in its sequence.

A model's seed carries its node's stream, so every plan, branch and thread that runs the node
moves the same one on. A plain number as a seed gives the start of its sequence each time.
"""

from __future__ import annotations

import operator
import os
import struct
import threading
from typing import Any

import numpy as np

from ms_dispatch import system
from ms_dispatch.graph.nodes import Node

RANDOM_OPS = frozenset(
    (
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    )
)
#: Keeps apart the seeds that `set_seed` gives to the nodes of a model.
_SEED_SPACING = 1_000_003
_KEY, _DRAWN = 0, 1


class RandomStream:
    """A key, and how many numbers have been drawn with it. Native kernels add to `state`."""

    def __init__(self, seed: float | None) -> None:
        self.state = np.zeros(2, np.uint64)
        self.restart(seed)

    def restart(self, seed: float | None) -> None:
        key = os.urandom(8) if seed is None else struct.pack("<d", seed)
        self.state[_KEY], self.state[_DRAWN] = int.from_bytes(key, "little"), 0

    def take(self, count: int) -> tuple[int, int]:
        """Reserves `count` numbers, and gives the key and the position of the first."""
        with _process.lock:
            key, first = self.state.tolist()
            self.state[_DRAWN] = first + count
        return key, first


class Seed:
    """The `seed` of one node of a loaded model. To a user's kernel it is just the number."""

    def __init__(self, value: float) -> None:
        self.value, self.stream = value, RandomStream(value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session that is unpickled is a new one, and starts over."""
        return type(self), (self.value,)

    def __deepcopy__(self, memo: object) -> Seed:
        return self


class _FloatSeed(Seed, float):
    pass


class _IntSeed(Seed, int):
    pass


class _Process:
    """What draws without a seed share.

    Native kernels count without the lock, so references have a stream of their own.
    """

    def __init__(self) -> None:
        self.seed: int | None = None
        self.lock = threading.Lock()
        self.native, self.reference = RandomStream(None), RandomStream(None)

    def restart(self, seed: int | None) -> None:
        self.seed = seed
        self.native.restart(None if seed is None else _derived(seed, -1))
        self.reference.restart(None if seed is None else _derived(seed, -2))

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        if self.seed is None:
            self.restart(None)


_process = _Process()
system.register_at_fork(after_in_child=_process.after_fork)


def set_seed(seed: int) -> None:
    """Makes repeatable the random ops that have no `seed` of their own."""
    _process.restart(operator.index(seed))


def give_stream(node: Node, position: int) -> None:
    """Ties a stream to the seed of a random node that has just been read from a model."""
    seed = node.attributes.get("seed")
    # As in onnxruntime, an unseeded Dropout goes on with the process's stream.
    if seed is None and _process.seed is not None and node.op != "Dropout":
        seed = _derived(_process.seed, position)
    if isinstance(seed, int | float):
        node.attributes["seed"] = _IntSeed(seed) if isinstance(seed, int) else _FloatSeed(seed)


def stream_of(seed: float | None, *, native: bool) -> RandomStream:
    """The stream that a native kernel, or else a reference, draws from."""
    if seed is None:
        return _process.native if native else _process.reference
    return seed.stream if isinstance(seed, Seed) else RandomStream(seed)


def _derived(seed: int, position: int) -> float:
    return float((seed * _SEED_SPACING + position) % 2**53)
