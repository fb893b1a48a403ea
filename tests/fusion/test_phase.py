import numpy as np

from tests.support.models import model, node, open_session


def phases(source, x):
    nodes = [
        source,
        node("Gather", "spectrum zero", "real", axis=-1),
        node("Gather", "spectrum one", "imaginary", axis=-1),
        node("Div", "imaginary real", "slope"),
        node("Atan", "slope", "y"),
    ]
    feeds = {"x": np.float32([x])}
    return open_session(model(nodes, feeds, {"zero": 0, "one": 1})).run(None, feeds)[0][0]


def test_an_empty_bin_has_the_phase_zero():
    signal = np.fft.ifft([0, 1 + 1j, 2j, 0])
    got = phases(node("DFT", "x", "spectrum"), np.stack([signal.real, signal.imag], -1))
    np.testing.assert_allclose(got, [0, np.pi / 4, np.pi / 2, 0], rtol=1e-6)


def test_any_other_zero_over_zero_is_nan():
    assert np.isnan(phases(node("Abs", "x", "spectrum"), [[0, 0]])).all()
