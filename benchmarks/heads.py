"""Time the heads at the papers' sizes, at batch 1 on onnxruntime: against stock skl2onnx, and beside a backbone."""

import statistics
import time
from typing import Any

import numpy as np
import onnx
from lightgbm import LGBMClassifier
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from bt_export.graph.body import Body
from bt_export.heads.lowering import Head, lower
from bt_export.networks import new_network
from bt_export.recipes.tables import Features, load_recipe

_REFERENCES, _WIDTH = 5618, 256


def main() -> None:
    body = Body(new_network(load_recipe("mica", options=["no-enhancement"]), 4, None, False), Features(), False)
    backbone_ms = _milliseconds(
        body.to_onnx(), np.random.default_rng(0).integers(256, size=(2, 256, 256), dtype=np.uint8)
    )
    print(f"The `mica` backbone takes {backbone_ms:.2f} ms.\n")

    # About as separable as trained features: the heads score in the nineties.
    features, labels = make_classification(
        _REFERENCES + 200, _WIDTH, n_informative=24, n_redundant=200, n_classes=4, class_sep=2, random_state=0
    )
    features = features.astype(np.float32)
    members = {
        "forest, 300 trees of depth 20": RandomForestClassifier(300, max_depth=20, min_samples_leaf=2, n_jobs=-1),
        "XGBoost, 100 rounds": XGBClassifier(n_estimators=100),
        "LightGBM, 100 rounds": LGBMClassifier(n_estimators=100, verbose=-1),
        "RBF SVM": make_pipeline(StandardScaler(), CalibratedClassifierCV(SVC(C=10), ensemble=False, cv=3)),
    }
    heads = {
        "logistic": make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)),
        "KNN, k = 5": KNeighborsClassifier(5),
        "tree": DecisionTreeClassifier(max_depth=20),
        **members,
        "stack of the last four": StackingClassifier(list(members.items()), LogisticRegression(), cv="prefit"),
    }
    print("| Head | ms | Beside `mica`'s network | Stock skl2onnx, ms |\n|---|--:|--:|--:|")
    for name, estimator in heads.items():
        estimator.fit(features[:_REFERENCES], labels[:_REFERENCES])
        queries, stock = features[_REFERENCES:], ""
        ours = _milliseconds(lower(Head(estimator), _WIDTH), queries)
        if name.startswith("KNN"):
            theirs = _milliseconds(to_onnx(estimator, queries[:1], options={"zipmap": False}), queries)
            stock = f"{theirs:.2f} ({theirs / ours:.0f} times)"
        print(f"| {name} | {ours:.3f} | {ours / backbone_ms:.1%} | {stock} |", flush=True)


def _milliseconds(model: onnx.ModelProto, inputs: Any) -> float:
    import onnxruntime  # only now, after bt_export has switched its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # as the runtime runs a slice
    session, times = onnxruntime.InferenceSession(model.SerializeToString(), options), []
    for index in range(200):
        feed = {session.get_inputs()[0].name: inputs[index % len(inputs)][None]}
        started = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    main()
