"""Refit how a model decides on slices and on series, and put that into its graphs and thresholds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from bt_export.adapt.graphs import MAPS, Extension, SeriesExtension
from bt_export.adapt.lines import Example, fit_line, for_sensitivity, with_both_sides
from bt_export.adapt.recalibration import Line, log_odds, recalibrated, recalibration
from bt_export.evaluation.outcomes import Outcome, study_of
from bt_export.graph.verify import stamped
from bt_export.heads.calibration import LEAST_CONFIDENCE, choose_thresholds
from bt_export.heads.series import beyond
from bt_export.recipes.tables import Abstaining
from bt_runtime.model import PROBABILITIES, SEQUENCE_PROBABILITIES, Model, ModelInfo, SeriesThresholds

_EVIDENCE = 0.75  # slices from here on keep the runtime from clearing their series, so they are never lowered


class Way(NamedTuple):
    """How much of the decision is refitted. The thresholds always are."""

    calibrates: bool
    reads_tuned: bool = False
    sensitivity: float | None = None


class Known(NamedTuple):
    """A case, with the answers of the model as it was, and with a mask that was tuned without its patient."""

    old: Outcome
    tuned: Outcome


class Decision(NamedTuple):
    """What to change. The default is nothing."""

    slice_step: onnx.ModelProto | None = None
    series_step: onnx.ModelProto | None = None
    reads_tuned: bool = False
    info: ModelInfo | None = None  # with other thresholds


class Refitter:
    """Which sequences can be refitted is settled on all the cases, so that the folds try what the final model does."""

    def __init__(self, info: ModelInfo, known: Sequence[Known]) -> None:
        self._info = info
        self._seen = [with_both_sides(self._examples(level)) for level in self._levels(known)]

    @property
    def calibrated_sequences(self) -> list[str]:
        """Those with enough patients on both sides, as pictures or as series."""
        return [(self._info.sequences or ("all scans",))[index] for index in sorted(set().union(*self._seen))]

    def fit(self, known: Sequence[Known], way: Way) -> Decision:
        """The limits of each step rest on the old thresholds, which can then only rise."""
        info, slice_step, series_step = self._info, None, None
        for_slices, for_series = self._levels(known)
        slice_lines = self._lines(for_slices, way._replace(reads_tuned=False), self._seen[0])
        series_lines = self._lines(for_series, way, self._seen[1])
        if any(line != Line() for line in slice_lines):
            old = info.thresholds  # a fused model has none, and so no room for doubt
            levels = [max(level, LEAST_CONFIDENCE) for level in (old.confidence, old.background_confidence)]
            info = replace(info, thresholds=replace(old, confidence=levels[0], background_confidence=levels[1]))
            confidence, sure = ([level] * len(slice_lines) for level in (levels[0], min(levels[0], _EVIDENCE)))
            slice_step = recalibration(info, slice_lines, confidence, sure)
        if info.series_part and any(line != Line() for line in series_lines):
            confidence = [info.series_part.thresholds[name].confidence for name in info.sequences]
            series_step = recalibration(info, series_lines, confidence, confidence)

        if pictures := [one for one in for_slices if not one.old.cases[0].is_series]:
            info = _with_slice_thresholds(info, [one.old for one in pictures], self._answers(pictures, slice_step))
        if for_series:
            info = _with_series_thresholds(
                info, [one.old for one in for_series], self._answers(for_series, series_step)
            )
        reads_tuned = any(line.reads_tuned for line in series_lines)
        return Decision(slice_step, series_step, reads_tuned, None if info == self._info else info)

    def _levels(self, known: Sequence[Known]) -> tuple[list[Known], list[Known]]:
        """The cases that the slices' probabilities decide, and those that the series part does."""
        usable = [one for one in known if (one.old.has_tumour or one.old.is_tumour_free) and one.old.result.label]
        if not self._info.series_part:
            return usable, []
        series = [one for one in usable if one.old.cases[0].is_series]
        return [one for one in usable if not one.old.cases[0].is_series], series

    def _lines(self, known: Sequence[Known], way: Way, seen: Collection[int]) -> list[Line]:
        examples, lines = self._examples(known), [Line()] * max(len(self._info.sequences), 1)
        if way.calibrates:
            for sequence in with_both_sides(examples, least=1).intersection(seen):
                lines[sequence] = fit_line([one for one in examples if one.sequence == sequence], way.reads_tuned)
        if way.sensitivity is None:
            return lines
        return for_sensitivity(lines, examples, way.sensitivity, seen)

    def _examples(self, known: Sequence[Known]) -> list[Example]:
        return [
            Example(
                patient=old.patient,
                exam=study_of(old) if old.cases[0].is_series else object(),
                sequence=_sequence_of(old),
                has_tumour=old.has_tumour,
                old_logit=log_odds(old.result.tumour_probability or 0),
                tuned_logit=log_odds(tuned.result.tumour_probability or 0),
            )
            for old, tuned in known
        ]

    def _answers(self, known: Sequence[Known], step: onnx.ModelProto | None) -> NDArray[Any]:
        old, tuned = (
            np.array([list((one.result.probabilities or {}).values()) for one in side])
            for side in zip(*known, strict=True)
        )
        sequences = np.array([_sequence_of(one.old) for one in known], np.int64)
        return recalibrated(step, old, tuned, sequences) if step else old


def decided(before: onnx.ModelProto, graph: onnx.ModelProto, info: ModelInfo, decision: Decision) -> Model:
    """`graph` is the slice graph `before`, perhaps with a tuned mask. Series go by the old mask by default."""
    info = decision.info or info
    slices = Extension(graph.graph, info, "slices")
    if decision.slice_step:
        old = slices.supersede(PROBABILITIES)
        first = np.zeros((1, 1), np.int64)
        sequence = (
            slices.add("ArgMax", SEQUENCE_PROBABILITIES, axis=1) if info.sequences else slices.add("Identity", first)
        )
        new = slices.inline(decision.slice_step, {"old": old, "tuned": old, "sequence": sequence})
        slices.add("Identity", new, output=PROBABILITIES)
    after = slices.finished()
    if info.series_part and (decision.series_step or after.graph.output != before.graph.output):
        series = SeriesExtension(before, after, info)
        answer = series.old_answer()
        if decision.series_step:
            tuned = series.old_answer(but_with_new=MAPS) if decision.reads_tuned else answer
            sequence = series.add("ArgMax", series.add("ReduceSum", SEQUENCE_PROBABILITIES, [0]), axis=1)
            answer = series.inline(decision.series_step, {"old": answer, "tuned": tuned, "sequence": sequence})
        info = replace(info, series_part=replace(info.series_part, graph_base64=series.packed(answer)))
    return stamped(after, info)


def _sequence_of(outcome: Outcome) -> int:
    assert outcome.reply
    sequence = outcome.reply.result.sequence
    return outcome.info.sequences.index(sequence) if sequence else 0


def _with_slice_thresholds(info: ModelInfo, pictures: Sequence[Outcome], answers: NDArray[Any]) -> ModelInfo:
    """Each rises to what export would choose on these pictures, if it lets a wrong `ok` through among them."""
    assert info.background
    old, background = info.thresholds, info.classes.index(info.background)
    allowed = np.array([one.allowed for one in pictures])
    is_free, clear = allowed[:, background], answers[:, background]
    aims = Abstaining(**info.provenance.get("recipe", {}).get("abstaining", {}))
    wanted = choose_thresholds(answers, np.ones(1), allowed, None if is_free.all() else background, aims)
    new = old
    if (1 - clear[is_free] >= max(old.confidence, 0.5)).any():
        new = replace(new, confidence=max(old.confidence, wanted.confidence))
    if (clear[~is_free] >= max(old.background_confidence, 0.5)).any():
        new = replace(new, background_confidence=max(old.background_confidence, wanted.background_confidence))
    return replace(info, thresholds=new)


def _with_series_thresholds(info: ModelInfo, series: Sequence[Outcome], answers: NDArray[Any]) -> ModelInfo:
    """Each rises beyond the site's worst mistake in its sequence, if that mistake would be `ok`."""
    assert info.background and info.series_part
    clear, has_tumour = answers[:, info.classes.index(info.background)], np.array([one.has_tumour for one in series])
    sequences, thresholds = np.array([_sequence_of(one) for one in series]), {}
    for index, name in enumerate(info.sequences):
        old, is_its = info.series_part.thresholds[name], sequences == index
        confidence = _raised(old.confidence, 1 - clear[is_its & ~has_tumour])
        for_background = old.background_confidence and _raised(old.background_confidence, clear[is_its & has_tumour])
        thresholds[name] = SeriesThresholds(confidence, for_background, old.type_confidence)
    return replace(info, series_part=replace(info.series_part, thresholds=thresholds))


def _raised(level: float, mistakes: NDArray[Any]) -> float:
    return max(level, beyond(mistakes)) if (mistakes >= level).any() else level
