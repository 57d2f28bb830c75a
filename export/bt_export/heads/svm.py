"""A support vector machine's decision function as two matrix products."""

from itertools import combinations
from typing import Any

import numpy as np

from bt_export.heads.graph import Graph, refuse


def svc_scores(graph: Graph, estimator: Any, features: str) -> str:
    if estimator.kernel not in ("rbf", "linear"):
        raise refuse(estimator, f"its kernel is {estimator.kernel}; only rbf and linear are supported")
    classes = len(estimator.classes_)
    pairs = list(combinations(range(classes), 2))
    owners = np.repeat(np.arange(classes), estimator.n_support_)
    weights = np.array(
        [(owners == a) * estimator.dual_coef_[b - 1] + (owners == b) * estimator.dual_coef_[a] for a, b in pairs]
    )
    vectors = np.asarray(estimator.support_vectors_)
    centre = vectors.mean(axis=0).astype(np.float32)  # or float32 would lose the distances to cancellation
    centred = graph("Sub", features, centre)
    if estimator.kernel == "linear":
        margins = graph.affine(centred, weights @ vectors, estimator.intercept_ + weights @ vectors @ centre)
    else:
        gamma, vectors = float(estimator._gamma), vectors - centre
        own = graph("Mul", graph("ReduceSum", graph("Mul", centred, centred), [1]), gamma)
        exponent = graph("Sub", graph.affine(centred, 2 * gamma * vectors, -gamma * (vectors**2).sum(axis=1)), own)
        margins = graph.affine(graph("Exp", exponent), weights, estimator.intercept_)
    if classes == 2 or estimator.decision_function_shape == "ovo":
        return margins

    # One against the rest, as scikit-learn has it: votes, with the summed margins squeezed in to break ties.
    first, second = (np.eye(classes)[list(side)].T for side in zip(*pairs, strict=True))
    votes = graph.affine(graph.as_float(graph("Less", margins, 0.0)), second - first, first.sum(axis=1))
    total = graph("MatMul", margins, (first - second).T)
    return graph("Add", votes, graph("Div", total, graph("Mul", graph("Add", graph("Abs", total), 1.0), 3.0)))
