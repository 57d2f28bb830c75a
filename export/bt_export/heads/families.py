"""The table of heads: the estimator that `--head` fits, the grid that is searched, and how its kind is lowered."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from bt_export.heads import linear, neighbours, svm, trees
from bt_export.heads.graph import Lowering


class Family(NamedTuple):
    build: Callable[[], Any]
    grid: dict[str, list[Any]]
    # By the estimator's class: what stands for its `predict_proba`, and for its `decision_function`.
    probabilities: Mapping[str, Lowering] = {}
    scores: Mapping[str, Lowering] = {}
    stores_rows: bool = False  # the features of training slices go into the file
    library: str = "sklearn"


def _scaled(estimator: Any) -> Any:
    return Pipeline([("scale", StandardScaler()), ("head", estimator)])


def _boosted(library: str, name: str, lowering: Lowering, grid: dict[str, list[Any]], **options: Any) -> Family:
    def build() -> Any:
        return getattr(import_module(library), name)(n_estimators=100, learning_rate=0.1, random_state=0, **options)

    return Family(build, grid, {name: lowering}, library=library)


FAMILIES = {
    "logistic": Family(
        lambda: _scaled(LogisticRegression(max_iter=1000)),
        {"head__C": [0.01, 0.1, 1]},
        {"LogisticRegression": linear.logistic},
        {"LogisticRegression": linear.scores},
    ),
    "knn": Family(
        lambda: _scaled(KNeighborsClassifier(algorithm="brute")),
        {"head__n_neighbors": [3, 5, 7, 9, 11], "head__weights": ["uniform", "distance"]},
        {"KNeighborsClassifier": neighbours.knn},
        stores_rows=True,
    ),
    "svm": Family(
        lambda: _scaled(SVC()), {"head__C": [0.1, 1, 10, 100]}, scores={"SVC": svm.svc_scores}, stores_rows=True
    ),
    "linear-svm": Family(
        lambda: _scaled(SVC(kernel="linear")),
        {"head__C": [0.01, 0.1, 1]},
        scores={"LinearSVC": linear.scores},
        stores_rows=True,
    ),
    "tree": Family(
        lambda: DecisionTreeClassifier(min_samples_leaf=5, random_state=0),
        {"max_depth": [4, 8, 12]},
        {"DecisionTreeClassifier": trees.forest},
    ),
    "forest": Family(
        lambda: RandomForestClassifier(300, max_depth=20, random_state=0),
        {"min_samples_leaf": [2, 8]},
        {"RandomForestClassifier": trees.forest, "ExtraTreesClassifier": trees.forest},
    ),
    "xgboost": _boosted("xgboost", "XGBClassifier", trees.xgboost, {"max_depth": [3, 6]}),
    # On one thread: LightGBM's spin while they wait, which takes a hundred times as long on a busy machine.
    "lightgbm": _boosted("lightgbm", "LGBMClassifier", trees.lightgbm, {"num_leaves": [7, 31]}, verbose=-1, n_jobs=1),
}
STACKED = ("forest", "xgboost", "lightgbm", "svm")
HEADS = ("softmax", *FAMILIES, "stack")


def families_in(head: str) -> list[Family]:
    return [FAMILIES[name] for name in (STACKED if head == "stack" else [head]) if name in FAMILIES]
