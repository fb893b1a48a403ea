"""The contrib and withdrawn ops that converters write, against onnxruntime."""

import itertools

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import feature_extraction, linear_model, pipeline

import ms_dispatch as msd
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

IMAGES = random(2, 3, 6, 7)
CONTRIB = "com.microsoft::"


def one_node(op, arrays, constants=(), **attributes):
    """The model, whose inputs may have any size, and its feed. `constants` are positions."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(arrays)]
    given = {name: np.asarray(x) for name, x in zip(names, arrays, strict=True) if name}
    weights = {names[at]: given.pop(names[at]) for at in constants}
    kinds = {name: (x.dtype, [None] * x.ndim) for name, x in given.items()}
    return model([node(op, names, "y", **attributes)], kinds, weights, opset=9), given


def check(op, *arrays, native=True, rtol=1e-4, **attributes):
    """By the reference, and with no fallback to it; with later inputs fed and constant."""
    scopes = ["reference", "cpu"] if native else ["reference"]
    for scope, constants in itertools.product(scopes, [False, True]):
        later = [at for at, x in enumerate(arrays) if constants and at and x is not None]
        net, feeds = one_node(op, arrays, later, **attributes)
        with msd.use(scope):
            assert_matches_onnxruntime(net, feeds, rtol=rtol)


def answer(op, *arrays, **attributes):
    net, feeds = one_node(op, arrays, **attributes)
    return open_session(net).run(None, feeds)[0]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 2.5, "beta": -1.0}),
        ("Affine", {}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", {"alpha": 0.5, "beta": -90.0}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("ImageScaler", {"bias": [1.0, -2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 4]}),
        ("Crop", {"border": [0, 3, 0, 3]}),
    ],
)
def test_withdrawn_ops_on_images(op, attributes):
    check(op, IMAGES, **attributes)


@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_dynamic_slice(kind):
    check("DynamicSlice", IMAGES, kind([1, -2]), kind([9, 3]))
    check("DynamicSlice", IMAGES > 0, kind([1, 2]), kind([-1, 2**31 - 1]), kind([3, -2]))
    check("DynamicSlice", np.array(list("abc"), object), kind([1]), kind([3]), native=False)


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [None, np.int64(-2), np.int64([1])])
def test_trilu(k, upper):
    for dtype in (np.float32, np.float64, np.int64):
        check(CONTRIB + "Trilu", (9 * IMAGES).astype(dtype), k, upper=upper)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding_mode):
    for corners in (0, 1):
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": corners}
        check(CONTRIB + "GridSample", IMAGES, random(2, 4, 5, 2), native=False, **options)


@pytest.mark.parametrize("kind", [np.int16, np.int32, np.int64, np.float32, np.float64])
def test_range(kind):
    check(CONTRIB + "Range", kind(2), kind(7.5))
    check(CONTRIB + "Range", kind([9]), kind([-4]), kind([-2.5]))
    check(CONTRIB + "Range", kind(3), kind(1), kind(1))


@pytest.mark.parametrize(
    "attributes",
    [{}, {"strides": [2, 3], "output_padding": [1, 0]}, {"group": 3, "dilations": [2, 1]}],
)
def test_conv_transpose_with_dynamic_pads(attributes):
    op, w = CONTRIB + "ConvTransposeWithDynamicPads", random(3, 2, 3, 3)
    bias = random(2 * attributes.get("group", 1))
    check(op, IMAGES, w, np.int64([1, 0, 2, 1]), bias, **attributes)
    net, feeds = one_node(op, [IMAGES, w, np.int64([0, 0, 0, 0])], [1], **attributes)
    assert_matches_onnxruntime(net, feeds, feeds | {"x2": np.int64([0, 1, 1, 0])})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_inverse(dtype):
    for shape in ((3, 3), (2, 3, 4, 4), (0, 2, 2), (1, 1)):
        x = (random(*shape) / 4 + 2 * np.eye(shape[-1])).astype(dtype)
        y = answer(CONTRIB + "Inverse", x)
        assert (y.dtype, y.shape) == (x.dtype, x.shape)
        np.testing.assert_allclose(x @ y - np.eye(shape[-1]), 0, atol=8 * np.finfo(dtype).eps)
    check(CONTRIB + "Inverse", random(2, 3, 3), native=False)


def test_a_singular_matrix_spoils_no_other():
    y = answer(CONTRIB + "Inverse", np.float32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]]))
    np.testing.assert_array_equal(y, [np.full((2, 2), np.nan), [[0.5, 0], [0, 0.25]]])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cdist(dtype, metric):
    check(CONTRIB + "CDist", random(3, 5, dtype=dtype), random(19, 5, dtype=dtype), metric=metric)
    far = random(7, 5, dtype=dtype) + dtype(100)
    y = answer(CONTRIB + "CDist", far, far, metric=metric)
    squares = np.square(far[:, None].astype(float) - far).sum(-1)
    np.testing.assert_allclose(
        y, np.sqrt(squares) if metric == "euclidean" else squares, rtol=1e-6, atol=1e-5
    )
    assert answer(CONTRIB + "CDist", far, far[:0], metric=metric).shape == (7, 0)


def test_a_nan_among_the_points_spoils_only_its_own_distances():
    y = answer(CONTRIB + "CDist", np.float32([[1, 1]]), np.float32([[np.nan, 0], [4, 5]]))
    np.testing.assert_array_equal(y, [[np.nan, 25]])


@pytest.mark.parametrize("attributes", [{}, {"positive": 0, "seed": 42}, {"seed": -1}])
def test_murmur_hash(attributes):
    words = np.array(["", "a", "ab", "abc", "abcd", "naïve", "a\0b", "日本語" * 9], object)
    numbers = [np.int64([[0, -1], [2**40 + 3, 7]]).astype(kind) for kind in "iIqQfd"]
    for x in (words.reshape(2, 4), words[:0], np.int32(5), np.int64([]), *numbers):
        check(CONTRIB + "MurmurHash3", x, native=False, **attributes)


BOXES = np.float32(
    [[0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9], [0.9, 1, 0.2, 0], [-0.3, 0.5, 0.6, 1.4], [np.nan, 0, 1, 1]]
)
OWNERS = np.int32([1, 0, 1, 1, 0])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (8, 2)])
def test_crop_and_resize(size, mode):
    for count in (5, 0):
        arrays = IMAGES, BOXES[:count], OWNERS[:count], np.int32(size)
        check(CONTRIB + "CropAndResize", *arrays, mode=mode, extrapolation_value=9.0)


@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "problem"),
    [
        ("ImageScaler", [IMAGES], {"bias": [1.0]}, "1 biases"),
        ("Crop", [IMAGES], {"border": [4, 0, 4, 0]}, "within"),
        ("Crop", [IMAGES], {"border": [1, 1, 0, 0], "scale": [6, 2]}, "within"),
        ("Affine", [OWNERS], {"alpha": 0.5}, "floating"),
        ("ScaledTanh", [IMAGES], {}, "alpha"),
        (CONTRIB + "Inverse", [IMAGES], {}, "square"),
        (CONTRIB + "CDist", [BOXES, BOXES], {"metric": "cosine"}, "cosine"),
        (CONTRIB + "MurmurHash3", [np.int8([1])], {}, "int8"),
        (CONTRIB + "CropAndResize", [IMAGES, BOXES, -OWNERS, np.int32([2, 2])], {}, "range"),
        (CONTRIB + "CropAndResize", [IMAGES, BOXES, 2 * OWNERS, np.int32([2, 2])], {}, "range"),
    ],
)
def test_bad_arguments_are_refused(op, arrays, attributes, problem):
    with pytest.raises(msd.Error, match=problem):
        answer(op, *arrays, **attributes)


@pytest.mark.filterwarnings("ignore:The conversion of CountVectorizer")
@pytest.mark.parametrize("options", [{}, {"ngram_range": (1, 2)}, {"analyzer": "char"}])
def test_a_text_classifier_from_scikit_learn(options):
    texts = np.array(["Cheap pills, buy now", "minutes of the meeting", "buy cheap", "the agenda"])
    words = feature_extraction.text.TfidfVectorizer(lowercase=False, **options)
    fitted = pipeline.make_pipeline(words, linear_model.LogisticRegression())
    net = to_onnx(fitted.fit(texts, [1, 0, 1, 0]), texts[:1]).SerializeToString()
    fresh = np.array(["buy the pills", "a meeting; the agenda now", "nothing known"], object)
    assert_matches_onnxruntime(net, {"X": fresh}, {"X": fresh[:1]})
