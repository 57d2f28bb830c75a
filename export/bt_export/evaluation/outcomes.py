"""One model's answers beside the truth: for each picture and series, each study, and each patient."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from bt_export.data.labels import allowed_among
from bt_export.errors import DataError
from bt_export.evaluation.cases import Case, Reply
from bt_export.evaluation.listed import is_rejected
from bt_export.recipes.tables import Labels
from bt_runtime import Classifier
from bt_runtime.decision import ANY_TUMOUR, AnyResult, judge_study
from bt_runtime.model import Model, ModelInfo

Truths = dict[str, tuple[bool, ...]]  # for each label, which of a model's classes it allows


class Verdict(str, Enum):
    """What became of a case, from the worst to the best."""

    CLEARED_TUMOUR = "cleared tumour"
    MISSED_TUMOUR = "missed tumour"
    FALSE_ALARM = "false alarm"
    WRONG_CLASS = "wrong class"
    NOT_REJECTED = "not rejected"
    WRONGLY_REJECTED = "wrongly rejected"
    RIGHT = "right"


@dataclass(frozen=True)
class Outcome:
    """The answer for one case, or for the cases of a study or a patient."""

    info: ModelInfo
    cases: tuple[Case, ...]
    truth: str  # the label, as the data spells it
    allowed: tuple[bool, ...]  # none, for what is not MR of a head
    result: AnyResult
    reply: Reply | None = None  # for one case

    @property
    def patient(self) -> str:
        """The group that intervals resample."""
        return self.cases[0].patient

    @property
    def true_classes(self) -> set[str]:
        """The classes that its label allows."""
        return {name for name, is_allowed in zip(self.info.classes, self.allowed, strict=True) if is_allowed}

    @property
    def is_head(self) -> bool:
        """Whether it is MR of a head."""
        return any(self.allowed)

    @property
    def is_tumour_free(self) -> bool:
        """By its label."""
        return self.info.background in self.true_classes

    @property
    def has_tumour(self) -> bool:
        """By its label. Never, for a model without a background class."""
        return self.is_head and self.info.background is not None and not self.is_tumour_free

    @property
    def has_one_class(self) -> bool:
        """Whether its label is exactly one of the model's classes."""
        return sum(self.allowed) == 1

    @property
    def is_ok(self) -> bool:
        """Whether the model was sure."""
        return self.result.status == "ok"

    @property
    def said_no_tumour(self) -> bool:
        """Whether the answer's label is the background class."""
        return self.result.label is not None and self.result.label == self.info.background

    @property
    def is_cleared(self) -> bool:
        """Whether the answer is `ok` and no tumour."""
        return self.is_ok and self.said_no_tumour

    @property
    def has_ok_type(self) -> bool:
        """Whether the answer is `ok` and names a type."""
        return self.is_ok and self.result.is_tumour and self.result.label != ANY_TUMOUR

    @property
    def verdict(self) -> Verdict:
        """By the answer's label, so `tumor` is right for a tumour of any type."""
        label = self.result.label
        if not self.is_head:
            return Verdict.RIGHT if label is None else Verdict.NOT_REJECTED
        if self.has_tumour and not self.result.is_tumour:
            return Verdict.CLEARED_TUMOUR if self.is_cleared else Verdict.MISSED_TUMOUR
        if label is None:
            return Verdict.WRONGLY_REJECTED
        if label in self.true_classes or (self.has_tumour and label == ANY_TUMOUR):
            return Verdict.RIGHT
        return Verdict.FALSE_ALARM if self.is_tumour_free else Verdict.WRONG_CLASS

    @property
    def tumour_ml(self) -> float | None:
        """The largest among its masks."""
        return max((case.tumour_ml for case in self.cases if case.tumour_ml), default=None)


class Entrant(NamedTuple):
    """A model under evaluation."""

    name: str
    model: Model
    classifier: Classifier
    outcomes: list[Outcome]  # one for each case


def truths_for(info: ModelInfo, labels: set[str]) -> Truths:
    """Raises `DataError` for a label that is none of the model's classes."""
    rules = Labels(**info.provenance.get("recipe", {}).get("labels", {}))
    truths = {label: tuple(allowed_among(info.classes, info.background, label, rules)) for label in labels}
    if unknown := sorted(label for label, allowed in truths.items() if not any(allowed) and not is_rejected(label)):
        raise DataError(
            f"{info.name} has no class for the labels {unknown}; it knows {list(info.classes)}. "
            f"Label any other tumour `{rules.any_lesion}`, and what is not MR of a head `rejected`"
        )
    return truths


def of_cases(cases: Sequence[Case], model: int, info: ModelInfo) -> list[Outcome]:
    """For the model with this number among each case's replies."""
    truths = truths_for(info, {case.entry.label for case in cases})
    outcomes = []
    for case in cases:
        label, reply = case.entry.label, case.replies[model]
        outcomes.append(Outcome(info, (case,), label, truths[label], reply.result, reply))
    return outcomes


def of_studies(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """As the runtime judges them. A study needs a series of a head, since pictures alone can't clear one."""
    studies = []
    for members in _grouped(outcomes, study_of):
        if any(one.is_head and one.cases[0].is_series for one in members):
            answer = judge_study([one.reply.result for one in members if one.reply])
            studies.append(_joined(members, answer))
    return studies


def of_patients(studies: Sequence[Outcome]) -> list[Outcome]:
    """A patient gets the most alarming answer among their studies, and so is cleared only if every one is."""
    return [_joined(members, max(members, key=_alarm).result) for members in _grouped(studies, lambda one: one.patient)]


def worst_first(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """By verdict. Within one, the surest mistakes and the least sure right answers come first."""
    order = list(Verdict)

    def rank(one: Outcome) -> tuple[int, float]:
        sureness = one.is_ok + (one.result.confidence or 0)
        return order.index(one.verdict), sureness if one.verdict == Verdict.RIGHT else -sureness

    return sorted(outcomes, key=rank)


def study_of(outcome: Outcome) -> Hashable:
    """Within the patient, as a `study` column may only number each patient's visits."""
    (case,) = outcome.cases
    return case.patient, case.entry.study or case.listed.series.study or object()


def _alarm(study: Outcome) -> tuple[bool, ...]:
    is_tumour = study.result.is_tumour
    return is_tumour, is_tumour and study.is_ok, study.result.label is None, not study.is_ok


def _grouped(outcomes: Sequence[Outcome], key: Callable[[Outcome], Hashable]) -> list[list[Outcome]]:
    groups: defaultdict[Hashable, list[Outcome]] = defaultdict(list)
    for one in outcomes:
        groups[key(one)].append(one)
    return list(groups.values())


def _joined(members: Sequence[Outcome], result: AnyResult) -> Outcome:
    """A tumour in any member is a tumour in the whole, and a member that knows its type tells it."""
    heads = [one for one in members if one.is_head]
    tumours = [one for one in heads if one.has_tumour] or heads
    telling = [one for one in tumours if one.has_one_class] or tumours
    allowed = tuple(map(any, zip(*(one.allowed for one in telling), strict=True)))
    truth = " and ".join(sorted({one.truth for one in telling}))
    return Outcome(heads[0].info, tuple(case for one in heads for case in one.cases), truth, allowed, result)
