from collections.abc import Callable, Hashable, Sequence

from ms_dispatch.graph import Array

class Attempt:
    kernel: Callable[..., object]
    settings: tuple[object, ...]
    otherwise: Callable[..., object]
    def __init__(
        self,
        kernel: Callable[..., object],
        settings: tuple[object, ...],
        otherwise: Callable[..., object],
    ) -> None: ...
    def __call__(self, *inputs: object) -> object: ...

class CharacterClass:
    holds: Callable[[str], bool]
    def __init__(self, holds: Callable[[str], bool]) -> None: ...

class Grams:
    arguments: tuple[object, ...]
    def __init__(
        self,
        numbers: dict[Hashable, int],
        columns: Sequence[int],
        weights: Sequence[float],
        lengths: range,
        skips: int,
        are_strings: bool,
        counts_once: bool,
    ) -> None: ...

def take(axis: int, data: object, indices: object) -> object: ...
def take_features(x: object, indices: object) -> object: ...
def concatenate(axis: int, *inputs: object) -> object: ...
def reshape(data: object, shape: object) -> object: ...
def flatten(axis: int, x: object) -> object: ...
def one_hot(
    index: dict[Hashable, int], are_strings: bool, width: int, allows_unknown: bool, x: object
) -> object: ...
def translate(index: dict[Hashable, int], are_strings: bool, table: Array, x: object) -> object: ...
def zip_map(labels: tuple[Hashable, ...], blank: dict[Hashable, None], x: object) -> object: ...
def normalize(
    recase: Callable[[str], str], fold: Callable[[str], str], stopped: set[str], x: object
) -> object: ...
def tokenize(
    members: CharacterClass, shortest: int, marks: tuple[str, ...], filler: str, x: object
) -> object: ...
def count_grams(grams: Grams, x: object) -> object: ...
