"""scikit-learn's models as its converter writes them by default, beside onnxruntime."""

import functools
import warnings

import numpy as np
import onnxruntime
import pandas
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn import compose, ensemble, impute, linear_model, naive_bayes, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from tests.support.models import open_session, random

ROWS = 1000
X = random(2 * ROWS, 30)
Y = np.sin(2 * X[:, :8]).sum(1) + (X[:, 8:14] * X[:, 14:20]).sum(1) + random(2 * ROWS, seed=1)
CLASSES = np.array(["low", "middle", "high"])[np.digitize(Y, [-1, 1])]
WORDS = np.random.default_rng(0).choice([f"word{n}" for n in range(300)], (ROWS, 30)).astype(object)


def on_numbers(estimator, target):
    return to_onnx(estimator.fit(X[ROWS:], target[ROWS:]), X[:1]), {"X": X[:ROWS]}


def on_a_table():
    numbers = {f"number{n}": X[:ROWS, n] for n in range(8)}
    labels = {f"label{n}": np.array([word[:5] for word in WORDS[:, n]], object) for n in range(4)}
    frame = pandas.DataFrame(numbers | labels).astype(dict.fromkeys(labels, object))
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [*numbers]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [*labels]),
    )
    steps = make_pipeline(columns, linear_model.LogisticRegression()).fit(frame, CLASSES[:ROWS])
    feeds = {name: column[:, None].copy() for name, column in (numbers | labels).items()}
    return to_onnx(steps, frame[:1]), feeds


def on_texts():
    texts = np.array([" ".join(row) for row in WORDS], object)
    steps = make_pipeline(TfidfVectorizer(), naive_bayes.MultinomialNB()).fit(texts, CLASSES[:ROWS])
    inputs, options = [("X", StringTensorType([None, 1]))], {TfidfVectorizer: {"locale": "C"}}
    return to_onnx(steps, initial_types=inputs, options=options), {"X": texts[:, None]}


MODELS = {
    "Impute, scale, one-hot, logistic": on_a_table,
    "TF-IDF, naive Bayes": on_texts,
    "Boosted trees of depth 5": lambda: on_numbers(
        ensemble.GradientBoostingClassifier(max_depth=5, random_state=0), CLASSES
    ),
    "Random forest, full depth": lambda: on_numbers(
        ensemble.RandomForestRegressor(max_features=8, random_state=0), Y
    ),
    "SVC with probabilities": lambda: on_numbers(
        svm.SVC(probability=True, random_state=0), CLASSES
    ),
}


@functools.cache
def exported(title):
    with warnings.catch_warnings(action="ignore"):
        proto, feeds = MODELS[title]()
    return proto.SerializeToString(), feeds


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("title", MODELS)
def test_classical_model(race, title, rows):
    source, feeds = exported(title)
    feeds = {name: x[:rows] for name, x in feeds.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = open_session(source), onnxruntime.InferenceSession(source, options)
    race(
        "Models of scikit-learn, one thread",
        f"{title}, {'one row' if rows == 1 else f'{rows:,} rows'}",
        ours=lambda: ours.run(None, feeds),
        onnxruntime=lambda: theirs.run(None, feeds),
    )
