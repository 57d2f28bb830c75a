"""A model's scores by class. `uncertain` counts by its label, and `rejected` as wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, roc_auc_score

from bt_export.evaluation.statistics import Bootstrap, Resampled, ratio
from bt_runtime.decision import ANY_TUMOUR, MORE_LIKELY_THAN_NOT, Answer, AnyResult
from bt_runtime.model import ModelInfo

BINS = 15
_RANKING_RESAMPLES = 200  # each one sorts all the cases
Flags = NDArray[np.bool_]


class Question(NamedTuple):
    """One class against the rest. A rejected case was answered neither yes nor no."""

    truth: Flags
    yes: Flags
    no: Flags
    score: NDArray[Any]
    among: Flags  # the cases whose label settles it


@dataclass(frozen=True)
class Answers:
    """What one model said of some cases, a row for each."""

    info: ModelInfo
    probabilities: NDArray[Any]  # all 0 where the case was rejected
    is_ok: Flags
    allowed: Flags  # which classes the label allows
    names_no_type: Flags | bool = False  # the answer's label is `tumor`

    @classmethod
    def of(cls, info: ModelInfo, results: Sequence[AnyResult | Answer], allowed: Flags) -> "Answers":
        """From the runtime's results."""
        rows = [list(one.probabilities.values()) if one.probabilities else [0] * len(info.classes) for one in results]
        is_ok = np.array([one.status == "ok" for one in results], bool)
        names_no_type = np.array([one.is_tumour and one.label == ANY_TUMOUR for one in results], bool)
        return cls(info, np.array(rows, float).reshape(allowed.shape), is_ok, allowed, names_no_type)

    @property
    def is_answered(self) -> Flags:
        """Whether each case was not rejected."""
        return np.asarray(self.probabilities.any(axis=1))

    @property
    def is_background(self) -> Flags:
        """For each class."""
        return np.array([name == self.info.background for name in self.info.classes])

    @cached_property
    def tumour(self) -> Question:
        """Any tumour against none, decided as the runtime does. It needs a background class."""
        background = self.probabilities[:, self.is_background].sum(axis=1)
        score = (1 - background).round(6) * self.is_answered
        yes = score >= MORE_LIKELY_THAN_NOT
        truth = np.asarray(self.allowed[:, ~self.is_background].any(axis=1))
        return Question(truth, yes, self.is_answered & ~yes, score, np.ones(len(yes), bool))

    @cached_property
    def said(self) -> Flags:
        """One class for each case, or none: whether there is a tumour comes first, and then its likeliest type."""
        is_open = np.ones(self.allowed.shape, bool)
        if self.info.background:
            is_open = self.is_background != self.tumour.yes[:, None]
        chosen = np.where(is_open, self.probabilities, -1).argmax(axis=1)
        return np.asarray(np.eye(len(self.info.classes), dtype=bool)[chosen] & self.is_answered[:, None])

    @property
    def right(self) -> Flags:
        """Whether the label allows that class."""
        return np.asarray((self.said & self.allowed).any(axis=1))

    @property
    def label_is_true(self) -> Flags:
        """As `right`, but an answer that names no type is not held to its likeliest."""
        return np.asarray(self.right | (self.names_no_type & self.tumour.truth))

    @property
    def typed(self) -> Flags:
        """The cases whose label is exactly one class."""
        return np.asarray(self.allowed.sum(axis=1) == 1)

    @property
    def confidence(self) -> NDArray[Any]:
        """The probability of what `right` asks: of any tumour, where one was found and its type is not known."""
        of_class = (self.probabilities * self.said).sum(axis=1)
        return np.where(~self.typed & self.tumour.yes, self.tumour.score, of_class)

    def question(self, index: int) -> Question:
        """A tumour of unknown type counts against the background class, and is left out for each type."""
        truth, yes = self.allowed[:, index], self.said[:, index]
        return Question(truth, yes, self.is_answered & ~yes, self.probabilities[:, index], self.typed | ~truth)

    def reliability(self) -> NDArray[Any]:
        """For each answered case, in its bin of confidence: 1, the confidence, and whether it is right."""
        bins = np.eye(BINS)[np.minimum((self.confidence * BINS).astype(int), BINS - 1)]
        values = np.column_stack([np.ones(len(bins)), self.confidence, self.right]) * self.is_answered[:, None]
        return np.asarray(bins[:, :, None] * values[:, None])


def overall(answers: Answers, bootstrap: Bootstrap) -> dict[str, Any]:
    """Accuracy, abstention and calibration."""
    counts, confidences, hits = np.moveaxis(bootstrap.sums(answers.reliability()), 2, 0)
    error = ratio(abs(confidences - hits).sum(axis=1), counts.sum(axis=1))
    return {
        "accuracy": bootstrap.share(answers.right),
        "ok_share": bootstrap.share(answers.is_ok),
        "ok_accuracy": bootstrap.share(answers.label_is_true, answers.is_ok),
        "rejected_share": bootstrap.share(~answers.is_answered),
        "calibration_error": Resampled(error, bootstrap.groups(answers.is_answered)).estimate(),
    }


def by_class(answers: Answers, bootstrap: Bootstrap) -> dict[str, Any]:
    """Each class against the rest, their mean, the lesion against none, and the confusion matrix."""
    classes, averaged = {}, []
    for index, name in enumerate(answers.info.classes):
        question = answers.question(index)
        is_present = (question.truth & question.among).any()
        if not is_present and question.truth.any():
            # Only its false alarms could be counted, as the tumours that may be of this type are left out.
            question = question._replace(among=np.zeros_like(question.among))
        classes[name], resampled = _one_against_rest(question, bootstrap)
        if is_present:
            averaged.append(resampled)

    lesion = None
    if answers.info.background:
        tumour = answers.tumour
        lesion, resampled = _one_against_rest(tumour, bootstrap)
        lesion["cleared"] = bootstrap.share(tumour.no & answers.is_ok, tumour.truth)
        if tumour.truth.any() and not (tumour.truth & answers.typed).any():
            averaged.append(resampled)
    macro = {key: _mean([one[key] for one in averaged]).estimate() for key in (averaged[0] if averaged else ())}
    return {"classes": classes, "macro": macro, "lesion": lesion} | _confusion(answers)


def _confusion(answers: Answers) -> dict[str, Any]:
    """A row for each class, and one for tumours of unknown type. The last column counts what was rejected."""
    names, truths = list(answers.info.classes), answers.allowed & answers.typed[:, None]
    if not answers.typed.all():
        names.append(ANY_TUMOUR)
        truths = np.column_stack([truths, ~answers.typed])
    counts = truths.T.astype(int) @ np.column_stack([answers.said, ~answers.is_answered])
    return {"confusion": counts.tolist(), "confusion_rows": names}


def _one_against_rest(question: Question, bootstrap: Bootstrap) -> tuple[dict[str, Any], dict[str, Resampled]]:
    """The figures, and the resamples behind them."""
    truth, yes, no, score, among = question
    shares = {
        "recall": (yes, truth & among),
        "specificity": (no, ~truth & among),
        "precision": (truth, yes & among),
        "npv": (~truth, no & among),
        "accuracy": (np.where(truth, yes, no), among),
    }
    resampled = {key: bootstrap.mean(*pair) for key, pair in shares.items()}
    f1 = ratio(2 * bootstrap.sums(truth & yes & among), bootstrap.sums(truth & among) + bootstrap.sums(yes & among))
    resampled["f1"] = Resampled(f1, bootstrap.groups((truth | yes) & among))

    fewer_groups = min(bootstrap.groups(truth & among), bootstrap.groups(~truth & among))
    truth, score, weights = truth[among], score[among], bootstrap.weights(_RANKING_RESAMPLES)[:, among]
    for key, measure in (("auc", roc_auc_score), ("average_precision", average_precision_score)):
        values = [
            measure(truth, score, sample_weight=w) if w[truth].any() and w[~truth].any() else np.nan for w in weights
        ]
        resampled[key] = Resampled(np.array(values), fewer_groups)
    figures = {key: one.estimate() for key, one in resampled.items()}
    return figures | {key: bootstrap.share(*pair) for key, pair in shares.items()}, resampled


def _mean(classes: list[Resampled]) -> Resampled:
    """Over the classes for which the measure is defined. One more group would weigh most in the smallest."""
    values = np.array([one.values for one in classes])
    groups = [one.groups for one in classes if one.groups]
    mean = ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))
    return Resampled(mean, len(groups) * min(groups, default=0))
