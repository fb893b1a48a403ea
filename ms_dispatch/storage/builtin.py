"""The built-in layouts, and the built-in choices among them."""

from __future__ import annotations

from ms_dispatch import dispatch
from ms_dispatch.graph import Node, Spec, constant_of, hint
from ms_dispatch.storage.bfloat_tiles import LAYOUT_NAMES, BfloatTiles
from ms_dispatch.storage.blocked import BlockedLayout
from ms_dispatch.storage.configs import Choose, StorageConfig
from ms_dispatch.storage.layout import layouts

#: The columns in a panel, as in csrc/kernels/linalg/gemm_tile_interface.h.
PANEL = 16
MAX_PLANES = 4
#: Weights of few bits, with their scales and zero points. See `code_panels.py`.
CODE_PANELS = "code_panels"
#: The inputs of onnxruntime's ops that hold such weights.
_CODED_INPUTS = {
    "GatherBlockQuantized": (0,),
    "MatMulBnb4": (1,),
    "MatMulNBits": (1,),
    "MoE": (2, 4),
    "QMoE": (2, 5),
}

LAYOUTS = {
    "contiguous": BlockedLayout("...", "..."),
    "nchw": BlockedLayout("...", "..."),
    "nhwc": BlockedLayout("nchw", "n h w c"),
    "nc1hwc0": BlockedLayout("nchw", "n C h w c"),
    "fractal_z": BlockedLayout("nchw", "Chw N n c", {"n": 16}),
    "fractal_nz": BlockedLayout("...mk", "... K M m k", {"m": 16}),
    "ndc1hwc0": BlockedLayout("ncdhw", "n d C h w c"),
    "panels": BlockedLayout("...kn", "... N k n", {"n": PANEL}),
    "filter_panels": BlockedLayout("...nchw", "... N hwc n", {"n": PANEL}),
    "byte_panels": BlockedLayout("...nrk", "... N rK n k", {"n": PANEL, "k": 4}),
    "byte_pairs": BlockedLayout("...nk", "... N K n k", {"n": 2, "k": 4}),
}


def _channels_last(node: Node, image: Spec) -> tuple[str, ...] | None:
    """A first layer's few planes stay as they come: the kernel interleaves a band at a time."""
    return ("nhwc",) if image.ndim > 2 and hint(image.shape[1]) > MAX_PLANES else None


def _for_weights(*offered: str) -> Choose:
    return lambda node, spec: None if constant_of(spec) is None else offered


def register_all() -> None:
    for name, layout in LAYOUTS.items():
        layouts.add(name, layout)
        dispatch.register_layout(name, layout.rank)
    for pieces, name in LAYOUT_NAMES.items():
        layouts.add(name, BfloatTiles(pieces))
        dispatch.register_layout(name)
    tiles = LAYOUT_NAMES.values()
    filters = _for_weights("filter_panels", "nhwc", "winograd", *tiles)
    integers, panels = _for_weights("byte_panels", "winograd", "taps"), _for_weights("panels")
    for op, weights in (("Conv", filters), ("ConvTranspose", filters), ("ConvInteger", integers)):
        StorageConfig(op).set_index_format(0, _channels_last).set_index_format(1, weights)
    for op in ("MatMulInteger", "ms_dispatch::IntegerLSTM"):
        StorageConfig(op).set_index_format(1, _for_weights("byte_panels"))
    for op in ("MatMul", "Gemm"):
        weights = _for_weights("panels", "columns", CODE_PANELS, *tiles)
        StorageConfig(op).set_index_format(1, weights)
    for op, positions in _CODED_INPUTS.items():
        config = StorageConfig(f"com.microsoft::{op}")
        for position in positions:
            config.set_index_format(position, _for_weights(CODE_PANELS))
    for op in ("RNN", "GRU", "LSTM"):
        StorageConfig(op).set_index_format(1, panels).set_index_format(2, panels)
