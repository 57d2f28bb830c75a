"""Make a model's series part: run the validation series, fit the head, and join it to the pooling as one graph."""

import base64
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import compose, helper

from bt_export.data.series import LabelledSeries
from bt_export.errors import ExportError
from bt_export.graph.compose import standard_model, traced
from bt_export.graph.verify import classifiers, stamped
from bt_export.heads.lowering import Head, lower
from bt_export.heads.series import Scored, fit_series_head, series_thresholds
from bt_export.recipes.tables import Series
from bt_export.steps.pooling import BOXES_MM, SeriesPooling
from bt_runtime import Classifier
from bt_runtime.engines import Outputs
from bt_runtime.model import (
    BRAIN_SCORE,
    FEATURES,
    PROBABILITIES,
    SEQUENCE_PROBABILITIES,
    SERIES_PROBABILITIES,
    SPACING,
    TUMOUR_MAP,
    ModelInfo,
    SeriesHead,
    SeriesPart,
)

log = logging.getLogger(__name__)

_INPUTS = (TUMOUR_MAP, PROBABILITIES, SPACING)
_OUTCOMES = "outcomes"
_LEAST_SERIES = 3  # with a lesion, and without
_LEAST_TYPED_PATIENTS = 5
_SHRUNK = 0.5  # volumes with masks mostly hold large lesions, so the head is shown each at this scale too
_TOLERANCE = 1e-3
_MOST_LOST_SHARE = 0.01  # of the series, or one, that a lower precision may get wrong beyond FP32


class Judged(NamedTuple):
    """A series as the slice part sees it, and as the runtime hands it to the series part."""

    series: LabelledSeries
    outputs: Outputs
    spacing_mm: tuple[float, float]
    sequence: str
    is_stretch: bool = False  # only the slabs of a patient that are clear of the lesion

    @property
    def has_lesion(self) -> bool:
        """Whether the right answer is a lesion."""
        return self.series.has_lesion and not self.is_stretch


@dataclass(frozen=True)
class SeriesDecision:
    """A fitted series graph, with the series and the FP32 scores to check any precision against."""

    graph_base64: str
    series: Sequence[LabelledSeries]
    reference: dict[str, Any]

    def faults(self, graph: onnx.ModelProto, info: ModelInfo) -> list[str]:
        """What the slice part `graph` loses on whole series beyond the limit, on each engine."""
        faults = []
        most = max(1, _MOST_LOST_SHARE * (self.reference["with_lesion"] + self.reference["without"]))
        for engine, classifier in classifiers(stamped(graph, info)).items():
            cases = list(_judged(classifier, self.series))
            found = _counts(cases, _scored(self.graph_base64, cases, info), info)
            lost = sum(max(0, found[key] - self.reference[key]) for key in ("missed", "false_alarms"))
            if lost > most:
                faults.append(f"{lost} more series are wrong on {engine}")
        return faults

    def part(self, classifier: Classifier, aims: Series) -> tuple[SeriesPart, dict[str, Any]]:
        """With thresholds for the slice part as it will be written, and its scores."""
        info = classifier.info
        cases = _with_stretches(list(_judged(classifier, self.series)))
        scored = _scored(self.graph_base64, cases, info)
        thresholds, by_sequence = {}, {}
        for name in info.sequences:
            its_cases = [case for case in cases if case.sequence == name]
            its_scored = [one for one in scored if one.sequence == name]
            thresholds[name] = series_thresholds(its_scored, _background(info), aims, name in info.typed_sequences)
            by_sequence[name] = _counts(its_cases, its_scored, info)
            log.info("%s: %s; %s", name, by_sequence[name], thresholds[name])
        scores = _counts(cases, scored, info) | {"by_sequence": by_sequence, "fp32": self.reference}
        return SeriesPart(self.graph_base64, thresholds, aims.mask_level), scores


def fit_series_decision(classifier: Classifier, series: Sequence[LabelledSeries]) -> SeriesDecision | None:
    """`classifier` is the FP32 slice part. None if there are too few `series` to fit a head on."""
    info, series = classifier.info, [one for one in series if one.is_head]
    cases = _with_stretches(list(_judged(classifier, series))) if info.sequences else []
    counts = Counter(case.has_lesion for case in cases)
    if min(counts[True], counts[False]) < _LEAST_SERIES:
        log.warning(
            "validation has %d series of a known sequence with a lesion and %d without; with fewer than %d of either, "
            "the model gets no series head, and never answers `ok` for a series",
            *(counts[True], counts[False], _LEAST_SERIES),
        )
        return None
    pooling = SeriesPooling(len(info.classes), _background(info), _proven_types(cases, info))
    shrunk = [case._replace(spacing_mm=_scaled(case.spacing_mm)) for case in cases if case.has_lesion]
    examples = cases + shrunk
    features, outcomes = (
        torch.stack(c).numpy() for c in zip(*(pooling(*_tensors(one)) for one in examples), strict=True)
    )
    has_lesion = np.array([case.has_lesion for case in examples])
    head = fit_series_head(features[:, 0], has_lesion, [case.sequence for case in examples])
    packed = base64.b64encode(_series_graph(pooling, head, cases[0]).SerializeToString()).decode()

    scored = _scored(packed, cases, info)
    wanted = (head.predict_proba(features[:, 0])[:, None] @ outcomes)[: len(cases), 0]
    if not (error := np.abs(wanted - [one.probabilities for one in scored]).max()) <= _TOLERANCE:
        raise ExportError(f"the series graph's probabilities are off by {error:.2g}; nothing was written")
    return SeriesDecision(packed, series, _counts(cases, scored, info))


def _series_graph(pooling: SeriesPooling, head: Head, example: Judged) -> onnx.ModelProto:
    """The head's two probabilities weigh the pooling's two outcomes."""
    tumour_map, probabilities, spacing_mm = _tensors(example)
    slabs = {0: torch.export.Dim("slabs", min=1)}
    inputs = torch.cat([tumour_map] * 2), torch.cat([probabilities] * 2), spacing_mm  # tracing needs two rows
    pooled = traced(pooling, dict(zip(_INPUTS, inputs, strict=True)), [FEATURES, _OUTCOMES], (slabs, slabs, None))
    lowered = compose.add_prefix(lower(head, len(BOXES_MM)), "head/")
    graph = compose.merge_graphs(pooled.graph, lowered.graph, [(FEATURES, lowered.graph.input[0].name)])
    graph.node.append(helper.make_node("MatMul", [lowered.graph.output[0].name, _OUTCOMES], [SERIES_PROBABILITIES]))
    del graph.output[:]
    shape = [1, probabilities.shape[1]]
    graph.output.append(helper.make_tensor_value_info(SERIES_PROBABILITIES, onnx.TensorProto.FLOAT, shape))
    return standard_model(graph, "bt-edge series")


def _judged(classifier: Classifier, series: Sequence[LabelledSeries]) -> Iterator[Judged]:
    info = classifier.info
    for one in series:
        found = classifier.run(np.array(one.stored.pixels("images")))
        is_judged = np.array(one.layout.has_tissue) & (found[BRAIN_SCORE] >= info.thresholds.brain_score)
        if is_judged.any():
            sequence = info.sequences[found[SEQUENCE_PROBABILITIES][is_judged].mean(axis=0).argmax()]
            spacing_mm = one.layout.step_mm, one.layout.crop_mm / found[TUMOUR_MAP].shape[1]
            yield Judged(one, _only(found, is_judged), spacing_mm, sequence)


def _with_stretches(cases: list[Judged]) -> list[Judged]:
    """Few heads without a lesion are scanned with contrast, so each patient's clear slabs stand in for one more."""
    stretches = []
    for case in cases:
        is_clear = np.array(case.series.layout.shows_lesion) == 0
        if case.has_lesion and is_clear.any():
            stretches.append(case._replace(outputs=_only(case.outputs, is_clear), is_stretch=True))
    return cases + stretches


def _only(outputs: Outputs, rows: Any) -> Outputs:
    return {name: (outputs[name].T * rows).T.copy() for name in (TUMOUR_MAP, PROBABILITIES)}


def _scored(graph_base64: str, cases: Sequence[Judged], info: ModelInfo) -> list[Scored]:
    head, clear = SeriesHead(SeriesPart(graph_base64, {})), np.array(info.classes) == info.background
    return [
        Scored(
            group=case.series.group,
            sequence=case.sequence,
            allowed=case.series.allowed if case.has_lesion else clear,
            probabilities=np.array(head(case.outputs, case.spacing_mm)),
        )
        for case in cases
    ]


def _counts(cases: Sequence[Judged], scored: Sequence[Scored], info: ModelInfo) -> dict[str, Any]:
    """Of real series, each plane counting as one."""
    answers = Counter(
        (case.has_lesion, bool(one.probabilities[_background(info)] <= 0.5))
        for case, one in zip(cases, scored, strict=True)
        if not case.is_stretch
    )
    return {
        "with_lesion": answers[True, True] + answers[True, False],
        "missed": answers[True, False],
        "without": answers[False, True] + answers[False, False],
        "false_alarms": answers[False, True],
    }


def _proven_types(cases: Sequence[Judged], info: ModelInfo) -> set[int]:
    """Those that validation has whole series of. How the others fare on a series is unknown."""
    typed = (case.series for case in cases if case.has_lesion and case.sequence in info.typed_sequences)
    patients = {(int(one.allowed.argmax()), one.group) for one in typed if one.allowed.sum() == 1}
    return {kind for kind, count in Counter(kind for kind, _ in patients).items() if count >= _LEAST_TYPED_PATIENTS}


def _tensors(case: Judged) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tumour_map, probabilities = (torch.from_numpy(case.outputs[name]) for name in (TUMOUR_MAP, PROBABILITIES))
    return tumour_map, probabilities, torch.tensor(case.spacing_mm)


def _scaled(spacing_mm: tuple[float, float]) -> tuple[float, float]:
    return spacing_mm[0] * _SHRUNK, spacing_mm[1] * _SHRUNK


def _background(info: ModelInfo) -> int:
    assert info.background
    return info.classes.index(info.background)
