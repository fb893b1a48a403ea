"""The trades that a user may ask of a session, each by a config entry `ms_dispatch.NAME`."""

from __future__ import annotations

from typing import NamedTuple


class Settings(NamedTuple):
    """What a planner may give up for speed. By default that is nothing but rounding."""

    #: Whether the padded positions of an output may be zeros.
    skip_padding: bool = False
    #: "high" and "medium" let float32 products be three products of bfloat16, or one.
    matmul_precision: str = "highest"


#: The values of each setting, by how a config entry spells them.
SPELLINGS: dict[str, dict[str, object]] = {
    "skip_padding": {"0": False, "1": True},
    "matmul_precision": {name: name for name in ("highest", "high", "medium")},
}
