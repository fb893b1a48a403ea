"""The ai.onnx.ml ops against onnxruntime, on real exports from scikit-learn and on corner cases."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing, svm, tree

import ms_dispatch as msd
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

FEATURES = random(90, 5)
UNSEEN = random(70, 5, seed=1)
SIGNAL = FEATURES[:, 0] + FEATURES[:, 1] * FEATURES[:, 2]
TARGETS = {
    "real": SIGNAL,
    "two reals": np.stack([SIGNAL, FEATURES[:, 3]], axis=1),
    "binary": 3 + 4 * (SIGNAL > 0),
    "three classes": np.digitize(SIGNAL, [-0.5, 0.5]),
    "words": np.array(["low", "mid", "high"])[np.digitize(SIGNAL, [-0.5, 0.5])],
}
FEW = {"n_estimators": 11, "max_depth": 4, "random_state": 0}
CLASSIFIERS = [
    linear_model.LogisticRegression(),
    linear_model.RidgeClassifier(),
    svm.SVC(),
    svm.SVC(kernel="poly", coef0=1, probability=True, random_state=0),
    tree.DecisionTreeClassifier(random_state=0),
    ensemble.RandomForestClassifier(**FEW),
    ensemble.GradientBoostingClassifier(**FEW),
]
ESTIMATORS = [
    *((c, target) for c in CLASSIFIERS for target in ("binary", "three classes")),
    (linear_model.LogisticRegression(), "words"),
    (ensemble.ExtraTreesClassifier(**FEW), "words"),
    (linear_model.Ridge(), "two reals"),
    (ensemble.RandomForestRegressor(**FEW), "two reals"),
    (ensemble.GradientBoostingRegressor(**FEW), "real"),
    *((svm.SVR(kernel=kernel), "real") for kernel in ("linear", "rbf", "sigmoid")),
    (svm.OneClassSVM(), "real"),
    (preprocessing.StandardScaler(), "real"),
    (preprocessing.Binarizer(threshold=0.5), "real"),
    *((preprocessing.Normalizer(norm), "real") for norm in ("l1", "l2", "max")),
]


@pytest.fixture(params=[("cpu", "reference"), ("reference",)], ids=lambda scope: scope[0])
def scope(request):
    with msd.use(*request.param):
        yield


def export(estimator, samples, target=None):
    with warnings.catch_warnings(action="ignore"):
        return to_onnx(estimator.fit(samples, target), samples[:1]).SerializeToString()


@functools.cache
def exported(estimator, target):
    return export(estimator, FEATURES, TARGETS[target])


def assert_op_matches(op, x, outputs="y", kind=None, **attributes):
    nodes = [node(f"ai.onnx.ml::{op}", "x", outputs, **attributes)]
    return assert_matches_onnxruntime(model(nodes, {"x": kind or x}, outputs=outputs), {"x": x})


def stumps(modes, vote="target", **changes):
    """One tree of three nodes for each mode, which compares feature 0 with 1."""
    count = len(modes)
    return {
        "nodes_treeids": np.arange(count).repeat(3).tolist(),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_modes": [name for mode in modes for name in (mode, "LEAF", "LEAF")],
        "nodes_featureids": [0, 0, 0] * count,
        "nodes_values": [1.0, 0.0, 0.0] * count,
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        f"{vote}_treeids": np.arange(count).repeat(2).tolist(),
        f"{vote}_nodeids": [1, 2] * count,
        f"{vote}_ids": [0, 0] * count,
        f"{vote}_weights": random(2 * count).tolist(),
    } | changes


AROUND_ONE = np.float32([[0], [np.nextafter(np.float32(1), 0)], [1], [2], [np.nan], [-np.inf]])
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


@pytest.mark.parametrize(("estimator", "target"), ESTIMATORS, ids=lambda x: str(x).split("(")[0])
def test_scikit_learn_exports(estimator, target, scope):
    assert_matches_onnxruntime(exported(estimator, target), {"X": UNSEEN}, {"X": UNSEEN[:1]})


def test_a_scikit_learn_pipeline_with_categories_and_gaps(scope):
    samples = FEATURES.copy()
    samples[:, 3:] = samples[:, 3:].round()
    samples[::7, 1] = np.nan
    columns = [
        ("reals", impute.SimpleImputer(), [0, 1, 2]),
        ("kinds", preprocessing.OneHotEncoder(handle_unknown="ignore"), [3, 4]),
    ]
    steps = pipeline.make_pipeline(
        compose.ColumnTransformer(columns), linear_model.LogisticRegression()
    )
    assert_matches_onnxruntime(export(steps, samples, TARGETS["words"]), {"X": samples})


def test_a_forest_runs_natively_and_on_threads():
    content = exported(ensemble.RandomForestRegressor(**FEW), "real")
    with msd.use("cpu"):
        session = assert_matches_onnxruntime(content, {"X": random(1000, 5)}, threads=2)
    assert any(task.kernel.startswith("forest") for task in session.explain().tasks)


@pytest.mark.parametrize("tracks_true", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_each_comparison_at_its_threshold_and_on_nan(mode, tracks_true, scope):
    trees = stumps([mode], nodes_missing_value_tracks_true=[tracks_true, 0, 0])
    assert_op_matches("TreeEnsembleRegressor", AROUND_ONE, n_targets=1, **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_with_targets_that_get_no_vote(aggregate, scope):
    trees = stumps(MODES, target_ids=[0, 1] * 6, base_values=[1.0, 2.0, 0.0])
    options = {"n_targets": 3, "aggregate_function": aggregate}
    assert_op_matches("TreeEnsembleRegressor", AROUND_ONE, **options, **trees)


@pytest.mark.parametrize(
    ("weights", "transform"),
    [([0.25, 0.875], "NONE"), ([-0.5, 0.25], "NONE"), ([-0.5, 0.25], "LOGISTIC")],
)
def test_a_binary_forest_has_one_score(weights, transform, scope):
    trees = stumps(MODES[:1], "class", class_weights=weights, post_transform=transform)
    assert_op_matches(
        "TreeEnsembleClassifier", AROUND_ONE, "y z", classlabels_int64s=[0, 1], **trees
    )


@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_post_transforms(transform, scope):
    x = np.float32([[0.25, 0.5, 0.875], [0.125, 0.75, 0 if transform != "PROBIT" else 0.25]])
    identity = np.eye(3).ravel().tolist()
    assert_op_matches(
        "LinearRegressor", x, coefficients=identity, targets=3, post_transform=transform
    )


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "node"),
        ({"nodes_featureids": [1, 0, 0]}, "2 features"),
        ({"nodes_featureids": [2**32, 0, 0]}, "index"),
        ({"target_ids": [0, 1]}, "target 1"),
        ({"nodes_values": [1.0]}, "length"),
    ],
    ids=range(7),
)
def test_malformed_trees_are_refused(changes, problem, scope):
    op = node(
        "ai.onnx.ml::TreeEnsembleRegressor", "x", "y", n_targets=1, **stumps(MODES[:1], **changes)
    )
    with pytest.raises(msd.Error, match=problem):
        open_session(model([op], {"x": AROUND_ONE})).run(None, {"x": AROUND_ONE})


WORDS = np.array([["b", "z"], ["a", "b"]], object)
NUMBERS = np.array([[2, 9], [1, 2]])


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("OneHotEncoder", WORDS, {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", NUMBERS.astype(np.float32), {"cats_int64s": [2, 1]}),
        ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [5, 6]}),
        ("CategoryMapper", NUMBERS, {"cats_strings": ["a", "b"], "cats_int64s": [1, 2]}),
        ("LabelEncoder", WORDS, {"keys_strings": ["a", "b"], "values_floats": [0.5, 1.5]}),
        ("LabelEncoder", NUMBERS, {"keys_int64s": [1, 2], "values_strings": ["a", "b"]}),
        ("Imputer", NUMBERS, {"imputed_value_int64s": [7, 8], "replaced_value_int64": 2}),
        ("Scaler", NUMBERS, {"offset": [1.0], "scale": [0.5]}),
        ("Normalizer", np.float32([[0, 0], [-4, 2], [-1, -2]]), {"norm": "MAX"}),
        ("FeatureVectorizer", NUMBERS, {"inputdimensions": [3]}),
        ("ZipMap", UNSEEN[:2, :2], {"classlabels_strings": ["a", "b"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_feature_ops(op, x, attributes, scope):
    assert_op_matches(op, x, **attributes)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 2, 0]}),
        ("CastMap", {"cast_to": "TO_FLOAT", "map_form": "SPARSE", "max_map": 5}),
        ("CastMap", {"cast_to": "TO_INT64"}),
        ("CastMap", {"cast_to": "TO_STRING"}),
    ],
)
def test_ops_on_maps(op, attributes):
    real = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    kind = onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, real)
    assert_op_matches(op, {3: 1.5, 0: -2.25}, kind=kind, **attributes)


@pytest.mark.parametrize("target", ["binary", "three classes"])
@pytest.mark.parametrize(
    "estimator",
    [tree.DecisionTreeClassifier(max_depth=4), ensemble.RandomForestClassifier(**FEW)],
    ids=["tree", "forest"],
)
def test_leaves_and_paths_are_scikit_learns(estimator, target):
    options = {"decision_leaf": True, "decision_path": True, "zipmap": False}
    fitted = estimator.fit(FEATURES, TARGETS[target])
    content = to_onnx(fitted, FEATURES[:1], options=options).SerializeToString()
    *_, leaves = assert_matches_onnxruntime(content, {"X": UNSEEN}).run(None, {"X": UNSEEN})
    np.testing.assert_array_equal(leaves.ravel(), fitted.apply(UNSEEN).ravel())


def test_different_votes_of_one_leaf_add_up():
    votes = {"target_treeids": [0] * 3, "target_nodeids": [1, 1, 2], "target_ids": [0] * 3}
    trees = stumps(MODES[:1], target_weights=[1.0, 2.0, 4.0], **votes)
    op = node("ai.onnx.ml::TreeEnsembleRegressor", "x", "y", n_targets=1, **trees)
    feeds = {"x": np.float32([[0], [2]])}
    assert open_session(model([op], feeds)).run(None, feeds)[0].tolist() == [[3], [4]]


def test_the_probit_of_a_binary_forest_is_that_of_both_probabilities():
    trees = stumps(MODES[:1], "class", class_weights=[0.25, 0.75], post_transform="PROBIT")
    op = node("ai.onnx.ml::TreeEnsembleClassifier", "x", "y z", classlabels_int64s=[0, 1], **trees)
    feeds = {"x": np.float32([[0], [2]])}
    labels, scores = open_session(model([op], feeds, outputs="y z")).run(None, feeds)
    assert labels.tolist() == [0, 1]
    np.testing.assert_allclose(scores, 0.6745 * np.array([[1, -1], [-1, 1]]), atol=1e-3)
