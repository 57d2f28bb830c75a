"""Each lowered head against the estimator that it was made from."""

import numpy as np
import onnxruntime
import openvino
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, RobustScaler, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from bt_export.errors import ExportError
from bt_export.heads.fitting import softmax_head
from bt_export.heads.lowering import Head, lower

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def calibrated(estimator, ensemble=False):
    return CalibratedClassifierCV(estimator, cv=3, ensemble=ensemble)


TREES = {
    "tree": DecisionTreeClassifier(random_state=0),
    "forest": RandomForestClassifier(7, random_state=0),
    "extra trees": ExtraTreesClassifier(5, min_samples_leaf=3, class_weight="balanced", random_state=0),
    "xgboost": XGBClassifier(n_estimators=6, max_depth=3, n_jobs=1),
    "lightgbm": LGBMClassifier(n_estimators=6, min_child_samples=3, verbose=-1, n_jobs=1),
}
ESTIMATORS = TREES | {
    "logistic": LogisticRegression(),
    "knn": KNeighborsClassifier(4),
    "knn by distance": make_pipeline(MinMaxScaler(clip=True), KNeighborsClassifier(5, weights="distance")),
    "rbf svm": calibrated(make_pipeline(StandardScaler(), SVC(C=10))),
    "linear svm": make_pipeline(RobustScaler(), calibrated(SVC(kernel="linear"), ensemble=True)),
    "liblinear": make_pipeline(StandardScaler(), calibrated(LinearSVC())),
    "pca": make_pipeline(StandardScaler(), PCA(3, whiten=True), "passthrough", LogisticRegression()),
    "searched": GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3]}, cv=2),
    "stack": StackingClassifier(
        [*TREES.items(), ("gone", "drop"), ("svm", SVC()), ("knn", KNeighborsClassifier())], passthrough=True, cv=2
    ),
}


def sample(seed, classes, count=90):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(count) % classes)
    return (rng.normal(size=(classes, 5))[labels] + rng.normal(size=(count, 5)) + 3).astype(np.float32), labels


def on_both_engines(head, features):
    model = lower(head, features.shape[1])
    assert {node.domain for node in model.graph.node} == {""}
    data = model.SerializeToString()
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(data), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return onnxruntime.InferenceSession(data).run(None, {"features": features})[0], compiled(features)[0]


def assert_matches(head, features):
    head = head if isinstance(head, Head) else Head(head)
    expected = head.predict_proba(features)
    ranked = np.sort(expected, axis=1)
    clear = ranked[:, -1] - ranked[:, -2] > 1e-5
    for found in on_both_engines(head, features):
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert (found.argmax(axis=1) == expected.argmax(axis=1))[clear].all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("classes", [2, 4])
@settings(max_examples=4)
@given(st.integers(0, 10**6), st.permutations(["z", "b", "m", "a"]))
def test_heads_match(name, classes, seed, names):
    features, labels = sample(seed, classes, 120)
    targets = labels if name == "xgboost" else np.array(names)[labels]  # XGBoost takes only 0, 1, ...
    assert_matches(clone(ESTIMATORS[name]).fit(features[:90], targets[:90]), features)


@pytest.mark.parametrize("name", TREES)
@settings(max_examples=4)
@given(st.integers(0, 10**6), st.sampled_from([1, 0.1, 1 / 3]))
def test_features_on_and_beside_thresholds(name, seed, unit):
    """Thresholds lie on the grid's points or halfway between them, zero included."""
    rng = np.random.default_rng(seed)
    features = (rng.integers(-2, 3, (150, 3)) * unit).astype(np.float32)
    estimator = clone(TREES[name]).fit(features, rng.permutation(np.arange(150) % 3))
    on = (rng.integers(-4, 5, (200, 3)) * unit / 2).astype(np.float32)
    beside = [np.where(on == 0, side * 1e-30, np.nextafter(on, np.float32(side * 9))) for side in (-1, 1)]
    assert_matches(estimator, np.concatenate([on, *beside], dtype=np.float32))


@pytest.mark.parametrize("name", TREES)
def test_single_leaf_trees(name):
    estimator = clone(TREES[name]).fit(np.ones((30, 2), np.float32), np.arange(30) % 5 % 3)
    assert_matches(estimator, sample(0, 2)[0][:, :2].copy())


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@settings(max_examples=5)
@given(st.integers(0, 10**6), st.integers(1, 9))
def test_tied_neighbours(weights, seed, k):
    """Copies of references, a far-off origin, and queries that are references."""
    features, labels = sample(seed, 3)
    features += 100
    rows = np.random.default_rng(seed).integers(0, 60, 200)
    estimator = KNeighborsClassifier(k, weights=weights, algorithm="kd_tree").fit(features[rows], labels[rows])
    assert_matches(estimator, features)


def test_of_tied_neighbours_that_disagree_the_earlier_wins():
    references = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]] * 20, np.float32)
    estimator = KNeighborsClassifier(3).fit(references, [2, 2, 0] + [1] * 77)
    for found in on_both_engines(Head(estimator), np.zeros((1, 2), np.float32)):
        assert found[0] == pytest.approx([1 / 3, 0, 2 / 3])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_networks_own_layer_and_a_calibration(classes):
    rng, features = np.random.default_rng(0), sample(0, classes)[0]
    weight, bias = rng.normal(size=(classes, 5)), rng.normal(size=classes)
    odds = np.exp(features @ weight.T + bias)
    assert softmax_head(weight, bias).predict_proba(features) == pytest.approx(odds / odds.sum(1, keepdims=True))
    assert_matches(Head(softmax_head(weight, bias), temperature=1.7, floor=1e-3), features)


class Sly(LogisticRegression):
    pass


@pytest.mark.parametrize(
    ("estimator", "said"),
    [
        (GaussianNB(), "GaussianNB"),
        (Sly(), "Sly"),
        (SVC(), "SVC.*CalibratedClassifierCV"),
        (calibrated(SVC(kernel="poly")), "SVC.*poly"),
        (CalibratedClassifierCV(SVC(), method="isotonic"), "isotonic"),
        (KNeighborsClassifier(p=1), "manhattan"),
        (make_pipeline(PolynomialFeatures(), DecisionTreeClassifier()), "PolynomialFeatures"),
        (LGBMClassifier(n_estimators=2, objective="multiclassova", verbose=-1), "LGBMClassifier.*multiclassova"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(estimator, said):
    with pytest.raises(ExportError, match=said):
        lower(Head(estimator.fit(*sample(0, 3))), 5)


def test_an_unfitted_estimator_is_refused():
    with pytest.raises(ExportError, match="fitted"):
        lower(Head(LogisticRegression()), 5)
