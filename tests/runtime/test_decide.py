from dataclasses import replace

import pytest

from bt_runtime import Result
from bt_runtime.decision import answer, judge_series
from bt_runtime.model import ModelInfo, SeriesRule, Thresholds

INFO = ModelInfo("test", ("a", "none", "b"), "none", 32, "softmax", "fp32", Thresholds(0.7, 0.9, 0.5), SeriesRule(2, 3))
SLICES = {".": [0.01, 0.98, 0.01], "a": [0.95, 0.02, 0.03], "b": [0.02, 0.02, 0.96], "?": [0.3, 0.4, 0.3]}


def series(pattern, step_mm=5, info=INFO):
    answers = [answer(info, SLICES.get(mark, SLICES["a"]), mark != "x") for mark in pattern]
    return judge_series(info, "s", [Result("f", *a, position_mm=n * step_mm) for n, a in enumerate(answers)], [])


@pytest.mark.parametrize(
    ("probabilities", "brain_score", "status", "label"),
    [
        ([0.75, 0.2, 0.05], 1, "ok", "a"),
        ([0.65, 0.3, 0.05], 1, "uncertain", "a"),
        ([0.1, 0.85, 0.05], 1, "uncertain", "none"),
        ([0.02, 0.95, 0.03], 1, "ok", "none"),
        ([0.02, 0.95, 0.03], 0.4, "rejected", None),
        ([float("nan"), 0.5, 0.5], 1, "error", None),
    ],
)
def test_a_slice(probabilities, brain_score, status, label):
    assert answer(INFO, probabilities, brain_score)[:2] == (status, label)


@pytest.mark.parametrize(
    ("pattern", "step_mm", "status", "label"),
    [
        ("." * 20, 5, "ok", "none"),
        ("...a...", 5, "uncertain", "none"),
        (".a.a.a.", 5, "uncertain", "none"),
        ("...?...", 5, "ok", "none"),
        ("." * 200 + "bb" + "." * 200, 5, "ok", "b"),
        ("..bb..", 1, "uncertain", "none"),
        ("..bbb..", 1, "ok", "b"),
        ("..abbbbb..", 5, "ok", "b"),
        ("xxx....xxx", 5, "ok", "none"),
        ("xxxx.bb.xxxx", 5, "ok", "b"),
        ("x" * 20 + "..", 5, "uncertain", "none"),
        ("xxx", 5, "rejected", None),
    ],
)
def test_a_series(pattern, step_mm, status, label):
    result = series(pattern, step_mm)
    assert (result.status, result.label) == (status, label)
    assert label is None or sum(result.probabilities.values()) == pytest.approx(1, abs=1e-5)


def test_the_rule_is_the_models():
    assert series(".aaa.", info=replace(INFO, series_rule=SeriesRule(4, 0))).label == "none"


def test_without_a_background_class_slices_are_averaged():
    assert series("abbb", info=replace(INFO, background=None)).probabilities["b"] == pytest.approx(0.7275)
