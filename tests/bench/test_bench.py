import csv
import io
import json
import os
import time
from xml.etree import ElementTree

import pytest

from bt_bench import sensors
from bt_bench.case import Case, Report, Row
from bt_bench.cost import cost
from bt_bench.measure import percentile_ms
from bt_bench.tables import FORMATS
from tests.helpers import encoded, head, put, run, stack, write_series

QUICK = ("--seconds", 0.05, "--batch-sizes")


def measured(*arguments):
    done = run("bt-bench", *QUICK, *arguments, "--format", "json")
    return done.returncode, json.loads(done.stdout)


def test_rows_with_no_data_a_plot_and_a_comparison(tmp_path):
    _, report = measured("1,4", "--backend", "onnxruntime", "--plot", tmp_path / "plot.svg")
    rows = report["rows"]
    loads = [("model", 1), ("model", 4), ("files", 1), ("files", 4), ("files", None)]
    assert [(row["work"], row["batch_size"]) for row in rows] == loads
    for row in rows:
        assert row["error"] is None
        assert min(row["calls"], row["latency_p50_ms"], row["images_per_second"], row["peak_memory_mb"]) > 0
        assert (row["accuracy"], row["agreement_with_fp32"] > 0.7) == (None, True)
    assert rows[1]["image_p50_ms"] == pytest.approx(rows[1]["latency_p50_ms"] / 4, abs=0.001)
    assert list(report["tables"]["Stages, for a slice on one thread"][0])[2:] == [
        "read ms",
        "fit ms",
        "model ms",
        "answer ms",
    ]
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}polyline")) == 2 * 3

    files = [
        put(tmp_path / name, json.dumps(report | {"rows": some}).encode())
        for name, some in (("a.json", rows), ("b.json", rows[:1]))
    ]
    table = list(csv.reader(run("bt-bench", "compare", *files, "--format", "csv").stdout.splitlines()))
    assert [cells[-2:] for cells in table if cells[2] == "model"] == [
        [str(rows[0]["images_per_second"])] * 2,
        [str(rows[1]["images_per_second"]), ""],
    ]
    assert run("bt-bench", "compare", tmp_path / "plot.svg").returncode == 2


def test_accuracy_budgets_and_the_profile(tmp_path):
    put(tmp_path / "in/notumor/right.png", encoded(head(lesion=False)))
    put(tmp_path / "in/Pituitary/wrong.png", encoded(head(lesion=False)))
    write_series(tmp_path / "in/notumor/series", stack(".."))
    common = ("1", "--backend", "onnxruntime", "--work", "files", "--data", tmp_path / "in")
    profile = tmp_path / "profile.json"
    status, report = measured(*common, "--max-p99-ms", 0.001, "--save-profile", profile)
    assert (status, profile.exists(), report["rows"][0]["accuracy"]) == (1, False, 0.75)
    assert measured(*common, "--max-memory-mb", 1)[0] == 1
    status, report = measured(*common, "--threads", "1,2", "--max-p99-ms", 9999, "--save-profile", profile)
    best = max((row for row in report["rows"] if row["batch_size"]), key=lambda row: row["images_per_second"])
    assert (status, best["calls"] >= 200, json.loads(profile.read_text())["threads"]) == (0, True, best["threads"])
    assert "using the profile" in run("bt", "predict", tmp_path / "in", "--profile", profile).stderr


def test_a_sustained_run():
    status, report = measured("1", "--backend", "onnxruntime", "--sustain", 0.2)
    assert (status, len(report["tables"]["Sustained: edge on onnxruntime"])) == (0, 10)
    assert "memory" in report["edge on onnxruntime"]


def test_the_papers_table():
    _, report = measured("1", "--paper", "--backend", "onnxruntime")
    title, table = list(report["tables"].items())[-1]
    ours = {row["metric"]: row["this machine"] for row in table}
    assert "HARDWARE DIFFERS" in title
    assert ours["Total parameters"] == table[0]["the paper"]
    assert ours["Largest activation tensor"] == "128.0 MiB in fp32"
    assert (ours["CPU throughput"].endswith("images/s"), ours["GPU throughput"]) == (True, "not measured here")


def test_the_cost_of_mica_is_its_papers():
    found = cost(Case("mica", "onnxruntime", "model", 1, "", 1))
    blurs, neighbours = 11.5, 2.6
    assert found["MFLOPs"] == pytest.approx(
        839 - 2 * 256 * 256 * 32 * 18 / 1e6 + blurs + neighbours, rel=0.01
    )  # one channel
    assert found["weights MB"] < found["head MB"]


def test_peers():
    status, report = measured("1", "--model", "mica", "--backend", "openvino", "--peers", "--repeats", 2)
    assert (status, {row["peer"] for row in report["rows"]}) == (0, {None, "stock", "eager", "benchmark_app"})
    (ratios,) = list(report["tables"].values())[-1]
    for peer in ("its stock pipeline", "PyTorch eager", "EfficientNet-B0's pipeline"):
        least, most = map(float, ratios[f"{peer}, spread"].split(" to "))
        assert 0 < least <= ratios[peer] <= most
    own, app = (row["images_per_second"] for row in report["rows"][-2:])
    assert ratios["benchmark_app, model only"] == round(own / app, 2)


def test_power_heat_and_gpu_memory_where_they_are_reported(tmp_path, monkeypatch):
    files = {
        "class/powercap/intel-rapl:0": {"name": "package-0", "energy_uj": 900, "max_energy_range_uj": 1000},
        "class/thermal/thermal_zone0": {"temp": 61500},
    }
    for folder, values in files.items():
        for name, value in values.items():
            put(tmp_path / folder / name, f"{value}\n".encode())
    script = f'#!/bin/sh\ncase $1 in *power*) echo 40.5;; *) echo "1, 7"; echo "{os.getpid()}, 100";; esac\n'
    put(tmp_path / "nvidia-smi", script.encode()).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with sensors.PowerMeter(tmp_path) as meter:
        time.sleep(0.1)
        put(tmp_path / "class/powercap/intel-rapl:0/energy_uj", b"100")  # the counter has wrapped
    assert (meter.watts, sensors.gpu_memory_mb(), sensors.heat(tmp_path)) == (40.5, 104.9, {"MHz": None, "°C": 61.5})
    monkeypatch.setenv("PATH", "")
    with sensors.PowerMeter(tmp_path / "nothing") as meter:
        pass
    assert meter.watts is None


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


@pytest.mark.parametrize(
    "arguments",
    [
        ("--batch-sizes", "0"),
        ("--precision", "int4"),
        ("--seconds", "nan"),
        ("--model", "xcepfusoin"),
        ("--model", "xcepfusion", "--save-profile"),
        ("--model", "edge", "mica", "--save-profile"),
    ],
)
def test_wrong_calls(arguments):
    assert run("bt-bench", *arguments).returncode == 2


def test_a_percentile_needs_enough_calls():
    assert [percentile_ms([0.001] * 19 + [0.005], rank) for rank in (50, 90, 99)] == [1, 1, None]
    assert percentile_ms([0.001] * 19, 90) is None


@pytest.mark.parametrize(("name", "expected"), [("table", "=a|b"), ("markdown", r"=a\|b"), ("csv", "'=a|b")])
def test_names_stay_text(name, expected):
    stream = io.StringIO()
    FORMATS[name](Report({}, [Row("=a|b", "fp32", "openvino", "model", 8, images_per_second=1234.4)]), stream)
    assert expected in stream.getvalue()
    assert "1234" in stream.getvalue()
