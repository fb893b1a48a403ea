"""Fourier transforms, and their windows and filter banks."""

#: The ops that each module defines.
OPS = {
    "correlation": "ms_dispatch::Correlate",
    "fourier": "DFT STFT",
    "spectral": "BlackmanWindow HammingWindow HannWindow MelWeightMatrix",
}
