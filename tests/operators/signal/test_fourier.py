import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.layouts import check_strided
from tests.support.models import random


@pytest.mark.parametrize("length", [1, 2, 3, 4, 8, 10, 49, 97, 400, 512])
def test_transforms_of_every_radix(length):
    close = {"atol": 2e-6 * length**0.5, "threads": (1,)}
    check_op("DFT", random(19, length, 2), **close)
    check_op("DFT", random(19, length, 2), inverse=1, **close)
    check_op("DFT", random(3, length, 1), onesided=1, **close)
    check_op("DFT", random(3, length // 2 + 1, 2), length, inverse=1, onesided=1, **close)


@pytest.mark.parametrize("length", [4, 7, 15])
@pytest.mark.parametrize("inverse", [0, 1])
def test_a_signal_is_cut_or_padded(length, inverse):
    x = random(2, 7, 3, 1 + inverse)
    check_op("DFT", x, length, 1, inverse=inverse, onesided=1, atol=1e-5)


def test_any_strides():
    check_strided("DFT", random(3, 12, 5, 2), 12, 1, order=(3, 0, 2, 1), atol=1e-5)
    check_strided("STFT", random(3, 90, 2), 7, random(20), order=(2, 1, 0), onesided=0, atol=1e-5)


def test_a_spectrogram_on_threads():
    window = np.hanning(400).astype(np.float32)
    assert check_op("STFT", random(2, 8000, 1), 160, window, atol=3e-5).shape == (2, 48, 201, 2)
    check_op("STFT", random(1, 50, 1), 3, None, 16, onesided=0, atol=1e-5)


def test_a_real_signal_may_lack_its_last_axis():
    x = random(2, 30)
    np.testing.assert_array_equal(
        check_op("STFT", x, 5, None, 8), check_op("STFT", x[..., None], 5, None, 8)
    )


def test_a_length_with_a_large_prime_factor_goes_to_numpy():
    x = random(1, 10007, 1)
    assert not msd.ops.dft.resolve(x).native
    np.testing.assert_allclose(msd.ops.dft(msd.ops.dft(x), inverse=1)[..., :1], x, atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: msd.ops.dft(random(2, 4, 3)),
        lambda: msd.ops.dft(random(2, 4, 2), 0),
        lambda: msd.ops.dft(random(2, 4, 2), None, -1),
        lambda: msd.ops.stft(random(1, 8, 1), 0, random(4)),
        lambda: msd.ops.stft(random(1, 8, 1), 1, random(9)),
        lambda: msd.ops.stft(random(1, 8, 1), 1, random(4), 5),
    ],
)
def test_inputs_that_do_not_fit_are_errors(call):
    with pytest.raises(msd.errors.ShapeError):
        call()


@pytest.mark.parametrize("length", [1, 2, 7, 12, 45, 64, 400])
def test_double_precision(length):
    for parts, inverse, onesided in ((1, 0, 1), (1, 0, 0), (2, 0, 0), (2, 1, 0), (2, 1, 1)):
        x = random(11, length, parts, dtype=np.float64)
        options = {"inverse": inverse, "onesided": onesided}
        check_op("DFT", x, np.array(length), rtol=0, atol=1e-13, **options)
