"""Try the ways to adapt by cross-validation, and keep the fullest one that gains something at no loss."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
from tqdm import tqdm

from bt_export.adapt import site, tuning
from bt_export.adapt.comparison import DICE, compare, dice_of, losses
from bt_export.adapt.decision import Decision, Known, Refitter, Way, decided
from bt_export.adapt.lines import LEAST_PATIENTS
from bt_export.adapt.slabs import labelled_series
from bt_export.evaluation.outcomes import Outcome
from bt_export.graph.verify import stamped
from bt_runtime.model import Model


class Choice(NamedTuple):
    """A model that was fitted on all the cases, and the answers for each from one that was fitted without it."""

    model: Model
    outcomes: list[Outcome]
    tuned_sequences: list[str]
    decision: Decision
    calibrated_sequences: list[str]

    @property
    def is_unchanged(self) -> bool:
        """Whether nothing was kept."""
        return not self.tuned_sequences and self.decision == Decision()


class CrossValidation:
    """Every answer comes from a whole model file, through the runtime. `notes` say what was not done, and why."""

    def __init__(self, model: Model, outcomes: Sequence[Outcome], folds: int) -> None:
        self.notes: list[str] = []
        self._info, self._outcomes = model.info, list(outcomes)
        self._graph = onnx.load_from_string(model.data)
        self._count, self._folds = folds, site.folds_of(outcomes, folds)
        self._graphs = [self._graph] * (folds + 1)  # one without each fold, and one for all
        self._with_tuned, self._tuned_sequences = self._outcomes, list[str]()

    def tune_mask(self, steps: int) -> None:
        """The tuned mask is kept for the sequences in which it outlines better."""
        masked = [one for one in self._outcomes if site.has_mask(one) and one.result.label]
        sequences = tuning.taught_sequences([(one.patient, _told(one)) for one in masked])
        if not (sequences and (taps := tuning.taps_of(self._graph, self._info))):
            if any(one.cases[0].entry.mask for one in self._outcomes):
                self.notes.append(f"The masks were not used: {self._why_no_tuning(bool(sequences))}.")
            return
        free = [one for one in self._outcomes if one.is_tumour_free and one.cases[0].is_series and one.result.label]
        folds = {one.patient: fold for one, fold in zip(self._outcomes, self._folds, strict=True)}
        with tempfile.TemporaryDirectory(prefix="bt-adapt-") as cache:
            series = labelled_series([one for one in masked + free if _told(one) in sequences], Path(cache))
            tuned = tuning.tune(self._graph, self._info, taps, series, folds, steps)
        # These read the tuned mask without any limits. They only tell the refitting what that mask shows.
        graphs = tuned.graphs(self._graph, self._info, sequences)
        unlimited = self._answers([stamped(graph, self._info) for graph in graphs[:-1]])
        pairs = list(map(Known, self._outcomes, unlimited))
        kept = [name for name in sequences if _outlines_better([one for one in pairs if _told(one.old) == name])]
        if dropped := [name for name in sequences if name not in kept]:
            self.notes.append(f"The tuned mask was dropped for {', '.join(dropped)}: it outlined no better.")
        if kept:
            self._graphs, self._tuned_sequences = tuned.graphs(self._graph, self._info, kept), kept
            self._with_tuned = [new if _told(old) in kept else old for old, new in pairs]

    def choose(self, sensitivity: float | None) -> Choice:
        """The first way that gains something at no loss; else the tuned mask alone; else nothing."""
        known = list(map(Known, self._outcomes, self._with_tuned))
        refitter = Refitter(self._info, known)
        if not refitter.calibrated_sequences:
            self.notes.append(
                f"The calibration was not refitted: that needs {LEAST_PATIENTS} patients with a tumour and "
                f"{LEAST_PATIENTS} without, in the same sequence."
            )
        tried, refusal = [Decision()], ""
        for way in self._ways(sensitivity):
            if (decision := refitter.fit(known, way)) in tried:
                continue
            tried.append(decision)
            by_fold = [
                refitter.fit([one for one, its in zip(known, self._folds, strict=True) if its != fold], way)
                for fold in range(self._count)
            ]
            choice = self._tried(by_fold, decision, refitter.calibrated_sequences if way.calibrates else [])
            changes = compare(self._outcomes, choice.outcomes)
            lost, gains = losses(changes, sensitivity), any(one.is_gain and one.key != DICE for one in changes)
            if gains and not lost:
                return choice
            if lost and sensitivity is None:
                lost[0] += ". To trade missed tumours against false alarms, give --sensitivity"
            refusal = refusal or (lost[0] if lost else "it gained nothing")
        if refusal:
            self.notes.append(f"The refitted decision was dropped: {refusal}.")
        if self._tuned_sequences:
            choice = self._tried([Decision()] * self._count, Decision(), [])
            changes = compare(self._outcomes, choice.outcomes)
            if not losses(changes) and any(one.is_gain for one in changes):
                return choice
            self.notes.append("The tuned mask was dropped: it gained too little.")
        return Choice(stamped(self._graph, self._info), self._outcomes, [], Decision(), [])

    def _ways(self, sensitivity: float | None) -> Iterator[Way]:
        if self._tuned_sequences:
            yield Way(calibrates=True, reads_tuned=True, sensitivity=sensitivity)
        yield Way(calibrates=True, sensitivity=sensitivity)
        yield Way(calibrates=False, sensitivity=sensitivity)

    def _tried(self, by_fold: Sequence[Decision], on_all: Decision, calibrated: list[str]) -> Choice:
        pairs = zip(self._graphs[:-1], by_fold, strict=True)
        outcomes = self._answers([decided(self._graph, graph, self._info, decision) for graph, decision in pairs])
        model = decided(self._graph, self._graphs[-1], self._info, on_all)
        return Choice(model, outcomes, self._tuned_sequences, on_all, calibrated)

    def _answers(self, models: Sequence[Model]) -> list[Outcome]:
        """Each case's, from the model of its fold."""
        found: dict[int, Outcome] = {}
        for fold, model in enumerate(tqdm(models, "cross-validating", disable=None, leave=False)):
            rows = [row for row, its in enumerate(self._folds) if its == fold]
            found |= zip(rows, site.answers(model, [self._outcomes[row] for row in rows]), strict=True)
        return [found[row] for row in range(len(self._outcomes))]

    def _why_no_tuning(self, has_enough: bool) -> str:
        if has_enough or not (self._info.has_mask and self._info.sequences):
            return "this model has no mask that can be tuned; `edge` has"
        return f"tuning needs those of {tuning.LEAST_MASKED_PATIENTS} patients in the same sequence"


def _outlines_better(pairs: Sequence[Known]) -> bool:
    """On the tumours that are found either way. With none of those, there is nothing to lose."""
    found = [(old, new) for old, new in pairs if site.has_mask(old) and old.result.is_tumour and new.result.is_tumour]
    return not found or sum(dice_of(new) - dice_of(old) for old, new in found) > 0


def _told(outcome: Outcome) -> str | None:
    return outcome.reply.result.sequence if outcome.reply else None
