"""Fourier transforms, and their windows and filter banks."""

#: The ops that each module defines.
OPS = {
    "fourier": "DFT STFT",
    "spectral": "BlackmanWindow HammingWindow HannWindow MelWeightMatrix",
}
