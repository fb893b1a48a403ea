"""The windows and the filter bank that go with a Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Spec
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.scalars import scalar

_FLOAT = 1


def _window_shape(size: Spec, *, output_datatype: int = _FLOAT, **_: Any) -> Spec:
    return Spec(dtype_of(output_datatype), (scalar(size, "size"),))


def _cosine_sum(size: Array, weights: Sequence[float], periodic: int, datatype: int) -> Array:
    length = int(scalar(size, "size"))
    with np.errstate(all="ignore"):
        angles = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
        terms = [weight * np.cos(order * angles) for order, weight in enumerate(weights)]
        return np.sum(terms, 0).astype(dtype_of(datatype))


@operator("HannWindow", shape=_window_shape)
def hann_window(size: Array, *, periodic: int = 1, output_datatype: int = _FLOAT) -> Array:
    """A raised cosine. A `periodic` window is a symmetric one of `size + 1`, without its end."""
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@operator("HammingWindow", shape=_window_shape)
def hamming_window(
    size: Array,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = _FLOAT,
) -> Array:
    """`alpha - beta * cos`, over one turn."""
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@hamming_window.upgrade(before=29)
def _hamming_window_17(g: Builder, size: Any, **attributes: Any) -> Any:
    return g.add("HammingWindow", size, alpha=25 / 46, beta=21 / 46, **attributes)


@operator("BlackmanWindow", shape=_window_shape)
def blackman_window(size: Array, *, periodic: int = 1, output_datatype: int = _FLOAT) -> Array:
    """A sum of three cosines, with low side lobes."""
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


def _mel_shape(bands: Spec, dft_length: Spec, *_: Spec, output_datatype: int = _FLOAT) -> Spec:
    shape = (scalar(dft_length, "dft_length") // 2 + 1, scalar(bands, "num_mel_bins"))
    return Spec(dtype_of(output_datatype), shape)


@operator("MelWeightMatrix", shape=_mel_shape, operands=(3, 4))
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = _FLOAT,
) -> Array:
    """Triangular filters, evenly spaced in mel, as (frequency bins, bands)."""
    bands, length, rate = (int(each.item()) for each in (num_mel_bins, dft_length, sample_rate))
    edges = np.array([float(each.item()) for each in (lower_edge_hertz, upper_edge_hertz)])
    if rate < 1 or not all(0 <= (length + 1) * edge // rate <= length // 2 for edge in edges):
        raise InputError("the edges must lie between 0 and half of the sample rate")
    low, high = 2595 * np.log10(1 + edges / 700)
    # The text leaves the corners open. These are onnxruntime's: whole bins, short of the top.
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    corners = np.floor((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising, falling = (
        (bins - left) / np.maximum(peak - left, 1),
        (right - bins) / np.maximum(right - peak, 1),
    )
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return weights.astype(dtype_of(output_datatype))
