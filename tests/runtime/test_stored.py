"""What release 0.1.0 wrote still opens. These files are never made again: they stand for those that users have."""

import shutil
from pathlib import Path

import pytest

from bt_runtime import Classifier
from tests.helpers import deep, encoded, head, json_lines, put, run, write_series

HERE = Path(__file__).parent
SLICES = [deep(head(seed, lesion=seed > 1)) for seed in (1, 2, 3)]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_model_of_format_1(backend):
    result = Classifier(HERE / "format-1.onnx", backend).predict(head())
    assert result.probabilities == pytest.approx({"notumor": 0.4632, "tumor": 0.5368}, abs=1e-3)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_model_of_format_2_gives_its_slices_the_same_probabilities_and_their_series_no_ok(backend, tmp_path):
    result = Classifier(HERE / "format-2.onnx", backend).predict(write_series(tmp_path, SLICES))
    assert [one.tumour_probability for one in result.slices] == pytest.approx([0.04833, 0.6552, 0.72233], abs=1e-4)
    assert (result.status, result.label, result.reason_codes) == ("uncertain", "tumor", ("not_fitted_on_series",))


def test_a_resume_file(tmp_path):
    put(tmp_path / "in/a.png", encoded(head()))
    write_series(tmp_path / "in/b", SLICES)
    put(tmp_path / "in/c.png", encoded(head(2)))
    output = shutil.copy(HERE / "resume-1.jsonl", tmp_path / "r.jsonl")
    done = run("bt", "predict", "in", "--model", HERE / "format-2.onnx", "--resume", "--output", output, cwd=tmp_path)
    assert "resuming after 2 results" in done.stderr
    assert output.read_text().startswith((HERE / "resume-1.jsonl").read_text())
    assert [row["source"] for row in json_lines(output.read_text())] == ["in/a.png", "in/b", "in/c.png"]
