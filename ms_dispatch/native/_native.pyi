from collections.abc import Sequence

_Geometry = tuple[int, int, list[int], list[int]] | None

def isa_levels() -> list[tuple[str, bool]]: ...
def builtin_kernels() -> list[tuple[str, str, str, int]]: ...
def workspace_bytes(
    address: int,
    inputs: Sequence[_Geometry],
    outputs: Sequence[_Geometry],
    params: Sequence[int],
    threads: int,
    /,
) -> int: ...
def plugin_kernels(path: bytes, /) -> list[tuple[str, int, str, str, str, str, int, int, int]]: ...
