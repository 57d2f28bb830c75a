"""Nearest neighbours as one matrix product and a TopK."""

from collections import Counter
from typing import Any

import numpy as np

from bt_export.heads.graph import Graph, refuse

_SPARE_CANDIDATES = 8
_MAX_CANDIDATES = 3839  # TensorRT's TopK


def knn(graph: Graph, estimator: Any, features: str) -> str:
    """The product only shortlists, as it loses digits and TopK orders ties as it likes; exact distances decide.

    Of references at the same distance, the earlier one wins.
    """
    if estimator.effective_metric_ != "euclidean" or estimator.effective_metric_params_.get("w") is not None:
        raise refuse(estimator, f"its metric is {estimator.effective_metric_}; only plain euclidean is supported")
    if estimator.weights not in ("uniform", "distance", None):
        raise refuse(estimator, "its weights are a function; use 'uniform' or 'distance'")
    k, references = estimator.n_neighbors, np.asarray(estimator._fit_X, np.float32)
    seen: Counter[bytes] = Counter()
    kept = []
    for row, key in enumerate(reference.tobytes() for reference in references):
        seen[key] += 1
        if seen[key] <= k:  # further copies can never be chosen, and would crowd the shortlist
            kept.append(row)
    references, votes = references[kept], np.eye(len(estimator.classes_))[estimator._y[kept]]
    count = min(len(references), 2 * k + _SPARE_CANDIDATES)
    if not k <= count <= _MAX_CANDIDATES:
        raise refuse(estimator, f"n_neighbors is {k}, which is too many")

    centre, stored = references.mean(axis=0), graph.constant(references)
    half_norms = ((references.astype(float) - centre) ** 2).sum(axis=1) / 2
    nearness = graph("Gemm", graph("Sub", features, centre), stored, -half_norms, transB=1)
    rows = graph.outputs(2, "TopK", nearness, [count], axis=1)[1]
    offsets = graph("Sub", graph("Gather", stored, rows), graph("Unsqueeze", features, [1]))
    squared = graph("ReduceSum", graph("Mul", offsets, offsets), [2], keepdims=0)

    def against_each_other(values: str) -> tuple[str, str]:
        return graph("Unsqueeze", values, [1]), graph("Unsqueeze", values, [2])

    distances, order = against_each_other(squared), against_each_other(graph.as_float(rows))
    ahead = graph("Or", graph("Less", *distances), graph("And", graph("Equal", *distances), graph("Less", *order)))
    weights = graph.as_float(graph("Less", graph("ReduceSum", graph.as_float(ahead), [2], keepdims=0), float(k)))
    if estimator.weights == "distance":
        weights = graph("Div", weights, graph("Max", graph("Sqrt", squared), 1e-18))
    weighted = graph("Mul", graph("Gather", votes, rows), graph("Unsqueeze", weights, [2]))
    return graph.normalised(graph("ReduceSum", weighted, [1], keepdims=0))
