"""`bt-export adapt`, on the toy model. It takes anything bright for a tumour, and outlines only that."""

import base64
import math
import os
import re
import tempfile
from dataclasses import replace

import nibabel
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from bt_export.adapt import decision, site
from bt_export.adapt.comparison import Change, losses, rounding_losses
from bt_export.adapt.floats import in_floats, shipped_in_fp32
from bt_export.adapt.graphs import Extension
from bt_export.adapt.lines import Example, fit_line, for_sensitivity
from bt_export.adapt.recalibration import Line, recalibrated, recalibration
from bt_export.adapt.tuning import maps_loss
from bt_export.cli.main import main
from bt_export.evaluation.listed import all_entries, find_listed
from bt_export.graph.compose import standard_model
from bt_export.graph.selftest import phantoms
from bt_export.graph.verify import run_exactly, stamped
from bt_export.quantise.precision import convert
from bt_runtime import Classifier
from bt_runtime.decision.answers import decided
from bt_runtime.model import SeriesThresholds, load_model
from bt_runtime.phantom import head_phantom, head_volume
from tests.export.reports import manifest
from tests.helpers import as_datasets, encoded, put, save, write_datasets
from tests.toy_model import toy_path

SIZE, STEP_MM = 96, 8


def exam(seed, lesion_mm=0):
    return nibabel.Nifti1Image(*head_volume(seed, SIZE, STEP_MM, lesion_mm))


def ball(diameter_mm):
    voxels, affine = head_volume(0, SIZE, STEP_MM, diameter_mm)
    return nibabel.Nifti1Image((voxels != head_volume(0, SIZE, STEP_MM)[0]).astype(np.uint8), affine)


def adapted(model, data, output, *more):
    return main(["adapt", str(model), "--data", str(data), "--output", str(output), "--folds", "2", *map(str, more)])


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """With layers to tune on, and a series head that is unsure of a mask of a few millilitres."""
    model = load_model(toy_path(core_share=1))
    graph = onnx.load_from_string(model.data)
    graph.graph.node[-1].CopyFrom(helper.make_node("Identity", ["tumour_map"], ["core_map"]))  # all of it enhances
    source = "grey"
    for number in range(4):
        weights = np.random.default_rng(number).uniform(-0.2, 0.5, (4, 4 if number else 1, 2, 2)).astype(np.float32)
        graph.graph.initializer.append(numpy_helper.from_array(weights, f"weights{number}"))
        graph.graph.node.append(
            helper.make_node("Conv", [source, f"weights{number}"], [f"layer{number}"], strides=[2, 2])
        )
        source = f"layer{number}"
    series = onnx.load_from_string(base64.b64decode(model.info.series_part.graph_base64))
    for node in series.graph.node:
        if node.output[0] == "logit":
            node.CopyFrom(helper.make_node("Div", ["spare", "steep"], ["logit"]))
        if node.output[0] == "spare":
            node.input[1] = "half_sure_ml"
    series.graph.initializer.append(numpy_helper.from_array(np.float32(10), "half_sure_ml"))
    part = replace(model.info.series_part, graph_base64=base64.b64encode(series.SerializeToString()).decode())
    info = replace(model.info, series_part=part, fingerprints=base64.b64encode(bytes(32)).decode())
    return put(tmp_path_factory.mktemp("toy") / "toy.onnx", stamped(graph, info).data)


def write_site(folder, lesions_mm, mimics_mm=(), rim_mm=None):
    """A patient for each size. With `rim_mm`, the site's masks reach that much further than the bright ball."""
    rows = []
    for seed, size_mm in enumerate((*lesions_mm, *mimics_mm)):
        has_tumour = seed < len(lesions_mm)
        mask = save(ball(size_mm + rim_mm), folder / f"mask{seed}.nii") if has_tumour and rim_mm else ""
        path = save(exam(seed, size_mm), folder / f"patient{seed}.nii")
        rows.append({"path": path, "label": "tumor" if has_tumour else "notumor", "mask": mask, "group": f"id{seed}"})
    return manifest(folder / "site.csv", rows)


def answer(model, lesion_mm, backend="onnxruntime"):
    return Classifier(model, backend).predict_volume(*head_volume(50, SIZE, STEP_MM, lesion_mm))


@pytest.fixture(scope="module")
def tuned(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    data = write_site(folder, [30, 32, 34, 36, 38, 40], rim_mm=10)
    assert adapted(toy, data, folder / "tuned.onnx", "--steps", 50) == 0
    return folder / "tuned.onnx"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_tumours_alone_teach_the_outline_and_nothing_else(toy, tuned, backend):
    before, after = answer(toy, 35), answer(tuned, 35, backend)
    wanted_ml = math.pi / 6 * 4.5**3
    assert abs(after.lesions[0].volume_ml - wanted_ml) < abs(before.lesions[0].volume_ml - wanted_ml) / 2
    for size_mm in (0, 25, 35):
        assert answer(tuned, size_mm, backend).probabilities == pytest.approx(
            answer(toy, size_mm).probabilities, abs=1e-4
        )


def test_what_the_site_lacks_is_answered_as_before(toy, tuned):
    pictures = phantoms(load_model(toy).info, 4)
    noise = np.random.default_rng(0).integers(0, 255, pictures.shape, np.uint8)
    dark = np.where(pictures > 180, pictures, pictures // 3)  # which the toy takes for T1
    before, after = (
        Classifier(one, "onnxruntime").run(np.concatenate([dark, pictures, noise])) for one in (toy, tuned)
    )
    for name in ("probabilities", "brain_score", "sequence_probabilities"):
        assert np.array_equal(before[name], after[name])
    for name in ("tumour_map", "core_map"):
        assert before[name][:4].max() > 0.5
        assert after[name][:4] == pytest.approx(before[name][:4], abs=0.01)
    growth = {name: after[name][4:8].sum() / before[name][4:8].sum() for name in ("tumour_map", "core_map")}
    assert growth["core_map"] > 1.2 > growth["tumour_map"]


def test_the_map_that_would_be_outlined_is_the_one_that_learns():
    old, marks = torch.full((2, 2, 8, 8), 0.01), torch.zeros(2, 8, 8, 2)
    old[0, 1, 3, 3], marks[:, 2:6, 2:6] = 0.9, 1  # only the first slab has a core
    logits = old.logit().requires_grad_()
    maps_loss(logits, old, marks).sum().backward()
    assert (logits.grad.abs().amax((2, 3)) > 1e-4).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize(("first_row", "is_used"), [(0, True), (39, False)])
def test_a_tumour_that_the_tuned_mask_loses_keeps_its_old_outline(first_row, is_used):
    model = load_model(toy_path())
    graph = onnx.load_from_string(model.data)
    extension, shown = Extension(graph.graph, model.info, "mask"), np.zeros((40, 40), np.float32)
    shown[first_row:, :13] = 1
    extension.add("Mul", extension.supersede("tumour_map"), shown, output="tumour_map")
    new = decision.decided(graph, extension.finished(), model.info, decision.Decision())
    before, after = (answer(one, 40).lesions[0].volume_ml for one in (model, new))
    assert 0 < after < 0.9 * before if is_used else after == before


def test_the_file_names_no_scan(toy, tuned):
    model = load_model(tuned)
    assert (model.info.name, model.info.fingerprints) == ("tuned", "")
    assert model.info.provenance["adapted"]["from_checksum"] == load_model(toy).checksum
    assert not [word for word in (b"patient0", b"id0", b"site.csv", bytes(tuned.parent)) if word in model.data]


def test_evaluate_knows_the_sites_scans_by_the_file_beside_the_model(tuned, tmp_path, capsys):
    def said(model):
        assert main(list(map(str, ["evaluate", model, "--data", data, "--quick", "--output", tmp_path / "out"]))) == 0
        return capsys.readouterr().out

    stranger = {"path": save(exam(77, 0), tmp_path / "new.nii"), "label": "notumor"}
    data = manifest(tmp_path / "both.csv", [{"path": tuned.parent / "patient0.nii", "label": "tumor"}, stranger])
    assert "OVERLAP: 1 of 2 cases" in said(tuned)
    assert "to notice them, keep" in said(put(tmp_path / "alone.onnx", tuned.read_bytes()))


def test_labels_alone_find_more_and_clear_nothing_new(toy, tmp_path, capsys):
    data = write_site(tmp_path, [23, 24, 24, 25, 25, 26], [0] * 6)
    assert adapted(toy, data, tmp_path / "site.onnx") == 0
    printed = capsys.readouterr().out
    assert re.search(r"labelled as one +0 of 6, 0\.0 \(0\.0 to 45\.9\) % +6 of 6", printed)
    assert "too few cases to claim" in printed
    assert (answer(toy, 25).label, answer(tmp_path / "site.onnx", 25).label) == ("notumor", "tumor")
    assert [answer(tmp_path / "site.onnx", size_mm).status for size_mm in (0, 25, 40)] == ["uncertain"] * 2 + ["ok"]


def test_an_adapted_model_is_adapted_again(toy, tuned, tmp_path):
    """Its series still go by the first mask, and a false alarm of this site is no longer called a tumour."""
    data = write_site(tmp_path, [38, 39, 40, 41, 42, 43], [28, 28, 29, 29], rim_mm=18)
    assert adapted(tuned, data, tmp_path / "again.onnx", "--steps", 15) == 0
    again = load_model(tmp_path / "again.onnx")
    assert again.info.provenance["adapted"]["times"] == 2
    assert (answer(tuned, 28).label, answer(again, 28).label, answer(again, 28).status) == (
        "tumor",
        "notumor",
        "uncertain",
    )
    assert answer(again, 40).lesions[0].volume_ml > 1.1 * answer(tuned, 40).lesions[0].volume_ml
    assert answer(again, 40).probabilities == pytest.approx(answer(toy, 40).probabilities, abs=1e-4)


def test_a_target_sensitivity_is_reached_and_stored(toy, tmp_path, capsys):
    for seed, size_mm in enumerate([24, 24, 25, 25, 30, 35]):
        tags = {"PatientID": f"p{seed}", "StudyInstanceUID": f"1.2.{seed}"}
        for number, visible_mm in enumerate((size_mm, 0)):  # only one of its two series shows the tumour
            datasets = as_datasets(exam(seed, visible_mm), SeriesInstanceUID=f"1.3.{seed}.{number}", **tags)
            write_datasets(tmp_path / f"in/tumor/{seed}/{number}", datasets)
    assert adapted(toy, tmp_path / "in", tmp_path / "site.onnx", "--sensitivity", 0.9) == 0
    printed = capsys.readouterr().out
    assert "90 % is met: 6 of 6 studies" in printed
    assert "at least 36 patients" in printed
    assert "false alarms at this setting are unknown" in printed
    assert load_model(tmp_path / "site.onnx").info.provenance["adapted"]["target_sensitivity"] == 0.9
    assert [answer(tmp_path / "site.onnx", size_mm).label for size_mm in (0, 24)] == ["notumor", "tumor"]


@pytest.mark.parametrize("by_series", [True, False])
def test_pictures_are_adapted_to_and_series_stay_as_they_were(tmp_path, by_series):
    rows = []
    for seed in range(12):
        picture = head_phantom(seed, 160)
        picture[60:67, 60:67] = 255 * (seed % 2)  # just too small for the toy
        label = "tumor" if seed % 2 else "notumor"
        rows.append({"path": put(tmp_path / f"{seed}.png", encoded(picture)), "label": label, "group": seed})
    old, new = toy_path(by_series), tmp_path / "site.onnx"
    assert adapted(old, manifest(tmp_path / "site.csv", rows), new) == 0
    found = [Classifier(one).predict(tmp_path / "1.png").is_tumour for one in (old, new)]
    assert found == [False, True]
    assert answer(new, 30).probabilities == pytest.approx(answer(old, 30).probabilities, abs=1e-4)


def test_nothing_is_written_without_a_gain(toy, tmp_path, capsys):
    output = put(tmp_path / "site.onnx", b"an earlier one")
    assert adapted(toy, write_site(tmp_path, [], [0, 0, 28, 29, 30]), output) == 2
    printed = capsys.readouterr()
    assert "needs 3 patients with a tumour" in printed.out
    assert "nothing was written" in printed.err
    assert output.read_bytes() == b"an earlier one"


def test_what_is_worse_in_cross_validation_is_dropped(toy, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bt_export.adapt.decision.fit_line", lambda *_: Line(offset=-3))
    assert adapted(toy, write_site(tmp_path, [29, 30, 30], [28, 28, 28]), tmp_path / "site.onnx") == 2
    assert "dropped: studies, with a tumour: labelled as one: 3 would become 0" in capsys.readouterr().out
    assert not (tmp_path / "site.onnx").exists()


def test_wrong_calls_say_what_to_do(toy, tmp_path, capsys):
    data = write_site(tmp_path, [30, 34], [0], rim_mm=4)

    def said(*arguments):
        assert adapted(*arguments) == 2
        return capsys.readouterr().err

    assert "found 3 patients, and cross-validation needs 5" in said(toy, data, tmp_path / "out.onnx")
    assert "would be lost" in said(toy, data, toy)
    assert "ends in .onnx" in said(toy, data, data)
    save(ball(0), tmp_path / "mask0.nii")
    assert "mask0.nii is empty" in said(toy, data, tmp_path / "out.onnx")
    save(ball(30).slicer[:, :, 1:], tmp_path / "mask1.nii")
    assert f"mask1.nii, the mask of {tmp_path}/patient1.nii" in said(toy, data, tmp_path / "out.onnx")


def test_an_interruption_leaves_nothing_behind(toy, tuned, tmp_path, monkeypatch):
    def interrupted(*_):
        assert list(tmp_path.glob("bt-adapt-*/*/*.npy"))
        raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("bt_export.adapt.tuning.tune", interrupted)
    assert adapted(toy, tuned.with_name("site.csv"), tmp_path / "site.onnx") != 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "pattern", ["tumor/{p}/scan-{n}.nii", "tumor/{p}_{s}.nii", "tumor/{p}/{s}/image.nii", "tumor/{s}/{p}.nii"]
)
def test_the_sequences_of_an_exam_are_one_patient(tmp_path, pattern):
    for patient in ("a1", "a2"):
        for number, sequence in enumerate(("T1", "flair", "t1ce")):
            save(ball(30), tmp_path / pattern.format(p=patient, n=number, s=sequence))
    listed = site.with_exams(find_listed(all_entries([tmp_path])[0])[0])
    pairs = {(one.patient(20), "a1" in os.path.relpath(one.series.source, tmp_path)) for one in listed}
    assert (len(listed), len(pairs), len(dict(pairs))) == (6, 2, 2)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0.05, 20), st.floats(-20, 20), st.booleans(), st.floats(0.6, 0.99), st.floats(0.6, 0.99))
def test_no_fit_makes_an_ok_or_undoes_a_sure_tumour(slope, offset, reads_tuned, confidence, for_background):
    info, rng = load_model(toy_path()).info, np.random.default_rng(0)
    old, with_tuned = rng.dirichlet([0.2, 0.2, 0.4, 0.2], (2, 200))
    step = recalibration(info, [Line(slope, offset, reads_tuned)], [confidence], [confidence])
    new = recalibrated(step, old, with_tuned, np.zeros(200, np.int64))
    assert new.sum(axis=1) == pytest.approx(1, abs=1e-4)
    needed = SeriesThresholds(confidence, for_background, 0.7)
    for first, second in zip(old.tolist(), new.tolist(), strict=True):
        before, after = decided(info, first, needed), decided(info, second, needed)
        if after.status == "ok" or (before.status == "ok" and before.is_tumour):
            assert (after.status, after.label) == (before.status, before.label)
        assert after.tumour_probability >= min(before.tumour_probability, 0.3) - 1e-5  # which keeps a study unclear


def test_a_tuned_mask_can_add_a_tumour_but_not_hide_one():
    step = recalibration(load_model(toy_path()).info, [Line(reads_tuned=True)], [0.9], [0.9])
    rows = np.array([[0.7, 0, 0.3, 0], [0.1, 0, 0.9, 0]])
    assert recalibrated(step, rows, rows[::-1], np.zeros(2, np.int64))[:, 2] == pytest.approx([0.3, 0.3], abs=1e-4)


def examples(tumours, free):
    sides = [(True, logit) for logit in tumours] + [(False, logit) for logit in free]
    return [Example(str(n), n, 0, has_tumour, logit, logit) for n, (has_tumour, logit) in enumerate(sides)]


def test_the_cut_gives_up_no_tumour_for_false_alarms():
    known = examples([0.4, 5, 6, 7], [1, 2, 2, 3])
    line = fit_line(known, reads_tuned=False)
    assert all(one.logit(line) > 0 for one in known if one.has_tumour)


@pytest.mark.parametrize("target", [0.8, 0.9])
def test_new_exams_are_found_as_often_as_the_target_says(target):
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        (line,) = for_sensitivity([Line()], examples(rng.normal(0, 2, 29), [-9]), target, {0})
        found.append((rng.normal(0, 2, 100) + line.offset >= 0).mean())
    assert target <= np.mean(found) < target + 0.03


def test_what_counts_as_worse():
    def changes(unit="studies", **counts):
        sides = {key: [{"hits": hits, "count": 20} for hits in pair] for key, pair in counts.items()}
        return [Change(unit, key, *pair, {}, 20) for key, pair in sides.items()]

    assert losses(changes(found=(20, 19), free_notumor=(5, 20)))
    assert not losses(changes(found=(20, 19), free_notumor=(5, 20)), 0.95)
    assert losses(changes(found=(20, 18), free_notumor=(5, 20)), 0.95)
    assert losses(changes(found=(10, 20), free_notumor=(20, 5)), 0.95)
    assert losses(changes(found=(20, 20), free_notumor=(20, 19)), 0.99)
    assert losses(changes(found_ok=(10, 9)))
    assert not losses(changes(found_ok=(10, 7), free_ok_tumour=(1, 0)))
    assert losses(changes(tumours_cleared=(0, 1)), 0.5)
    assert rounding_losses(changes(found=(20, 19)))
    assert not rounding_losses(changes("series", found=(20, 19)))


@pytest.mark.parametrize("name", ["edge", "edge-fp16", "edge-int8-symmetric"])
def test_any_precision_goes_back_to_floats(name):
    model = load_model(name)
    graph, images = in_floats(onnx.load_from_string(model.data)), phantoms(model.info, 4, all_with_lesion=True)
    operators = [node.op_type for node in graph.graph.node]
    assert (operators.count("Cast"), operators.count("DequantizeLinear")) == (1, 0)
    found, wanted = (run_exactly(one, images)["features"] for one in (graph, onnx.load(shipped_in_fp32(model).source)))
    assert np.linalg.norm(found - wanted) < 0.15 * np.linalg.norm(wanted)


def test_int8_can_be_quantised_anew():
    model = load_model("edge")
    graph, images = onnx.load_from_string(model.data), phantoms(model.info, 4, all_with_lesion=True)
    anew = standard_model(convert(in_floats(graph), "int8-symmetric", images).graph, "anew")
    found, wanted = (run_exactly(one, images)["features"] for one in (anew, graph))
    assert np.linalg.norm(found - wanted) < 0.2 * np.linalg.norm(wanted)


def test_a_few_scans_give_another_precision(tmp_path, capsys):
    assert adapted("edge", write_site(tmp_path, [], [0, 0]), tmp_path / "half.onnx", "--precision", "fp16") == 0
    assert "Nothing was refitted" in capsys.readouterr().out
    half, shipped = load_model(tmp_path / "half.onnx"), load_model("edge-fp32")
    assert (half.info.precision, half.info.fingerprints) == ("fp16", shipped.info.fingerprints)
    assert len(half.data) < 0.6 * len(shipped.data)
    assert answer(half, 30).probabilities == pytest.approx(answer(shipped, 30).probabilities, abs=0.02)
