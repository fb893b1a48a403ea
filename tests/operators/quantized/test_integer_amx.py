"""Integer products on AMX's tiles, or on a model of them, are exact and chosen where they suit."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.amx import modelled
from tests.support.cases import assert_close, check_op, fitting_kernels, removed
from tests.support.models import model, node, open_session
from tests.support.quantized import BYTES, codes, layer_model

CONV = "ms_dispatch::IntegerConv"


@pytest.fixture(scope="module")
def machine():
    with modelled() as found:
        yield found


def check_with_tiles(key, *inputs, constants, **attributes):
    kernels = fitting_kernels(key, inputs, attributes, constants)
    assert any(kernel.name.endswith("+amx]") for kernel in kernels)
    return check_op(key, *inputs, constants=constants, **attributes)


@pytest.mark.parametrize("constants", [(), (1, 3)])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 70, 20), (8, 1, 1), (9, 0, 3), (32, 64, 32), (33, 65, 33), (47, 191, 48), (130, 700, 70)],
)
def test_matrix_products(machine, rows, depth, columns, constants):
    a, b = codes(rows, depth), codes(depth, columns, dtype=np.uint8)
    zeros = np.int8(-3), codes(columns, dtype=np.uint8)
    check_with_tiles("MatMulInteger", a, b, *map(np.asarray, zeros), constants=constants)


@pytest.mark.parametrize("weight", [-128, 127])
def test_activations_are_unsigned_and_weights_signed(machine, weight):
    a, b = np.full((20, 300), 255, np.uint8), np.full((300, 33), weight, np.int8)
    assert (check_with_tiles("MatMulInteger", a, b, constants=(1,)) == 300 * 255 * weight).all()


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(machine, seed):
    rng = np.random.default_rng(seed)
    groups, (channels, filters) = 1 + seed % 2, rng.integers(1, 50, 2)
    x_type, w_type, y_type = rng.choice(BYTES, 3)
    x = codes(2, groups * channels, *rng.integers(9, 16, 2), dtype=x_type)
    w = codes(groups * filters, channels, *rng.integers(1, 4, 2), dtype=w_type)
    window = {
        "group": groups,
        "strides": tuple(rng.integers(1, 3, 2).tolist()),
        "dilations": tuple(rng.integers(1, 3, 2).tolist()),
        "pads": tuple(rng.integers(0, 3, 4).tolist()),
    }
    scale, bias = rng.uniform(1e-4, 1e-3, len(w)).astype(np.float32), codes(len(w)) * np.int32(99)
    finish = [(), (scale, scale * 99), (scale, bias, codes(dtype=y_type))][seed % 3]
    inputs = x, w, codes(dtype=x_type, seed=seed), None, *finish
    check_with_tiles(CONV, *inputs, constants=range(1, 7), **window)


def test_a_band_that_is_unfolded_in_several_parts(machine):
    x, w = codes(1, 16, 34, 34), codes(17, 16, 11, 11)
    check_with_tiles(CONV, x, w, constants=(1,))


def product_kernel(source):
    return open_session(source).explain().tasks[-1].kernel


def test_tiles_are_the_default_until_their_kernel_is_removed(machine):
    feeds = {"a": codes(40, 64)}
    source = model([node("MatMulInteger", "a b", "y")], feeds, {"b": codes(64, 32)})
    assert product_kernel(source).endswith("+amx]")
    (got,) = open_session(source).run(None, feeds)
    with removed(msd.ops.matmul_integer, lambda name: "amx" in name):
        assert "amx" not in product_kernel(source)
        assert_close(got, open_session(source).run(None, feeds)[0])


@pytest.mark.parametrize("layer", ["depthwise", "conv_first", "gemm"])
def test_small_filters_do_without_tiles(machine, layer):
    tasks = open_session(layer_model(layer, np.int8)[0]).explain().tasks
    assert not any("amx" in task.kernel for task in tasks)
