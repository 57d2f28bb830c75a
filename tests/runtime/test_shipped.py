"""The shipped model, on generated heads and on the real test data. These guard what it does; they never choose it."""

import csv
import json
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from bt_runtime import Classifier
from bt_runtime.phantom import LESION_CENTRE_MM, head_phantom, head_volume

PRECISIONS = ("edge", "edge-fp16", "edge-fp32", "edge-int8-symmetric")
REFERENCE = Path(__file__).with_name("edge-answers.json")  # to renew: python -m tests.runtime.test_shipped


def phantom_answers(classifier):
    """For the first generated pictures and volumes, whatever the model makes of them."""
    results = {f"picture {seed}": classifier.predict(head_phantom(seed, 256, seed % 2 == 0)) for seed in range(4)}
    results |= {f"volume {mm} mm": classifier.predict_volume(*head_volume(lesion_mm=mm)) for mm in (0, 30)}
    return {name: round(result.tumour_probability, 3) for name, result in results.items()}


@pytest.mark.parametrize("name", PRECISIONS)
def test_the_stored_answers(name):
    tolerance = 0.01 if name.startswith("edge-fp") else 0.1
    expected = json.loads(REFERENCE.read_text())[name]
    assert phantom_answers(Classifier(name, "onnxruntime")) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["edge", "edge-fp16", "edge-int8-symmetric"])
@pytest.mark.parametrize("case", [*(f"picture {seed}" for seed in range(4)), "volume 0 mm", "volume 30 mm"])
def test_a_lower_precision_answers_as_fp32_does(name, case):
    is_int8, stored = name != "edge-fp16", json.loads(REFERENCE.read_text())
    assert stored[name][case] == pytest.approx(stored["edge-fp32"][case], abs=0.1 if is_int8 else 0.01)


def test_all_precisions_come_from_one_run():
    infos = [Classifier(name, "onnxruntime").info for name in PRECISIONS]
    assert [info.precision for info in infos] == ["int8", "fp16", "fp32", "int8-symmetric"]
    assert all(info.scores["history"] == infos[0].scores["history"] and info.series_part for info in infos)


def test_a_ball_is_found_and_measured(shipped):
    result = shipped.predict_volume(*head_volume(lesion_mm=30))
    right, front, top = LESION_CENTRE_MM
    assert result.is_tumour
    assert result.lesions[0].centre_mm == pytest.approx((-right, -front, top), abs=4)
    assert result.lesions[0].diameter_mm == pytest.approx(30, rel=0.3)


def fold_0(manifest):
    with manifest.open() as stream:
        return [row for row in csv.DictReader(stream) if row["fold"] == "0"]


@cache
def answers(manifest, model, backend):
    rows = fold_0(manifest)
    results = Classifier(model, backend).predict_many(manifest.parent / row["path"] for row in rows)
    return [(row["label"], result) for row, result in zip(rows, results, strict=True)]


def accuracy(real_data, model, backend):
    """Of the likeliest class: an answer's own label is `tumor` where the type is in doubt."""
    pairs = answers(real_data / "nickparvar.csv", model, backend)
    return np.mean([truth == (one.label and max(one.probabilities, key=one.probabilities.get)) for truth, one in pairs])


@pytest.mark.xfail(strict=True, reason="the shipped model is one picture short of it")
def test_four_class_accuracy_on_fold_0(real_data):
    assert accuracy(real_data, "edge", "onnxruntime") >= 0.92


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_fold_0(real_data, backend):
    int8, fp32 = (accuracy(real_data, model, backend) for model in ("edge", "edge-fp32"))
    assert int8 >= 0.915  # what is shipped must not get worse while the test above fails
    assert int8 >= fp32 - 0.005


@pytest.mark.xfail(strict=True, reason="INT8 has 7 more of the 1,399 pictures right, where 6 are allowed")
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_int8_scores_as_fp32_does(real_data, backend):
    assert abs(accuracy(real_data, "edge", backend) - accuracy(real_data, "edge-fp32", backend)) <= 0.005


def found_in_br35h(real_data, backend):
    tumours = [one.label for truth, one in answers(real_data / "br35h.csv", "edge", backend) if truth == "tumor"]
    return np.mean([label not in (None, "notumor") for label in tumours])


@pytest.mark.xfail(strict=True, reason="the shipped model has 92.5 %, as its card says")
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_tumours_of_br35h_in_fold_0_are_found(real_data, backend):
    assert found_in_br35h(real_data, backend) >= 0.97


@pytest.mark.parametrize(
    "backend",
    ["onnxruntime", pytest.param("openvino", marks=pytest.mark.xfail(strict=True, reason="it is one picture short"))],
)
def test_br35h_gets_no_worse_while_the_test_above_fails(real_data, backend):
    assert found_in_br35h(real_data, backend) >= 0.925


@pytest.fixture(scope="module")
def results(shipped):
    """For each label, the answers to the studies of fold 0."""
    if not os.environ.get("BT_SERIES"):
        pytest.skip("set BT_SERIES to the folder of the prepared series")
    folder, studies, results = Path(os.environ["BT_SERIES"]), defaultdict(list), defaultdict(list)
    for row in fold_0(folder / "series.csv"):
        studies[row["label"], row["study"]].append(folder / row["path"])
    for (label, _), paths in studies.items():
        results[label] += shipped.predict_many(paths) if label == "rejected" else [shipped.predict_study(paths)]
    return results


def test_the_studies_of_fold_0_are_as_the_card_says(results):
    assert sum(one.is_tumour for one in results["glioma"]) >= 41
    assert not [one for one in results["glioma"] if (one.status, one.label) == ("ok", "notumor")]
    assert sum(one.label == "notumor" for one in results["notumor"]) >= 29
    assert not [one for one in results["notumor"] if one.status == "ok" and one.is_tumour]
    assert not [one for one in results["rejected"] if one.status == "ok"]


if __name__ == "__main__":
    renewed = {name: phantom_answers(Classifier(name, "onnxruntime")) for name in PRECISIONS}
    REFERENCE.write_text(json.dumps(renewed, indent=2) + "\n")
