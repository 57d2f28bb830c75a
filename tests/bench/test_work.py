import json
import runpy
import sys
import time
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import nibabel
import numpy as np
import onnxruntime
import openvino
import pytest

from bt_bench import generated, measure, turns
from bt_bench.case import Case, Row
from bt_bench.compare import compare
from bt_bench.plot import plot
from bt_bench.samples import list_exams, write_phantoms
from bt_bench.subjects import open_subject
from bt_runtime import BtError
from tests.helpers import ROOT, encoded, head, put, run, save, whole_head
from tests.toy_model import toy_path


@pytest.mark.parametrize(("backend", "split_into"), [("onnxruntime", 16), ("openvino", 1)])
def test_a_row_shows_the_batch_that_the_library_ran(backend, split_into, tmp_path, monkeypatch):
    write_phantoms(tmp_path, 1)
    seen, infer, session_run = [], openvino.InferRequest.infer, onnxruntime.InferenceSession.run

    def on_openvino(request, **options):
        seen.append(len(request.get_input_tensor().data))
        return infer(request, **options)

    def on_onnxruntime(session, names, feed):
        seen.append(len(feed["images"]))
        return session_run(session, names, feed)

    monkeypatch.setattr(openvino.InferRequest, "infer", on_openvino)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", on_onnxruntime)
    for work, expected in (("model", 20), ("files", split_into)):
        subject = open_subject(Case(str(toy_path()), backend, work, 20, str(tmp_path), 0, threads=1))
        seen.clear()
        assert (subject.call(20), subject.engine_batch(), max(seen)) == (20, expected, expected)


def test_a_generated_exam_goes_from_dicom_to_the_answer():
    arguments = ("--work", "exam", "--backend", "onnxruntime", "--seconds", 0.01, "--max-memory-mb", 1)
    done = run("bt-bench", *arguments, "--format", "json")
    (row,) = json.loads(done.stdout)["rows"]
    assert (done.returncode, row["error"], row["within_budget"]) == (1, None, False)
    assert row["exams_per_hour"] == pytest.approx(3600 / row["seconds_per_exam"], rel=0.01)
    assert row["images_per_second"] * row["seconds_per_exam"] == pytest.approx(600, rel=0.01)


def test_exams_choose_a_profile_that_agrees_with_fp32(tmp_path):
    generated.write_series(tmp_path / "exam", 8, size=64)
    arguments = ["--work", "exam", "--backend", "onnxruntime", "--threads", 1, "--seconds", 0.01, "--format", "json"]
    model = ["--model", toy_path(), "--data", tmp_path / "exam"]
    done = run("bt-bench", *arguments, *model, "--save-profile", tmp_path / "profile.json")
    assert (done.returncode, json.loads(done.stdout)["rows"][0]["agreement_with_fp32"]) == (0, 1)
    saved = json.loads((tmp_path / "profile.json").read_text())
    assert saved == {"model": str(toy_path()), "backend": "onnxruntime", "threads": 1, "mode": "throughput"}


def test_a_folders_exams_are_its_studies_and_each_is_timed_as_often(tmp_path):
    put(tmp_path / "picture.png", encoded(head()))
    with pytest.raises(BtError, match="found no exam"):
        list_exams(tmp_path)
    for name, study in (("a", "1.1"), ("b", "1.1"), ("c", "1.2")):
        generated.write_series(tmp_path / name, 4, study, size=64)
    exams = list_exams(tmp_path)
    assert list(map(len, exams)) == [8, 4]
    case = Case(str(toy_path()), "onnxruntime", "exam", None, "", 0, exams=exams)
    assert measure.timing(case)["calls"] == 4
    with pytest.raises(BtError, match=r"empty\.nii"):
        measure.timing(replace(case, exams=[[str(put(tmp_path / "empty.nii", b""))]]))


def test_a_ratio_in_turns_withstands_a_machine_that_slows_down(monkeypatch):
    clock, order = [0.0], []

    def work(name, seconds):
        clock[0] += seconds * (1 if len(order) < 5 else 4)  # from the middle of the third repeat
        order.append(name)
        return 1

    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    rates = turns.rates_in_turns([partial(work, "a", 1), partial(work, "b", 3)], 5, 0)
    assert ("".join(order), turns.Ratio.of(*rates)) == ("abbaabbaab", pytest.approx((3, 3, 12)))


def test_the_series_peer_sees_upright_slices_and_is_timed_in_both_formats(tmp_path, monkeypatch, capsys):
    script = runpy.run_path(str(ROOT / "benchmarks/series.py"))
    upright = whole_head(30, step_mm=20, size=64)
    turned = upright.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    voxels = np.asarray(turned.dataobj)
    for path in (save(turned, tmp_path / "a.nii.gz"), generated.write_dicom(tmp_path / "a", voxels, turned.affine)):
        assert np.array_equal(script["axial_slices"](path), np.asarray(upright.dataobj).T)

    nibabel.save(upright, tmp_path / "b.nii.gz")
    arguments = [tmp_path / "b.nii.gz", "--model", toy_path(), "--peer-model", toy_path(), "--format", "json"]
    monkeypatch.setattr(sys, "argv", ["series.py", *map(str, arguments), "--repeats=1", "--turn-seconds=0"])
    assert script["main"]() == 0
    rows, summary = json.loads(capsys.readouterr().out)["tables"].values()
    assert [(row["format"], row["slices"]) for row in rows] == [(".nii.gz", 8), ("DICOM", 8)]
    ratios = [row["SimpleITK, ms"] / row["ms"] for row in rows]
    assert [row["against SimpleITK"] for row in rows] == pytest.approx(ratios)
    assert summary[0]["worst"] == pytest.approx(min(ratios))


def timed(model="edge", precision="fp32", backend="onnxruntime", size=1, **measures):
    measures = {"images_per_second": 100.0 * size, "latency_p50_ms": 2.0, "peak_memory_mb": 100.0 + size} | measures
    return Row(model, precision, backend, "model", size, 2, **measures)


def test_a_plot_of_26_lines_gives_each_a_colour_of_its_own_in_its_strip():
    pairs = [(precision, engine) for precision in ("fp32", "fp16", "int8", "int8-symmetric") for engine in "abc"]
    lines = [(f"{name}-{one}", one, engine) for name in ("edge", "<mica>") for one, engine in pairs]
    lines += [("vbm-cnn", "fp32", engine) for engine in "ab"]
    picture = ElementTree.fromstring(plot([timed(*line, size) for line in lines for size in (1, 8, 64)]))
    counts = []
    for strip in picture.findall("{*}g"):
        panels = {panel[0].text: panel.findall("{*}polyline") for panel in strip if len(panel.findall("{*}polyline"))}
        assert list(panels) == ["images a second", "median ms a call", "peak MB"]
        counts.append(len({line.get("stroke") for line in panels["peak MB"]}))
    assert counts == [8, 4, 8, 4, 2]


def test_compare_falls_back_to_the_median_where_a_device_has_no_p99(tmp_path):
    def stored(name, *rows):
        """With only the keys that have a value, as in a file from before the others existed."""
        rows = [{key: value for key, value in vars(row).items() if value is not None} for row in rows]
        return put(tmp_path / name, json.dumps({"cpu": "a CPU", "files": "some", "rows": rows}).encode())

    fast = stored("fast.json", timed(latency_p99_ms=3.0), timed(size=8, latency_p99_ms=4.0))
    slow = stored("slow.json", timed(latency_p99_ms=30.0), timed(size=8, latency_p50_ms=20.0))
    tables = {title.split()[0]: table for title, table in compare([fast, slow]).tables.items()}
    assert [list(line.values())[-3:] for line in tables["p99"]] == [[1, 3, 30]]
    assert [list(line.values())[-3:] for line in tables["Median"]] == [[8, 2, 20]]
