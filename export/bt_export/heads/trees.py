"""One lowering for decision trees, forests, XGBoost and LightGBM: all trees descend together, a level at a time."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from bt_export.heads.graph import Graph, refuse


class Tree(NamedTuple):
    """Columns by node. The root is node 0, a leaf's children are -1, and `feature <= threshold` goes left."""

    feature: NDArray[Any]
    threshold: NDArray[Any]
    left: NDArray[Any]
    right: NDArray[Any]
    value: NDArray[Any]  # a row for each node


def summed_leaves(graph: Graph, trees: Sequence[Tree], features: str) -> str:
    sizes = [len(tree.left) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    feature, threshold, left, right, value = (np.concatenate(column) for column in zip(*trees, strict=True))
    is_leaf, own = left < 0, np.arange(len(left))
    children = np.where(is_leaf, own, np.stack([left, right]) + np.repeat(roots, sizes))  # leaves point at themselves
    feature = np.where(is_leaf, 0, feature).astype(np.int32)
    rounded = np.clip(threshold, -3e38, 3e38).astype(np.float32)  # down, so that float32 features split as before
    rounded = np.where(rounded > threshold, np.nextafter(rounded, np.float32(-np.inf)), rounded)

    # Nodes are numbered in twos, so that a node's number plus its decision indexes the table of children.
    next_node = graph.constant((2 * children.T.ravel()).astype(np.int32))
    feature_at, threshold_at = (graph.constant(np.repeat(column, 2)) for column in (feature, rounded))

    def step(nodes: str | NDArray[Any], values: str, thresholds: str | NDArray[Any]) -> str:
        goes_right = graph("Cast", graph("Greater", values, thresholds), to=TensorProto.INT32)
        return graph("Gather", next_node, graph("Add", goes_right, nodes))

    nodes = step((2 * roots).astype(np.int32), graph("Gather", features, feature[roots], axis=1), rounded[roots])
    level = children[:, roots].ravel()
    while (level := level[~is_leaf[level]]).size:
        values = graph("GatherElements", features, graph("Gather", feature_at, nodes), axis=1)
        nodes, level = step(nodes, values, graph("Gather", threshold_at, nodes)), children[:, level].ravel()
    leaf_row = np.repeat(np.cumsum(is_leaf) - 1, 2).clip(0).astype(np.int32)
    leaves = graph("Gather", value[is_leaf].astype(float), graph("Gather", leaf_row, nodes))
    return graph("ReduceSum", leaves, [1], keepdims=0)


def forest(graph: Graph, estimator: Any, features: str) -> str:
    members = [member.tree_ for member in getattr(estimator, "estimators_", [estimator])]
    shares = (tree.value[:, 0] / tree.value[:, 0].sum(axis=1, keepdims=True) / len(members) for tree in members)
    trees = [
        Tree(tree.feature, tree.threshold, tree.children_left, tree.children_right, share)
        for tree, share in zip(members, shares, strict=True)
    ]
    return summed_leaves(graph, trees, features)


def xgboost(graph: Graph, estimator: Any, features: str) -> str:
    booster = estimator.get_booster()
    if booster.attr("best_iteration") is not None:
        booster = booster[: estimator.best_iteration + 1]
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, kind = learner["objective"]["name"], learner["gradient_booster"]["name"]
    if objective not in ("binary:logistic", "multi:softprob", "multi:softmax") or kind != "gbtree":
        raise refuse(estimator, f"it is {kind} with {objective}; only gbtree with logistic or softmax is supported")
    if not np.isnan(estimator.missing) or estimator.multi_strategy == "multi_output_tree":
        raise refuse(estimator, "a numeric `missing` and multi-output trees are not supported")
    # The starting score is stored differently from version to version, so take it from an answer.
    start = np.atleast_1d(estimator.predict(np.zeros((1, estimator.n_features_in_)), output_margin=True)[0]).astype(
        float
    )
    model, trees = learner["gradient_booster"]["model"], []
    for stored, column in zip(model["trees"], model["tree_info"], strict=True):
        if any(stored["split_type"]):
            raise refuse(estimator, "categorical splits are not supported")
        numbers = np.array(stored["split_conditions"], np.float32)  # thresholds for `<`, and the leaves' values
        feature, left, right = (np.array(stored[key]) for key in ("split_indices", "left_children", "right_children"))
        below = np.nextafter(numbers, np.float32(-np.inf))
        below[numbers == 0] = -np.finfo(np.float32).tiny  # engines flush denormal numbers to zero
        trees.append(Tree(feature, below, left, right, np.outer(numbers, np.eye(len(start))[column])))
        node = 0
        while left[node] >= 0:
            node = left[node] if numbers[node] > 0 else right[node]
        start[column] -= numbers[node]
    return graph.from_logits(graph("Add", summed_leaves(graph, trees, features), start), len(start))


def lightgbm(graph: Graph, estimator: Any, features: str) -> str:
    dump = estimator.booster_.dump_model()
    objective, columns = dump.get("objective", "custom"), dump["num_tree_per_iteration"]
    if not (objective == "binary sigmoid:1" or objective.startswith("multiclass ")) or dump["average_output"]:
        raise refuse(estimator, f"its objective is {objective}; only boosted binary and multiclass are supported")
    trees = []
    for index, stored in enumerate(dump["tree_info"]):
        nodes, rows = [stored["tree_structure"]], []
        for node in nodes:  # grows as it goes
            if node.get("decision_type", "<=") != "<=" or node.get("missing_type") == "Zero" or "leaf_coeff" in node:
                raise refuse(estimator, "categorical splits, zero_as_missing and linear trees are not supported")
            if "leaf_value" in node:
                rows.append((0, 0.0, -1, -1, node["leaf_value"] * np.eye(columns)[index % columns]))
            else:
                rows.append((node["split_feature"], node["threshold"], len(nodes), len(nodes) + 1, np.zeros(columns)))
                nodes += node["left_child"], node["right_child"]
        trees.append(Tree(*map(np.array, zip(*rows, strict=True))))
    return graph.from_logits(summed_leaves(graph, trees, features), columns)
