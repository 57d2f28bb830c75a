import csv
import io
import json

import pytest

from bt_bench.case import Row
from bt_bench.measure import percentile_ms
from bt_bench.tables import FORMATS
from tests.helpers import put, run

QUICK = ("--seconds", 0.05, "--batch-sizes")


def test_rows_with_no_data():
    done = run("bt-bench", *QUICK, "1,4", "--backend", "onnxruntime", "--format", "json")
    rows = json.loads(done.stdout)["rows"]
    loads = [("model", 1), ("model", 4), ("files", 1), ("files", 4), ("files", None)]
    assert [(row["work"], row["batch_size"]) for row in rows] == loads
    for row in rows:
        assert row["error"] is None
        assert min(row["calls"], row["latency_p50_ms"], row["images_per_second"], row["peak_memory_mb"]) > 0


def test_a_row_that_cannot_run_says_why_and_the_rest_go_on(tmp_path):
    put(tmp_path / "empty.jpg", b"")
    done = run("bt-bench", *QUICK, "1", "--data", tmp_path, "--format", "csv", "--precision", "fp32")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert done.returncode == 1
    assert {row["backend"] for row in rows} >= {"onnxruntime", "openvino"}
    assert {(row["model"], row["work"], "is empty" in row["error"]) for row in rows} == {
        ("edge-fp32", "model", False),
        ("edge-fp32", "files", True),
    }


@pytest.mark.parametrize("arguments", [("--batch-sizes", "0"), ("--precision", "int4"), ("--seconds", "nan")])
def test_wrong_calls(arguments):
    assert run("bt-bench", *arguments).returncode == 2


def test_a_percentile_needs_enough_calls():
    assert [percentile_ms([0.001] * 19 + [0.005], rank) for rank in (50, 90, 99)] == [1, 1, None]
    assert percentile_ms([0.001] * 19, 90) is None


@pytest.mark.parametrize(("name", "expected"), [("table", "=a|b"), ("markdown", r"=a\|b"), ("csv", "'=a|b")])
def test_names_stay_text(name, expected):
    stream = io.StringIO()
    FORMATS[name]({}, [Row("=a|b", "fp32", "openvino", "model", 8, images_per_second=1234.5)], stream)
    assert expected in stream.getvalue()
    assert "1234" in stream.getvalue()
