"""The converter that skl2onnx calls for a whole head, with the pipelines and ensembles around its estimators.

skl2onnx's stock converters emit `ai.onnx.ml` operators and `Scan`, which OpenVINO and TensorRT refuse. They are left
as they are: ours is registered for `Head` alone.
"""

from functools import reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy.special import softmax
from skl2onnx import convert_sklearn, update_registered_converter
from skl2onnx.common.data_types import FloatTensorType
from sklearn.base import BaseEstimator

from bt_export.heads.families import FAMILIES
from bt_export.heads.graph import Graph, Lowering, refuse
from bt_runtime.model import FEATURES, PROBABILITIES

OPSET, IR_VERSION = 20, 9  # what all three engines take


class Head(BaseEstimator):  # type: ignore[misc]
    """A fitted classifier, with the calibration `softmax(log(p + floor) / temperature)` if one is given."""

    def __init__(self, estimator: Any, temperature: float | None = None, floor: float = 0.0) -> None:
        self.estimator, self.temperature, self.floor = estimator, temperature, floor

    def predict_proba(self, features: NDArray[Any]) -> NDArray[Any]:
        return self.calibrate(self.estimator.predict_proba(features))

    def calibrate(self, raw: NDArray[Any]) -> NDArray[Any]:
        return raw if self.temperature is None else softmax(np.log(raw + self.floor) / self.temperature, axis=1)


NO_HEAD = Head(None)  # for a graph that has its own already


def lower(head: Head, width: int) -> onnx.ModelProto:
    """A graph from `features` to `probabilities`, whose columns follow the estimator's `classes_`."""
    if head is NO_HEAD:
        return onnx.ModelProto()
    if not hasattr(head.estimator, "classes_") or np.ndim(head.estimator.classes_[0]):
        raise refuse(head.estimator, "expected a fitted classifier with one output")
    model: onnx.ModelProto = convert_sklearn(
        head, "head", [(FEATURES, FloatTensorType([None, width]))], target_opset=OPSET, model_optim=False
    )
    del model.opset_import[:]
    model.opset_import.add(domain="", version=OPSET)
    model.ir_version = IR_VERSION
    return model


def _lowered(table: dict[str, Lowering], graph: Graph, estimator: Any, values: str) -> str:
    """By exact type, since a subclass may compute anything."""
    name, library = type(estimator).__name__, type(estimator).__module__.partition(".")[0]
    if name == "Pipeline" and library == "sklearn":
        steps = [step for _, step in estimator.steps if step not in (None, "passthrough")]
        values = reduce(lambda given, step: _lowered(_TRANSFORMS, graph, step, given), steps[:-1], values)
        return _lowered(table, graph, steps[-1], values)
    if name in _WRAPPERS and library == "sklearn":
        return _lowered(table, graph, getattr(estimator, _WRAPPERS[name]), values)
    if name in table and any(library == family.library for family in FAMILIES.values()):
        return table[name](graph, estimator, values)
    if table is _CLASSIFIERS and name in _SCORES:
        raise refuse(estimator, f"it needs calibrating; fit CalibratedClassifierCV({name}(), ensemble=False)")
    raise refuse(estimator, f"in its place, these can be: {', '.join(table)}")


def _standard_scaler(graph: Graph, scaler: Any, values: str) -> str:
    centred = graph("Sub", values, scaler.mean_) if scaler.with_mean else values
    return graph("Div", centred, scaler.scale_) if scaler.with_std else centred


def _robust_scaler(graph: Graph, scaler: Any, values: str) -> str:
    centred = graph("Sub", values, scaler.center_) if scaler.with_centering else values
    return graph("Div", centred, scaler.scale_) if scaler.with_scaling else centred


def _min_max_scaler(graph: Graph, scaler: Any, values: str) -> str:
    scaled = graph("Add", graph("Mul", values, scaler.scale_), scaler.min_)
    return graph("Clip", scaled, *map(float, scaler.feature_range)) if scaler.clip else scaled


def _pca(graph: Graph, pca: Any, values: str) -> str:
    spread = np.sqrt(pca.explained_variance_).clip(np.finfo(pca.explained_variance_.dtype).eps) if pca.whiten else 1
    return graph("MatMul", graph("Sub", values, pca.mean_), pca.components_.T / spread)


def _response(graph: Graph, estimator: Any, method: str, values: str) -> str:
    """What scikit-learn's meta-estimators take from a member: for two classes, a single column."""
    if method == "decision_function":
        return _lowered(_SCORES, graph, estimator, values)
    if method != "predict_proba":
        raise refuse(estimator, f"it is used through {method}; expected predict_proba or decision_function")
    probabilities = _lowered(_CLASSIFIERS, graph, estimator, values)
    return graph("Gather", probabilities, [1], axis=1) if len(estimator.classes_) == 2 else probabilities


def _calibrated(graph: Graph, estimator: Any, values: str) -> str:
    if estimator.method != "sigmoid":
        raise refuse(estimator, f"its method is {estimator.method}; only sigmoid is supported")
    members = []
    for member in estimator.calibrated_classifiers_:
        method = "decision_function" if hasattr(member.estimator, "decision_function") else "predict_proba"
        slope, offset = -np.array([(fit.a_, fit.b_) for fit in member.calibrators], float).T
        logits = graph("Add", graph("Mul", _response(graph, member.estimator, method, values), slope), offset)
        if len(slope) > 1:  # normalised sigmoids, by their logarithms: engines' own sigmoids round small values to 0
            logits = graph("Neg", graph("Softplus", graph("Neg", logits)))
        members.append(graph.from_logits(logits, len(slope)))
    return graph("Div", reduce(lambda a, b: graph("Add", a, b), members), float(len(members)))


def _stack(graph: Graph, estimator: Any, values: str) -> str:
    methods = [method for method in estimator.stack_method_ if method != "drop"]
    columns = [
        _response(graph, member, how, values) for member, how in zip(estimator.estimators_, methods, strict=True)
    ]
    joined = graph("Concat", *columns, *[values] * estimator.passthrough, axis=1)
    return _lowered(_CLASSIFIERS, graph, estimator.final_estimator_, joined)


_WRAPPERS = {"GridSearchCV": "best_estimator_", "RandomizedSearchCV": "best_estimator_", "FrozenEstimator": "estimator"}
_TRANSFORMS: dict[str, Lowering] = {
    "StandardScaler": _standard_scaler,
    "RobustScaler": _robust_scaler,
    "MinMaxScaler": _min_max_scaler,
    "PCA": _pca,
}
_SCORES = {name: lowering for family in FAMILIES.values() for name, lowering in family.scores.items()}
_CLASSIFIERS: dict[str, Lowering] = {
    **{name: lowering for family in FAMILIES.values() for name, lowering in family.probabilities.items()},
    "CalibratedClassifierCV": _calibrated,
    "StackingClassifier": _stack,
}


def _parse(scope: Any, head: Head, inputs: list[Any], custom_parsers: object = None) -> Any:
    operator = scope.declare_local_operator("BtEdgeHead", head)
    operator.inputs = inputs
    shape = [None, len(head.estimator.classes_)]
    operator.outputs.append(scope.declare_local_variable(PROBABILITIES, FloatTensorType(shape)))
    return operator.outputs


def _convert(scope: Any, operator: Any, container: Any) -> None:
    graph, head = Graph(scope, container), operator.raw_operator
    probabilities = _lowered(_CLASSIFIERS, graph, head.estimator, operator.inputs[0].full_name)
    if head.temperature is not None:
        logits = graph("Div", graph("Log", graph("Add", probabilities, head.floor)), head.temperature)
        probabilities = graph("Softmax", logits, axis=1)
    container.add_node("Identity", probabilities, operator.outputs[0].full_name)


update_registered_converter(Head, "BtEdgeHead", lambda _operator: None, _convert, parser=_parse)
