"""The shipped model on the real test data. These guard what it does; they never choose it."""

import csv
from functools import cache

import numpy as np
import pytest

from bt_runtime import Classifier


@cache
def answers(manifest, model, backend):
    with manifest.open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["fold"] == "0"]
    results = Classifier(model, backend).predict_many(manifest.parent / row["path"] for row in rows)
    return [(row["label"], result.label) for row, result in zip(rows, results, strict=True)]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_fold_0(real_data, backend):
    int8, fp32 = (
        np.mean([truth == label for truth, label in answers(real_data / "nickparvar.csv", model, backend)])
        for model in ("edge", "edge-fp32")
    )
    assert int8 >= 0.92
    assert abs(int8 - fp32) <= 0.005
    tumours = [label for truth, label in answers(real_data / "br35h.csv", "edge", backend) if truth == "tumor"]
    assert np.mean([label not in (None, "notumor") for label in tumours]) >= 0.97
