"""The heads that `bt-export export --head` offers: an estimator and the grid that is searched for it."""

import hashlib
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from bt_export.errors import ExportError
from bt_export.recipe import Recipe
from bt_runtime.errors import missing_extra

_FOLDS = 3
Splits = list[tuple[NDArray[Any], NDArray[Any]]]


class Family(NamedTuple):
    build: Callable[[], Any]
    grid: dict[str, list[Any]]


def _scaled(estimator: Any) -> Any:
    return Pipeline([("scale", StandardScaler()), ("head", estimator)])


def _boosted(library: str, name: str, **options: Any) -> Any:
    try:
        return getattr(import_module(library), name)(n_estimators=100, learning_rate=0.1, random_state=0, **options)
    except ImportError as error:
        raise ExportError(missing_extra(library, "boosting")) from error


FAMILIES = {
    "logistic": Family(lambda: _scaled(LogisticRegression(max_iter=1000)), {"head__C": [0.01, 0.1, 1]}),
    "knn": Family(
        lambda: _scaled(KNeighborsClassifier(algorithm="brute")),
        {"head__n_neighbors": [3, 5, 7, 9, 11], "head__weights": ["uniform", "distance"]},
    ),
    "svm": Family(lambda: _scaled(SVC()), {"head__C": [0.1, 1, 10, 100]}),
    "linear-svm": Family(lambda: _scaled(SVC(kernel="linear")), {"head__C": [0.01, 0.1, 1]}),
    "tree": Family(lambda: DecisionTreeClassifier(min_samples_leaf=5, random_state=0), {"max_depth": [4, 8, 12]}),
    "forest": Family(lambda: RandomForestClassifier(300, max_depth=20, random_state=0), {"min_samples_leaf": [2, 8]}),
    "xgboost": Family(lambda: _boosted("xgboost", "XGBClassifier"), {"max_depth": [3, 6]}),
    # On one thread: LightGBM's spin while they wait, which takes a hundred times as long on a busy machine.
    "lightgbm": Family(lambda: _boosted("lightgbm", "LGBMClassifier", verbose=-1, n_jobs=1), {"num_leaves": [7, 31]}),
}
_STACKED = ("forest", "xgboost", "lightgbm", "svm")
HEADS = ("softmax", *FAMILIES, "stack")


def usable_heads(recipe: Recipe, asked: Sequence[str]) -> Sequence[str]:
    """The recipe's own, unless others are asked for."""
    heads = asked or recipe.head.names
    if list(heads) == ["all"]:
        return [name for name in HEADS if name != "softmax" or recipe.has_softmax]
    if unknown := set(heads) - set(HEADS):
        raise ExportError(f"no head {min(unknown)!r}; expected some of: {', '.join(HEADS)}")
    if "softmax" in heads and not recipe.has_softmax:
        raise ExportError("softmax is a trained network's own last layer, without a tap or texture; take another head")
    return heads


def softmax_head(weight: NDArray[Any], bias: NDArray[Any]) -> Any:
    """The network's own last layer, as an estimator."""
    estimator = LogisticRegression()
    estimator.classes_, estimator.n_features_in_ = np.arange(len(bias)), weight.shape[1]
    if len(bias) == 2:
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    estimator.coef_, estimator.intercept_ = weight.astype(float), bias.astype(float)
    return estimator


def stored_bytes(name: str, rows: int, width: int, pca: int) -> int:
    """The most that a head fitted on this many features can add to a file, leaving out its small parts."""
    kept = min(pca, rows, width) or width
    return 4 * kept * (width * bool(pca) + rows * (name in ("knn", "svm", "linear-svm", "stack")))


def fit_head(name: str, features: NDArray[Any], labels: NDArray[Any], groups: NDArray[Any], pca: int = 0) -> Any:
    """Search the head's grid by cross-validation over groups, and fit the best on everything."""
    if pca:
        reduction = PCA(min(pca, *features.shape), random_state=0).fit(features)
        return Pipeline([("pca", reduction), ("head", fit_head(name, reduction.transform(features), labels, groups))])
    # Exact copies would tie as neighbours, and count twice everywhere else.
    rows = sorted({hashlib.sha1(row.tobytes()).digest(): n for n, row in reversed(list(enumerate(features)))}.values())
    features, labels, groups = features[rows], labels[rows], groups[rows]
    check_groups(name, labels, groups)
    splits = list(StratifiedGroupKFold(_FOLDS).split(features, labels, groups))
    if name == "stack":
        members = [(member, _searched(member, features, labels, splits)) for member in _STACKED]
        return StackingClassifier(members, LogisticRegression(max_iter=1000), cv=splits).fit(features, labels)
    best = _searched(name, features, labels, splits)
    if not hasattr(best, "predict_proba"):
        best = CalibratedClassifierCV(best, cv=splits, ensemble=False)
    return best.fit(features, labels)


def check_groups(name: str, labels: NDArray[Any], groups: NDArray[Any]) -> None:
    fewest = min(len(set(groups[labels == label])) for label in set(labels))
    if name != "softmax" and fewest < _FOLDS:
        raise ExportError(f"a class has {fewest} training groups, but the {name} head needs {_FOLDS}; use softmax")


def _searched(name: str, features: NDArray[Any], labels: NDArray[Any], splits: Splits) -> Any:
    family = FAMILIES[name]
    search = GridSearchCV(family.build(), family.grid, cv=splits, refit=False).fit(features, labels)
    return family.build().set_params(**search.best_params_)
