"""The rules for a slice and for a series, on probabilities that the tests choose."""

from dataclasses import replace

import numpy as np
import pytest

from bt_runtime.decision import answer
from bt_runtime.decision.series import judge_series
from bt_runtime.model import ModelInfo, SeriesPart, SeriesRule, SeriesThresholds, Thresholds
from bt_runtime.phantom import head_volume
from bt_runtime.preprocess import prepare
from bt_runtime.scans import RAS_TO_LPS, placed_volume

INFO = ModelInfo("test", ("a", "none", "b"), "none", 32, "softmax", "fp32", Thresholds(0.7, 0.9, 0.5), SeriesRule(2, 3))
FITTED = replace(
    INFO,
    preparation="series",
    sequences=("flair",),
    series_part=SeriesPart("", {"flair": SeriesThresholds(0.8, 0.9, 0.7)}),
)
SLICES = {
    ".": [0.01, 0.98, 0.01],
    "a": [0.95, 0.02, 0.03],
    "b": [0.02, 0.02, 0.96],
    "?": [0.3, 0.4, 0.3],
    "8": [0.8, 0.2, 0],
}


def series(pattern, step_mm=5, info=INFO, head=None):
    """`x` is a slice that the model rejects."""
    voxels, affine = head_volume(size=160, step_mm=159.9 / len(pattern))
    affine[2, 2] = step_mm
    prepared = prepare(placed_volume(voxels[..., : len(pattern)], RAS_TO_LPS @ affine), info)
    table = np.array([SLICES.get(mark, SLICES["a"]) for mark in pattern], np.float32)
    answers = [answer(info, row, mark != "x") for row, mark in zip(table.tolist(), pattern, strict=True)]
    outputs = {"probabilities": table, "sequence_probabilities": table[:, :1], "tumour_map": table[:, :, None]}
    return judge_series(info, head, prepared, answers, outputs).answer


def codes(found):
    return {reason.code for reason in found.reasons}


@pytest.mark.parametrize(
    ("probabilities", "brain_score", "status", "label"),
    [
        ([0.75, 0.2, 0.05], 1, "ok", "a"),
        ([0.65, 0.3, 0.05], 1, "ok", "tumor"),
        ([0.55, 0.02, 0.43], 1, "ok", "tumor"),
        ([0.31, 0.38, 0.31], 1, "uncertain", "tumor"),
        ([0.1, 0.85, 0.05], 1, "uncertain", "none"),
        ([0.02, 0.95, 0.03], 1, "ok", "none"),
        ([0.02, 0.95, 0.03], 0.4, "rejected", None),
        ([float("nan"), 0.5, 0.5], 1, "error", None),
    ],
)
def test_a_slice(probabilities, brain_score, status, label):
    assert answer(INFO, probabilities, brain_score)[:2] == (status, label)


def test_a_tumour_split_three_ways_is_a_tumour_even_without_thresholds():
    info = ModelInfo("test", ("a", "b", "c", "none"), "none", 32, "softmax", "fp32")
    found = answer(info, [0.24, 0.24, 0.24, 0.28])
    assert (found.label, found.tumour_probability) == ("tumor", 0.72)


def test_a_type_is_named_only_in_the_sequences_that_support_one():
    info = replace(INFO, sequences=("t1c", "flair"), typed_sequences=("t1c",))
    assert [answer(info, SLICES["a"], 1, sequence)[:2] for sequence in info.sequences] == [("ok", "a"), ("ok", "tumor")]


@pytest.mark.parametrize(
    ("pattern", "step_mm", "label", "doubts"),
    [
        ("." * 32, 5, "none", set()),
        ("." * 20 + "?" + "." * 11, 5, "none", set()),
        ("...a...", 5, "none", {"tumour_evidence", "short_extent"}),
        (".a.a.a.", 5, "a", set()),
        ("8." * 10, 5, "a", set()),
        ("." * 200 + "bb" + "." * 200, 5, "b", set()),
        ("..bb..", 1, "none", {"tumour_evidence", "short_extent"}),
        ("..bbb..", 1, "b", set()),
        ("..abbbbb..", 5, "b", set()),
        ("xxx....xxx", 5, "none", {"short_extent"}),
        ("xxxx.bb.xxxx", 5, "b", {"little_brain"}),
        ("x" * 20 + "..", 5, "none", {"little_brain", "short_extent"}),
        ("." * 10 + "a" + "x" * 10 + "a" + "." * 10, 5, "none", {"tumour_evidence", "unseen_stretch"}),
        ("aaa", 55, "a", set()),
    ],
)
def test_a_model_that_was_not_fitted_on_series_labels_one_but_is_never_sure(pattern, step_mm, label, doubts):
    found = series(pattern, step_mm)
    assert (found.status, found.label, codes(found)) == ("uncertain", label, {"not_fitted_on_series", *doubts})
    assert sum(found.probabilities.values()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("pattern", "status", "doubts"),
    [
        ("." * 32, "ok", set()),
        ("xx" + "." * 29 + "x", "ok", set()),
        ("." * 15 + "8" + "." * 16, "ok", set()),
        ("." * 15 + "a" + "." * 16, "uncertain", {"tumour_evidence"}),
        ("8." * 16, "uncertain", {"tumour_evidence"}),
        ("." * 15 + "x" + "." * 16, "uncertain", {"unseen_stretch"}),
        ("." * 24 + "x" * 8, "uncertain", {"unseen_stretch"}),
        ("x" * 29 + "...", "rejected", {"not_brain"}),
    ],
)
def test_a_series_head_that_clears_everything_is_overruled(pattern, status, doubts):
    found = series(pattern, info=FITTED, head=lambda *_: [0.005, 0.99, 0.005])
    assert (found.status, codes(found)) == (status, doubts)


def test_a_series_without_a_brain_is_rejected():
    assert series("xxx")[:2] == ("rejected", None)


def test_the_rule_is_the_models():
    assert series(".aaa.", info=replace(INFO, series_rule=SeriesRule(4, 0))).label == "none"


def test_without_a_background_class_slices_are_averaged():
    found = series("abbb", info=replace(INFO, background=None))
    assert (found.probabilities["b"], found.tumour_probability) == (pytest.approx(0.7275), None)


def test_a_model_from_a_leaking_split_gives_its_label_but_is_never_ok():
    for background in ("none", None):
        honest = replace(INFO, background=background, provenance={"split": "groups"})
        for row in (SLICES["."], SLICES["a"]):
            sure, leaking = answer(honest, row), answer(replace(honest, provenance={"split": "publisher"}), row)
            assert (sure.status, leaking.status, codes(leaking)) == ("ok", "uncertain", {"leaking_split"})
            assert leaking.label == sure.label
    info = replace(FITTED, provenance={"split": "publisher"})
    assert codes(series("..aaa." * 4, info=info, head=lambda *_: SLICES["a"])) == {"leaking_split"}
