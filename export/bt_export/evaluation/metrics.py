"""A model's scores on labelled cases. `uncertain` counts by its label, and `rejected` as wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, roc_auc_score

from bt_export.evaluation.statistics import Bootstrap, estimate, ratio
from bt_runtime import Result
from bt_runtime.decision import Answer
from bt_runtime.model import ModelInfo

BINS = 15
_RANKING_RESAMPLES = 200  # each one sorts all the cases


@dataclass(frozen=True)
class Answers:
    info: ModelInfo
    probabilities: NDArray[Any]  # all 0 where the case was rejected
    is_ok: NDArray[np.bool_]
    allowed: NDArray[np.bool_]  # which classes the label allows

    @classmethod
    def of(cls, info: ModelInfo, results: Sequence[Result | Answer], allowed: NDArray[np.bool_]) -> "Answers":
        rows = [list(one.probabilities.values()) if one.probabilities else [0] * len(info.classes) for one in results]
        return cls(info, np.array(rows, float), np.array([one.status == "ok" for one in results]), allowed)

    @property
    def confidence(self) -> NDArray[Any]:
        return np.asarray(self.probabilities.max(axis=1))

    @property
    def said(self) -> NDArray[np.bool_]:
        """One class for each case, or none."""
        return np.asarray(
            np.eye(len(self.info.classes), dtype=bool)[self.probabilities.argmax(axis=1)]
            & (self.confidence > 0)[:, None]
        )

    @property
    def right(self) -> NDArray[np.bool_]:
        return np.asarray((self.said & self.allowed).any(axis=1))

    @property
    def typed(self) -> NDArray[np.bool_]:
        """The cases whose label is exactly one class."""
        return np.asarray(self.allowed.sum(axis=1) == 1)

    def reliability(self) -> NDArray[Any]:
        """For each typed, answered case, in its bin of confidence: 1, the confidence, and whether it is right."""
        bins = np.eye(BINS)[np.minimum((self.confidence * BINS).astype(int), BINS - 1)]
        values = (
            np.column_stack([np.ones(len(bins)), self.confidence, self.right])
            * (self.typed & (self.confidence > 0))[:, None]
        )
        return np.asarray(bins[:, :, None] * values[:, None])


def overall(answers: Answers, bootstrap: Bootstrap) -> dict[str, Any]:
    counts, confidences, hits = np.moveaxis(bootstrap.sums(answers.reliability()), 2, 0)
    return {
        "accuracy": bootstrap.share(answers.right),
        "ok_share": bootstrap.share(answers.is_ok),
        "ok_accuracy": bootstrap.share(answers.right, answers.is_ok),
        "rejected_share": bootstrap.share(answers.confidence == 0),
        "calibration_error": estimate(ratio(abs(confidences - hits).sum(axis=1), counts.sum(axis=1))),
    }


def by_class(answers: Answers, bootstrap: Bootstrap) -> dict[str, Any]:
    """Each class against the rest, their mean, the lesion against none, and the confusion matrix."""
    info, typed, said = answers.info, answers.typed, answers.said
    found, resampled = {}, []
    for index, name in enumerate(info.classes):
        truth, yes, score = (values[:, index] for values in (answers.allowed, said, answers.probabilities))
        found[name], measures = _one_against_rest(truth, yes, score, ~yes, typed, bootstrap)
        resampled += [measures] * bool(answers.allowed[typed, index].any())
    macro = {key: estimate(_mean([one[key] for one in resampled])) for key in (resampled[0] if resampled else ())}
    lesion = None
    if info.background:
        at, answered = info.classes.index(info.background), said.any(axis=1)
        truth, score = ~answers.allowed[:, at], (1 - answers.probabilities[:, at]) * answered
        lesion = _one_against_rest(truth, answered & ~said[:, at], score, said[:, at], np.ones_like(typed), bootstrap)[
            0
        ]
        lesion["cleared"] = bootstrap.share(said[:, at] & answers.is_ok, truth)
    confusion = answers.allowed[typed].T.astype(int) @ np.column_stack([said, ~said.any(axis=1)])[typed]
    return {"classes": found, "macro": macro, "lesion": lesion, "confusion": confusion.tolist()}


def _one_against_rest(
    truth: NDArray[Any],
    yes: NDArray[Any],
    score: NDArray[Any],
    no: NDArray[Any],
    among: NDArray[Any],
    bootstrap: Bootstrap,
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The figures, and the resamples behind them."""
    shares = {
        "recall": (yes, truth),
        "specificity": (no, ~truth),
        "precision": (truth, yes),
        "npv": (~truth, no),
        "accuracy": (np.where(truth, yes, no), among),
    }
    measures = {key: ratio(bootstrap.sums(a & b & among), bootstrap.sums(b & among)) for key, (a, b) in shares.items()}
    measures["f1"] = ratio(
        2 * bootstrap.sums(truth & yes & among), bootstrap.sums(truth & among) + bootstrap.sums(yes & among)
    )
    truth, score, weights = truth[among], score[among], bootstrap.weights(_RANKING_RESAMPLES)[:, among]
    for key, measure in (("auc", roc_auc_score), ("average_precision", average_precision_score)):
        values = (
            measure(truth, score, sample_weight=w) if w[truth].any() and w[~truth].any() else np.nan for w in weights
        )
        measures[key] = np.fromiter(values, float)
    figures = {key: estimate(values) for key, values in measures.items()}
    return figures | {key: bootstrap.share(a, b & among) for key, (a, b) in shares.items()}, measures


def _mean(rows: list[NDArray[Any]]) -> NDArray[Any]:
    """Over the classes for which the measure is defined."""
    return ratio(np.nansum(rows, axis=0), (~np.isnan(rows)).sum(axis=0))
