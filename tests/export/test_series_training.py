"""Training on whole series, and the series part that export fits on them."""

import json
import os
import tarfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

from bt_export.cli.main import main
from bt_export.data.cache import cached
from bt_export.data.listing import Entry
from bt_export.data.series import load_series
from bt_export.errors import DataError, RunError
from bt_export.graph.export import export
from bt_export.graph.series import fit_series_decision
from bt_export.heads.series import Scored, series_thresholds
from bt_export.networks import new_network
from bt_export.recipes.tables import Series, load_recipe
from bt_export.steps.pooling import SeriesPooling
from bt_export.training.augment import mimics
from bt_export.training.examples import SlabPool
from bt_export.training.run import Plan, Run, load_state
from bt_export.training.trainer import train
from bt_export.training.weights import load_weights, write_weights
from bt_runtime import Classifier
from bt_runtime.fit import fit
from bt_runtime.model import SeriesHead
from tests.export.toys import TINY, toy, toy_head, write_classes, write_heads, write_nifti
from tests.helpers import head, put

SIDES = (64, 80)
LESION, CLEAR = [True, False], [False, True]


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return write_heads(tmp_path_factory.mktemp("heads"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, heads):
    recipe = load_recipe("edge", [*TINY, "schedule.epochs=8", "series.least_patients=3"])
    run = Run.start(tmp_path_factory.mktemp("run"), Plan(recipe=recipe, data=(heads,), validation_sites=("east",)))
    train(run, "cpu")
    return run


@pytest.fixture(scope="module")
def model(run):
    export(run, run.folder / "model.onnx", precision="int8")
    return Classifier(run.folder / "model.onnx", "onnxruntime")


def prepared(folder, voxels, mask=None, sequence="flair", spacing_mm=(2, 2, 6)):
    mask_path = None if mask is None else write_nifti(folder / "mask.nii", mask, spacing_mm)
    entry = Entry(write_nifti(folder / "scan.nii", voxels, spacing_mm), "light", mask=mask_path, sequence=sequence)
    return load_series([(entry, CLEAR if mask is None else LESION)], 1, SIDES, folder / "cache")[0]


def test_a_validation_site_never_trains_and_rejected_is_no_class(run):
    data = run.load_data()
    assert data.classes == ("light", "notumor")
    assert {one.entry.site for one in data.training_series} == {"north", "south", "limbs"}
    assert sum(one.entry.site == "east" for one in data.validation_series) == 16
    assert not {one.group for one in data.training_series} & {one.group for one in data.validation_series}
    with pytest.raises(DataError, match=r"no site 'west'.*east, limbs, north, south"):
        Run(run.folder, run.plan.model_copy(update={"validation_sites": ("west",)})).load_data()


def test_the_test_fold_and_its_patients_are_not_read(run, heads):
    put(heads.with_name("damaged.nii"), b"no volume")
    manifest = put(heads.with_name("test.csv"), b"path,label,group,fold\ndamaged.nii,notumor,head1,0\n")
    data = Run(run.folder, run.plan.model_copy(update={"data": (heads, manifest)})).load_data()
    groups = {one.group for one in data.training_series + data.validation_series}
    assert "head1" not in groups
    assert "head3" in groups


@pytest.mark.parametrize("sequence", ["flair", "t2"])
@pytest.mark.parametrize("has_lesion", [True, False])
def test_a_new_head_is_decided_by_the_series_part(model, tmp_path, sequence, has_lesion):
    voxels, mask = toy_head(500, sequence, has_lesion)
    (result,) = model.predict_many([write_nifti(tmp_path / "new.nii", voxels)])
    assert (result.label != "notumor", result.sequence) == (has_lesion, sequence)
    if has_lesion:
        assert result.lesions[0].volume_ml == pytest.approx(mask.sum() * 24 / 1000, rel=0.35)


def test_the_file_says_what_it_was_fitted_on(model):
    info = model.info
    assert (info.preparation, info.sequences) == ("series", ("t1", "t1c", "t2", "flair"))
    assert info.provenance["validation_sites"] == ["east"]
    assert info.scores["validation_series"]["missed"] == 0
    can_clear = {name for name, one in info.series_part.thresholds.items() if one.background_confidence}
    assert can_clear == {"flair", "t2"}


@pytest.mark.parametrize("slabs", [1, 2, 70])
def test_the_series_graph_takes_any_number_of_slabs(model, slabs):
    head = SeriesHead(model.info.series_part)
    outputs = {"tumour_map": np.zeros((slabs, 16, 16), np.float32), "probabilities": np.zeros((slabs, 2), np.float32)}
    assert head(outputs, (5, 5))[1] > 0.5
    outputs["tumour_map"][:4, 4:10, 4:10] = 1
    found = head(outputs, (5, 5))
    assert found[0] > 0.5
    assert sum(found) == pytest.approx(1)


def test_the_gate_counts_the_series_that_a_graph_loses(run, model):
    decision = fit_series_decision(model, run.load_data().validation_series)
    graph, info = onnx.load(run.folder / "model.onnx"), replace(model.info, self_test=None)
    assert decision.faults(graph, info) == []
    next(node for node in graph.graph.node if node.output[0] == "tumour_map").op_type = "Abs"
    assert "more series are wrong on onnxruntime" in decision.faults(graph, info)[0]


def test_pooling_measures_in_millimetres():
    def features(step_mm, cell_mm, side_mm):
        mask = torch.zeros(round(60 / step_mm), round(100 / cell_mm), round(100 / cell_mm))
        cube = (slice(round(20 / mm), round((20 + side_mm) / mm)) for mm in (step_mm, cell_mm, cell_mm))
        mask[tuple(cube)] = 0.9
        return SeriesPooling(2, 1, [0])(mask, torch.ones(len(mask), 2), torch.tensor([step_mm, cell_mm]))[0][0].tolist()

    assert features(2.5, 2.5, 10)[1] == pytest.approx(features(5.0, 5.0, 10)[1], abs=0.01)  # the box that holds it
    assert features(5.0, 5.0, 10)[1] < 0 < features(5.0, 5.0, 30)[1]


def test_a_type_without_validation_series_is_never_sure():
    pooling = SeriesPooling(4, 2, proven=[0])
    glioma, pituitary = (pooling(torch.ones(1, 4, 4), torch.eye(4)[[kind]], torch.ones(2))[1][1] for kind in (0, 3))
    assert glioma[0] == pytest.approx(1)
    assert pituitary.argmax() == 3
    assert pituitary[3] < 0.9


def test_a_sequence_clears_only_where_validation_shows_that_it_can():
    def thresholds(lesions, clear, **aims):
        cases = [(LESION, value) for value in lesions] + [(CLEAR, value) for value in clear]
        scored = [Scored(str(n), "t1", np.array(a), np.array([p, 1 - p])) for n, (a, p) in enumerate(cases)]
        return series_thresholds(scored, 1, Series(**aims), is_typed=False)

    assert thresholds([0.95] * 12, [0.02] * 5).background_confidence == 0.8
    assert thresholds([0.95] * 12, [0.02] * 5, may_clear=["flair"]).background_confidence is None
    assert thresholds([0.95] * 4, [0.02] * 5).background_confidence is None
    assert thresholds([0.95] * 10 + [0.2] * 2, [0.02] * 5).background_confidence is None
    assert thresholds([0.95] * 40 + [0.15], [0.02] * 5).background_confidence > 0.85
    assert thresholds([0.95] * 12, [0.02, 0.9]).confidence > 0.9
    assert thresholds([0.99] * 12, [0.02]).type_confidence is None


def test_slabs_are_labelled_by_the_mask_and_those_beside_it_are_not(tmp_path):
    voxels, mask = toy_head(0, "flair", False)
    mask[40:56, 30:46, 4:6] = 1
    voxels[mask > 0] = 250
    (series,) = prepared(tmp_path, voxels, mask)
    np.testing.assert_equal(series.layout.shows_lesion, [0, 0, 0, np.nan, 1, 1, np.nan, 0, 0, 0])
    assert series.stored.pixels("canvases")[series.stored.pixels("marks")[..., 0] == 255].min() > 240


def test_contrast_t1_is_marked_without_the_swelling(tmp_path):
    voxels, mask = toy_head(0, "flair", False)
    mask[30:62, 30:62, 4] = 2
    mask[38:54, 38:54, 4] = 4
    flair, t1c = (prepared(tmp_path, voxels, mask, name)[0] for name in ("flair", "t1c"))
    assert flair.stored.pixels("marks")[4].sum() / t1c.stored.pixels("marks")[4].sum() == pytest.approx(4, rel=0.05)
    assert (flair.layout.omits_swelling, t1c.layout.omits_swelling) == (False, True)


def test_thin_heads_are_cut_in_three_planes(tmp_path):
    series = prepared(tmp_path, toy_head(0, "flair", False)[0].repeat(6, axis=2), spacing_mm=(1.5, 1.5, 1.5 * 1.2))
    assert [one.is_recut for one in series] == [False, True, True]
    assert {one.layout.plane for one in series} == {"axial", "coronal", "sagittal"}


def test_a_mask_that_does_not_fit_is_refused(tmp_path):
    voxels, mask = toy_head(0, "flair", True)
    with pytest.raises(DataError, match="resample it onto the scan"):
        prepared(tmp_path / "a", voxels, mask[:, :, 1:])
    with pytest.raises(DataError, match="its mask is empty"):
        prepared(tmp_path / "b", voxels, mask * 0)


def test_the_cache_is_renewed_only_when_a_file_changes(tmp_path):
    file, calls = put(tmp_path / "scan", b"1"), []

    def prepare():
        calls.append(file.read_bytes())
        return []

    for _ in range(2):
        cached(tmp_path / "cache", [file], (), prepare)
    os.utime(put(file, b"2"), (1, 1))
    cached(tmp_path / "cache", [file], (), prepare)
    assert calls == [b"1", b"2"]


@pytest.mark.parametrize("name", ["cuts.json", "0-marks.npy"])
def test_a_damaged_cache_is_made_again(tmp_path, name):
    voxels, mask = toy_head(1, "flair", True)
    entry = prepared(tmp_path, voxels, mask)[0].entry
    (path,) = tmp_path.glob(f"cache/*/{name}")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2] + b"\7" + whole[len(whole) // 2 + 1 :])
    load_series([(entry, LESION)], 1, SIDES, tmp_path / "cache")
    assert path.read_bytes() == whole


def test_false_alarms_are_drawn_more_often(run):
    data = run.load_data()
    pool, rng = SlabPool(data.training_series, data.background), np.random.default_rng(0)
    false_alarms = np.zeros(len(pool), np.float32)
    assert load_state(run.folder / "checkpoint.pt")["false_alarms"].max() > 0
    usual = np.bincount(pool.draw(rng, 50_000, false_alarms))
    false_alarms[0] = 1
    assert np.bincount(pool.draw(rng, 50_000, false_alarms))[0] > 4 * usual[0]


def test_mimics_stay_inside_the_skull_and_stripping_removes_it():
    image, rng = cv2.resize(toy("notumor", 0)[0], (200, 200)) / np.float32(255), np.random.default_rng(0)
    is_skull = image > 0.95
    plaques, stroke = (add(rng, image, "flair") - image for add in (mimics.add_plaques, mimics.add_old_stroke))
    assert plaques.max() > 0.1
    assert stroke.min() < -0.2
    assert max(np.abs(change[is_skull]).max() for change in (plaques, stroke)) < 0.01
    stripped = mimics.strip_skull(rng, image)[0]
    assert stripped[is_skull].max() == 0
    assert stripped[100, 100] > image[100, 100]


def test_a_run_goes_on_from_written_weights(run, tmp_path):
    data = run.load_data()
    network, weights = run.trained_network(data), tmp_path / "toy.safetensors"
    write_weights(network, data.classes, weights)
    recipe = run.plan.recipe.changed(settings=["schedule.epochs=1", "schedule.learning_rate=1e-5"])
    later = Run.start(tmp_path, run.plan.model_copy(update={"recipe": recipe, "start_from": str(weights)}))
    train(later, "cpu", data)
    images = torch.from_numpy(data.validation.images)
    before, after = (one.tumour_map(one(images)).detach().flatten() for one in (network, later.trained_network(data)))
    assert np.corrcoef(before, after)[0, 1] > 0.9
    wider = new_network(recipe.changed(settings=["network.width=48"]), 2, 1, load_weights=False)
    with pytest.raises(RunError, match="another network"):
        load_weights(wider, data.classes, str(weights))


def test_an_unfinished_run_of_the_last_release_resumes_and_exports(tmp_path):
    """Its `edge` was of the lesion kind. The command below wrote the folder there, and was killed after two epochs."""
    with tarfile.open(Path(__file__).with_name("run-2.tar.xz")) as archive:
        for name in ("run/run.json", "run/checkpoint.pt"):
            put(tmp_path / name, archive.extractfile(name).read())
    folder, manifest = tmp_path / "run", write_classes(tmp_path / "scans", 8) / "boxes.csv"
    plan = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(plan | {"data": [str(manifest)]}))
    before = load_state(folder / "checkpoint.pt")["history"]

    network = ["backbone=test_resnet", "weights=start.safetensors", "frozen_share=1", "size=64", "width=8"]
    settings = [f"--set=network.{one}" for one in network] + ["--set=schedule.batch_size=8"]
    command = ["train", "edge", "--data", str(manifest), "--option", "short", "--output", str(folder), *settings]
    assert main([*command, "--epochs", "9"]) != 0
    assert main(command) == 0
    after = load_state(folder / "checkpoint.pt")["history"]
    assert (len(before), len(after), after[:2]) == (2, 8, before)
    assert main(["export", str(folder)]) == 0
    model = Classifier(folder / "model.onnx")
    assert model.run(np.zeros((1, 64, 64), np.uint8))["tumour_map"].shape == (1, 8, 8)
    assert (model.info.preparation, model.info.series_part) == ("slice", None)


def test_the_shipped_weights_are_those_of_the_shipped_model():
    shipped, network = Classifier("edge-fp32", "onnxruntime"), new_network(load_recipe("edge"), 4, 2, False)
    load_weights(network, shipped.info.classes, "edge")
    images = fit(head(), shipped.info.input_size)[0][None]
    found = network.tumour_map(network.eval()(torch.from_numpy(images))).detach().numpy()
    assert found.max() > 0.5
    assert found == pytest.approx(shipped.run(images)["tumour_map"], abs=0.02)
