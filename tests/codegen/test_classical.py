"""Classical models export as their converters write them, with their labels in the header."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, naive_bayes, neural_network

import ms_dispatch as msd
from ms_dispatch.errors import ExportError
from tests.support.exported import (
    WARNINGS,
    run_exported,
    run_selftest,
    shell,
    side_by_side,
)
from tests.support.models import assert_same, model, node, open_session, random

X = random(120, 4)
CLASSES = (X[:, 0] + X[:, 1] ** 2).argsort().argsort() // 40
TEXTS = np.array(['a"*/ \\', "b??/\n%s", "é7"])
FLOATS = np.float32([-np.inf, -1, -0.0, 0.1, np.nextafter(np.float32(0.1), 1), 2, np.inf, np.nan])


def converted(estimator, y):
    opsets = {"": 21, "ai.onnx.ml": 3}
    return to_onnx(estimator.fit(X, y), X[:1], target_opset=opsets).SerializeToString()


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    ("estimator", "labels"),
    [
        (ensemble.RandomForestClassifier(6, random_state=0), TEXTS),
        (ensemble.GradientBoostingClassifier(n_estimators=4, random_state=0), np.int64([3, 5, 9])),
        (neural_network.MLPClassifier(6, max_iter=3, random_state=0), TEXTS),
        (naive_bayes.GaussianNB(), np.int64([-2, 0, 7])),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_classifier_gives_labels_and_scores_without_doubles(estimator, labels, tmp_path):
    x = random(30, 4, seed=1)
    msd.export_c(converted(estimator, labels[CLASSES]), tmp_path, shapes={"X": x.shape})
    scores = estimator.predict_proba(x).astype(np.float32)
    ((got_labels, got_scores),) = run_exported(tmp_path, [{"X": x}], [np.int64(x[:, 0]), scores])
    assert_same(got_scores, scores)
    assert_same(labels[got_labels] if labels is TEXTS else got_labels, estimator.predict(x))
    assert "double" not in (tmp_path / "net.c").read_text()


def test_labels_stay_text_in_c_and_cpp(tmp_path):
    msd.export_c(
        converted(naive_bayes.GaussianNB(), TEXTS[CLASSES]), tmp_path, shapes={"X": (1, 4)}
    )
    (tmp_path / "show.txt").write_text(
        '#include <stdio.h>\n#include "net.h"\n'
        "static NET_OUTPUT_1_LABEL_TYPE const labels[] = NET_OUTPUT_1_LABELS;\n"
        "int main(void) {\n"
        '  for (int i = 0; i < NET_OUTPUT_1_LABEL_COUNT; i++) printf("%s|", labels[i]);\n}\n'
    )
    for language in (["cc", "-xc", "-std=c99"], ["c++", "-xc++"]):
        shell(*language, *WARNINGS, tmp_path / "show.txt", "-o", tmp_path / "show")
        assert shell(tmp_path / "show").stdout == "".join(f"{text}|" for text in TEXTS)


def test_an_isolation_forest_keeps_its_depths_in_its_leaves(tmp_path):
    forest, x = ensemble.IsolationForest(n_estimators=3, random_state=0), 2 * random(30, 4)
    report = msd.export_c(converted(forest, None), tmp_path, shapes={"X": x.shape})
    want = [forest.predict(x)[:, None], forest.decision_function(x).astype(np.float32)[:, None]]
    assert_same(run_exported(tmp_path, [{"X": x}], want), [want])
    tests = sum(tree.tree_.node_count // 2 for tree in forest.estimators_)
    assert report.flash_bytes < 11 * tests


def stumps(dtype, aggregate):
    """A tree for each kind of test and each way for NaN. Leaves vote for differing targets."""
    modes = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")] * 2
    trees, count = np.arange(len(modes)), len(modes)
    forest = node(
        *("ai.onnx.ml::TreeEnsembleRegressor", "x", "y"),
        n_targets=4,
        aggregate_function=aggregate,
        base_values=[0.5, 1.0, 2.0, 3.0],
        nodes_treeids=trees.repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * count,
        nodes_modes=[each for mode in modes for each in (mode, "LEAF", "LEAF")],
        nodes_featureids=[0] * 3 * count,
        nodes_values=[0.1] * 3 * count,
        nodes_truenodeids=[1, 0, 0] * count,
        nodes_falsenodeids=[2, 0, 0] * count,
        nodes_missing_value_tracks_true=(trees // 6).repeat(3).tolist(),
        target_treeids=trees.repeat(3).tolist(),
        target_nodeids=[1, 1, 2] * count,
        target_ids=[0, 2, 1] * count,
        target_weights=random(3 * count).tolist(),
    )
    feed = {"x": FLOATS.astype(dtype)[:, None]}
    return model([forest], feed), feed


def test_every_kind_of_test_and_of_aggregate_agrees_with_a_session(tmp_path):
    cases = {f"{a}{t}": stumps(t, a) for t in "fd" for a in ("SUM", "AVERAGE", "MIN", "MAX")}
    encoder = node("ai.onnx.ml::LabelEncoder", "x", "y", keys_floats=[2, 0.1], values_int64s=[7, 8])
    source, feed = side_by_side(cases | {"keys": (model([encoder], {"x": FLOATS}), {"x": FLOATS})})
    msd.export_c(source, tmp_path)
    want = open_session(source).run(None, feed)
    assert_same(run_exported(tmp_path, [feed], want), [want], rtol=1e-6, atol=1e-7)
    run_selftest(tmp_path)


def test_text_that_is_computed_with_is_refused(tmp_path):
    nodes = [node("Gather", "names i", "name", "pick"), node("Equal", "name names", "y", "compare")]
    source = model(nodes, {"i": np.int64([0])}, {"names": np.array(["a", "b"], object)})
    with pytest.raises(ExportError, match="'pick'"):
        msd.export_c(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
