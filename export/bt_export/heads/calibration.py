"""Fit the probabilities' calibration and the abstaining thresholds on validation slices, and score answers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from bt_export.heads.lowering import Head
from bt_export.recipes.tables import Abstaining
from bt_runtime.model import Thresholds

LEAST_CONFIDENCE = 0.6  # however well a small validation set goes
_CANDIDATES = np.arange(LEAST_CONFIDENCE, 0.9901, 0.005)


def is_right(probabilities: NDArray[Any], allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(allowed[np.arange(len(allowed)), probabilities.argmax(axis=1)])


def scores(probabilities: NDArray[Any], allowed: NDArray[np.bool_], classes: tuple[str, ...]) -> dict[str, Any]:
    """Accuracy over all slices, and each class's recall over those labelled with it alone."""
    right, exact = is_right(probabilities, allowed), allowed & (allowed.sum(axis=1, keepdims=True) == 1)
    recalls = {
        name: round(float(right[rows].mean()), 4) for name, rows in zip(classes, exact.T, strict=True) if rows.any()
    }
    return {"slices": len(right), "accuracy": round(float(right.mean()), 4), "recall": recalls}


def calibrated(estimator: Any, features: NDArray[Any], allowed: NDArray[np.bool_]) -> Head:
    """The estimator with the temperature and floor that make the labels likeliest. Its answers' order is kept."""
    raw = estimator.predict_proba(features).astype(float)

    def head(logarithms: NDArray[Any]) -> Head:
        return Head(estimator, *np.exp(logarithms).tolist())

    def loss(logarithms: NDArray[Any]) -> float:
        return float(-np.log((head(logarithms).calibrate(raw) * allowed).sum(axis=1)).mean())

    return head(minimize(loss, np.log([1, 1e-3]), bounds=np.log([(0.6, 3), (1e-5, 0.1)])).x)


def choose_thresholds(
    probabilities: NDArray[Any],
    brain_scores: NDArray[Any],
    allowed: NDArray[np.bool_],
    background: int | None,
    aims: Abstaining,
) -> Thresholds:
    """The lowest thresholds that meet the aims. In order: few missed lesions, the share of `ok`, accuracy."""
    best, right = probabilities.max(axis=1), is_right(probabilities, allowed)
    says_background = probabilities.argmax(axis=1) == (-1 if background is None else background)
    for_background = LEAST_CONFIDENCE
    if background is not None:
        lesions = ~allowed[:, background]
        missed = [(says_background & (best >= level))[lesions].mean() for level in _CANDIDATES]
        for_background = next(
            (t for t, m in zip(_CANDIDATES, missed, strict=True) if m <= aims.missed_lesions), _CANDIDATES[-1]
        )
    confidence = LEAST_CONFIDENCE
    for level in _CANDIDATES:
        ok = best >= np.where(says_background, max(level, for_background), level)
        if not ok.any() or ok.mean() < aims.min_ok_share:
            break
        confidence = level
        if right[ok].mean() >= aims.ok_accuracy:
            break
    brain_score = min(0.5, np.floor(1000 * np.quantile(brain_scores, aims.rejected_brains) - 0.5).clip(0) / 1000)
    return Thresholds(*(round(float(v), 3) for v in (confidence, max(confidence, for_background), brain_score)))
