"""Linear classifiers as one matrix product."""

from typing import Any

from bt_export.heads.graph import Graph


def scores(graph: Graph, estimator: Any, values: str) -> str:
    return graph.affine(values, estimator.coef_, estimator.intercept_)


def logistic(graph: Graph, estimator: Any, values: str) -> str:
    return graph.from_logits(scores(graph, estimator, values), len(estimator.coef_))
