"""Layers in plain NumPy. Image pads are in ONNX's order: top, left, bottom, right."""

import numpy as np

from tests.support.scenarios import randoms


def pad(x, pads, value=0.0):
    top, left, bottom, right = pads
    return np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=value)


def windows(x, kernel, stride=1, dilation=1):
    span = [(k - 1) * dilation + 1 for k in kernel]
    view = np.lib.stride_tricks.sliding_window_view(x, span, axis=(2, 3))
    return view[:, :, ::stride, ::stride, ::dilation, ::dilation]


def conv(x, w, pads=(0, 0, 0, 0), stride=1, dilation=1, group=1):
    patches = windows(pad(x, pads), w.shape[2:], stride, dilation)
    pairs = zip(np.split(patches, group, 1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("nchwij,mcij->nmhw", p, k) for p, k in pairs], 1)


def maxpool(x, size, stride=1, pads=(0, 0, 0, 0), dilation=1):
    return windows(pad(x, pads, -np.inf), (size, size), stride, dilation).max((4, 5))


def avgpool(x, size, stride=1, pads=(0, 0, 0, 0)):
    """``pads`` do not count towards the divisor."""
    return np.nanmean(windows(pad(x, pads, np.nan), (size, size), stride), (4, 5))


def batchnorm_constants(channels):
    scale, shift, mean, var = randoms(*[channels] * 4, seed=2)
    return {"scale": scale, "shift": shift, "mean": mean, "var": np.abs(var) + 0.5}


def batchnorm(x, constants):
    scale, shift, mean, var = (
        constants[k][:, None, None] for k in ("scale", "shift", "mean", "var")
    )
    return (x - mean) / np.sqrt(var + 1e-5) * scale + shift


def standardize(x, axis=-1, keepdims=True):
    centred = x - x.mean(axis, keepdims=keepdims)
    return centred / np.sqrt((centred**2).mean(axis, keepdims=keepdims) + 1e-5)


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
