"""Choose among the heads, and fit one."""

import hashlib
import logging
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import Pipeline

from bt_export.errors import ExportError
from bt_export.heads.families import FAMILIES, HEADS, STACKED, families_in
from bt_export.recipes.tables import Recipe
from bt_runtime.errors import missing_extra

log = logging.getLogger(__name__)

_FOLDS = 3
Splits = list[tuple[NDArray[Any], NDArray[Any]]]


def usable_heads(recipe: Recipe, asked: Sequence[str]) -> Sequence[str]:
    """The recipe's own, unless others are asked for."""
    heads = asked or recipe.head.names
    lacking = {name: one.library for name in HEADS for one in families_in(name) if not find_spec(one.library)}
    if list(heads) == ["all"]:
        if lacking:
            log.warning("leaving out %s: %s", ", ".join(lacking), missing_extra(min(lacking.values()), "boosting"))
        return [name for name in HEADS if name not in lacking and (name != "softmax" or recipe.has_softmax)]
    if unknown := set(heads) - set(HEADS):
        raise ExportError(f"no head {min(unknown)!r}; expected some of: {', '.join(HEADS)}")
    if needed := [lacking[name] for name in heads if name in lacking]:
        raise ExportError(missing_extra(needed[0], "boosting"))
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
    return 4 * kept * (width * bool(pca) + rows * any(one.stores_rows for one in families_in(name)))


def fit_head(
    name: str, features: NDArray[Any], labels: NDArray[Any], groups: NDArray[Any], pca: int = 0, search: bool = True
) -> Any:
    """Search the head's grid by cross-validation over groups, and fit the best on everything.

    Without `search`, the middle of the grid is taken.
    """
    if pca:
        reduction = PCA(min(pca, *features.shape), random_state=0).fit(features)
        head = fit_head(name, reduction.transform(features), labels, groups, search=search)
        return Pipeline([("pca", reduction), ("head", head)])
    # Exact copies would tie as neighbours, and count twice everywhere else.
    rows = sorted({hashlib.sha1(row.tobytes()).digest(): n for n, row in reversed(list(enumerate(features)))}.values())
    features, labels, groups = features[rows], labels[rows], groups[rows]
    check_groups(name, labels, groups)
    splits = list(StratifiedGroupKFold(_FOLDS).split(features, labels, groups))

    def chosen(family: str) -> Any:
        return _searched(family, features, labels, splits) if search else _middle(family)

    if name == "stack":
        members = [(member, chosen(member)) for member in STACKED]
        return StackingClassifier(members, LogisticRegression(max_iter=1000), cv=splits).fit(features, labels)
    best = chosen(name)
    if not hasattr(best, "predict_proba"):
        best = CalibratedClassifierCV(best, cv=splits, ensemble=False)
    return best.fit(features, labels)


def check_groups(name: str, labels: NDArray[Any], groups: NDArray[Any]) -> None:
    fewest = min(len(set(groups[labels == label])) for label in set(labels))
    if name != "softmax" and fewest < _FOLDS:
        raise ExportError(f"a class has {fewest} training groups, but the {name} head needs {_FOLDS}; use softmax")


def _middle(name: str) -> Any:
    family = FAMILIES[name]
    return family.build().set_params(**{key: values[len(values) // 2] for key, values in family.grid.items()})


def _searched(name: str, features: NDArray[Any], labels: NDArray[Any], splits: Splits) -> Any:
    family = FAMILIES[name]
    search = GridSearchCV(family.build(), family.grid, cv=splits, refit=False).fit(features, labels)
    return family.build().set_params(**search.best_params_)
