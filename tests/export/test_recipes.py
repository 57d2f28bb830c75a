import csv
import json
import os
from itertools import groupby
from pathlib import Path

import cv2
import nibabel
import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file

from bt_export.cli.main import main
from bt_export.data.augmented import with_copies
from bt_export.data.dataset import load_slices
from bt_export.errors import DataError, ExportError, RecipeError
from bt_export.evaluation.explain import Explainer
from bt_export.fuse import fitted_images
from bt_export.graph.body import Body
from bt_export.graph.compose import STEP, check_size
from bt_export.graph.export import export
from bt_export.heads.fitting import stored_bytes
from bt_export.networks import new_network
from bt_export.networks.backbones import new_backbone
from bt_export.networks.dncnn import SHAPES, Denoiser, load_denoiser
from bt_export.networks.mica import Mica
from bt_export.networks.nasnet import NasNetMobile
from bt_export.recipes.tables import Labels, built_in, load_recipe
from bt_export.training.batches import Batches
from bt_export.training.denoising import psnr_db
from bt_export.training.run import Plan, Run
from bt_export.training.trainer import train
from bt_runtime import Classifier, ModelError
from bt_runtime.decision import has_leaking_split
from bt_runtime.engines import tensorrt_plans
from bt_runtime.model import load_model
from tests.export.toys import CLASSES, toy
from tests.helpers import encoded, head, put, run, volume

SMALL = ["network.size=64", "network.weights=random", "schedule.batch_size=16"]
# The true backbones, at a small size. Random weights that were never trained give no features to speak of.
BRIEF = {
    "mica": ([], ["schedule.epochs=4", "schedule.learning_rate=0.01"]),
    "gamma-glcm": (["svm"], ["schedule.epochs=1", "network.size=32"]),
    "xcepfusion": ([], ["schedule.epochs=1", "network.frozen_share=0"]),
    "squeezed-eff": (["tta"], ["schedule.epochs=2", "network.maps_weights=random"]),
    "vbm-cnn": (["short"], ["network.height=48", "schedule.epochs=3"]),
}


def count(network):
    return sum(values.numel() for values in network.parameters())


def test_the_six_are_listed_and_every_option_is_valid():
    names = [line.split()[0] for line in run("bt-export", "recipes").stdout.splitlines()]
    assert names == ["edge", "gamma-glcm", "mica", "squeezed-eff", "vbm-cnn", "xcepfusion"]
    for recipe in map(load_recipe, built_in()):
        assert "short" in recipe.options
        assert all(recipe.changed([name]) != recipe for name in recipe.options)


@pytest.mark.parametrize("name", BRIEF)
def test_a_recipe_trains_exports_matches_and_builds(name, classes_folder, tmp_path):
    options, settings = BRIEF[name]
    trained = Run.start(tmp_path, Plan(recipe=load_recipe(name, SMALL + settings, options), data=(classes_folder,)))
    data = trained.load_data()
    train(trained, "cpu", data)
    export(trained, tmp_path / "m.onnx", data=data)  # refuses a graph whose probabilities are not scikit-learn's
    model, images = load_model(tmp_path / "m.onnx"), data.validation.images
    expected = Body(trained.trained_network(data), trained.plan.recipe.features, False).infer(images)["features"]
    for backend in ("onnxruntime", "openvino"):
        classifier = Classifier(model, backend)
        outputs = classifier.run(images)
        assert outputs["features"] == pytest.approx(expected, abs=1e-3 * float(max(1, abs(expected).max())))
        results = list(classifier.predict_many(data.validation.sources.tolist()))
        answered = [row for row, result in enumerate(results) if result.probabilities]
        assert len(answered) > len(results) / 2
        from_files = np.array([list(results[row].probabilities.values()) for row in answered])
        assert from_files == pytest.approx(outputs["probabilities"][answered], abs=1e-4)
    assert np.ptp(Explainer(model, outputs).heat(images[0], 0)) == pytest.approx(1)
    assert tensorrt_plans.build(pytest.importorskip("tensorrt_rtx"), model, capability=None)


def test_parameter_counts():
    assert count(new_network(load_recipe("mica"), 4, None, False)) == 106_052
    assert count(NasNetMobile()) + 1057 * 1000 == 5_289_978
    xception = new_backbone(load_recipe("xcepfusion").network, "", 3, False)
    assert count(xception) + sum(v.numel() for v in xception.buffers() if v.ndim) == 20_861_480
    layers = [type(layer).__name__ for layer in Denoiser("full").layers]
    assert (layers.count("Conv2d"), layers.count("BatchNorm2d")) == (20, 18)


def test_mica_trains_the_function_that_it_runs():
    block, values = Mica().layers[2], torch.randn(2, 32, 8, 12)
    assert torch.allclose(block.train()._depthwise(values), block.depthwise(values), atol=1e-5)


@pytest.mark.parametrize(
    ("option", "width"),
    [
        ("slim", 20),
        ("efficientnet-178", 672 * 14 * 14),
        ("efficientnet-273", 1152 * 7 * 7),
        ("densenet-165", 128 * 14 * 14),
        ("densenet-493", 960 * 7 * 7),
        ("densenet-704", 1920 * 7 * 7),
        *((f"nasnet-{layer}", 176 * 7 * 7) for layer in (748, 895, 905)),
    ],
)
def test_the_nine_taps(option, width):
    recipe = load_recipe("gamma-glcm", options=["slim", option])
    body = Body(new_network(recipe, 3, None, False), recipe.features, False)
    features = body.infer(cv2.resize(head(), (224, 224))[None])["features"]
    assert features.shape == (1, width + 10)
    if option in ("efficientnet-178", "densenet-704", "densenet-165"):  # before the activation, twice, and after it
        assert (features[0, :-10].min() < 0) == (option != "densenet-165")


def test_the_graph_is_cut_at_its_tap_and_an_unknown_tap_is_named():
    recipe = load_recipe("gamma-glcm", ["network.size=64"], ["no-denoiser"])
    network = new_network(recipe, 3, None, False)
    nodes = Body(network, recipe.features, False).to_onnx().graph.node
    assert sum(node.op_type == "Conv" for node in nodes) == 33  # of EfficientNet-B0's 81
    with pytest.raises(RecipeError, match=r"no layer 'blocks\.9'"):
        Body(network, recipe.changed(settings=["features.tap=blocks.9"]).features, False)(torch.zeros(1, 64, 64))


def test_the_shipped_denoisers_on_held_out_slices(real_data):
    with (real_data / "nickparvar.csv").open() as stream:
        paths = [real_data / row["path"] for row in csv.DictReader(stream) if row["fold"] == "0"][::200]

    found = psnr_db({name: load_denoiser(name) for name in SHAPES}, fitted_images(paths, 224), 1.65, 15)
    assert found["full"] > found["noisy"] + 6
    assert found["slim"] > found["full"] - 0.3


def test_training_the_denoisers(classes_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("bt_export.training.denoising._TEST_SLICES", 1)
    monkeypatch.setattr("bt_export.training.denoising._BATCH", 2)
    assert main(["train-denoiser", "--data", str(classes_folder), "--output", str(tmp_path), "--steps", "40"]) == 0
    trained = {name: load_denoiser(str(tmp_path / f"dncnn-{name}.safetensors")) for name in SHAPES}
    found = psnr_db(trained, toy("light", 0)[0][None], 1.65, 25)
    assert min(found["slim"], found["full"]) > found["noisy"] + 0.1


def test_an_untrained_file_is_marked_and_refused(tmp_path):
    path = tmp_path / "m.onnx"
    arguments = ["--set", "network.size=64", "--option", "one-cycle", "--precision", "int8", "--output", str(path)]
    assert main(["export", "--untrained", "squeezed-eff", *arguments]) == 0
    with pytest.raises(ModelError, match="untrained"):
        Classifier(path)
    done = run("bt", "predict", put(tmp_path / "a.png", b""), "--model", path)
    assert (done.returncode, "untrained" in done.stderr) == (2, True)
    assert json.loads(run("bt", "info", path, "--format", "json").stdout)["untrained"]
    graph = onnx.load(path).graph
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    steps = [node for node in graph.node if node.name.startswith(STEP) and node.op_type == "Conv"]
    assert len(steps) == 4
    assert not rounded & {name for node in steps for name in node.input}


def test_a_head_past_the_limit_is_refused_with_the_way_out():
    assert stored_bytes("knn", 2400, 100_352, 0) == pytest.approx(0.96e9, rel=0.01)
    check_size(stored_bytes("knn", 5618, 100_352, pca=256))
    with pytest.raises(ExportError, match=r"2\.1 GiB.*pool.*PCA"):
        check_size(stored_bytes("knn", 5618, 100_352, 0))


def test_any_part_goes_with_any_other_at_export(trained, tmp_path):
    settings = ["features.tap=layer3", "features.texture=true", "features.views=true", "head.pca=12"]
    arguments = ["export", str(trained.folder), "--output", str(tmp_path / "m.onnx"), *(f"--set={s}" for s in settings)]
    assert main(arguments) == 2  # softmax can't follow a tap
    assert main([*arguments, "--head", "knn", "--set", "network.size=96"]) == 2
    assert main([*arguments, "--head", "knn"]) == 0
    labels = [Classifier(tmp_path / "m.onnx").predict(toy(name, 200)[0]).label for name in CLASSES]
    assert labels == list(CLASSES)


def test_the_publishers_split_and_too_few_groups(classes_folder, tmp_path):
    rows = [
        f"{classes_folder}/{c}/{n}.png,{c},{c}{n % 3},{'test' if n < 8 else 'train'}"
        for c in CLASSES
        for n in range(24)
    ]
    manifest = put(tmp_path / "m.csv", "\n".join(["path,label,group,split", *rows]).encode())
    plan = Plan(recipe=load_recipe("mica", SMALL), data=(manifest,), split="publisher")
    data = Run(tmp_path, plan).load_data()
    assert (len(data.training), len(data.validation), {*data.training.published, *data.validation.published}) == (
        42,
        6,
        {"train"},
    )
    with pytest.raises(DataError, match=r"3 groups.*too few for 5 folds"):
        Run(tmp_path, plan.model_copy(update={"split": "groups", "held_out": (5, 0)})).load_data()


def test_volumes_with_masks_become_labelled_slices(tmp_path):
    mask = np.zeros((12, 256, 256), np.uint8)
    mask[4:6, 64:96, 128:192] = 2
    for name, folder in (("A_001", "HGG"), ("A_002", "other")):
        (tmp_path / "in" / folder / name).mkdir(parents=True)
        for kind, slices in (("seg", mask), ("t2", [head()] * 12), ("flair", [head(2)] * 12)):
            nibabel.save(volume(slices), tmp_path / "in" / folder / name / f"{name}_{kind}.nii.gz")
    arguments = ["slices", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--step", "1"]
    assert main(arguments) == 2  # the second has no grade
    put(tmp_path / "in/name_mapping.csv", b"Grade,BraTS_2019_subject_ID,BraTS_2020_subject_ID\nLGG,NA,A_002\n")
    assert main(arguments) == 0
    with (tmp_path / "out/slices.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["group"] == "A_002"]
    assert [row["label"] for row in rows] == (["notumor"] * 3 + ["LGG"] * 2 + ["notumor"] * 5) * 2
    assert [float(rows[3][key]) for key in ("x0", "y0", "x1", "y1")] == [0.5, 0.25, 0.75, 0.375]
    assert load_slices([tmp_path / "out/slices.csv"], Labels(), 32)[1].names == ("HGG", "LGG", "notumor")


def test_real_brats_slices_follow_their_masks(tmp_path):
    if not os.environ.get("BT_SERIES"):
        pytest.skip("set BT_SERIES to the folder of the prepared series")
    series, folder = Path(os.environ["BT_SERIES"]), tmp_path / "HGG"
    folder.mkdir()
    for patient in sorted((series / "brats").iterdir()):
        (folder / f"{patient.name}_t2.nii.gz").symlink_to(patient / f"anat/{patient.name}_T2w.nii.gz")
        (folder / f"{patient.name}_seg.nii.gz").symlink_to(series / f"masks/{patient.name}_seg.nii.gz")
    assert main(["slices", str(folder), "--output", str(tmp_path / "out"), "--sequences", "t2"]) == 0
    with (tmp_path / "out/slices.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert (len({row["group"] for row in rows}), {row["label"] for row in rows}) == (13, {"HGG", "notumor"})
    for patient, its_rows in groupby(rows, lambda row: row["group"]):
        # Stored as left, back, up in millimetres, so a transposed slice is upright.
        scan, mask = (np.asarray(nibabel.load(folder / f"{patient}_{n}.nii.gz").dataobj).T for n in ("t2", "seg"))
        for row in its_rows:
            frame, picture = int(row["path"][-7:-4]), cv2.imread(str(tmp_path / "out" / row["path"]), -1)
            assert np.corrcoef(picture.ravel(), scan[frame].ravel())[0, 1] > 0.9999
            if row["label"] == "notumor":
                assert not mask[max(0, frame - 5) : frame + 6].any()
            else:
                y, x = np.nonzero(mask[frame])
                box = [round(240 * float(row[key])) for key in ("x0", "y0", "x1", "y1")]
                assert (box, len(x) >= 100) == ([x.min(), y.min(), x.max() + 1, y.max() + 1], True)


def test_copies_cross_the_folds_only_when_they_are_by_image(classes_folder, tmp_path):
    rows = [
        f"{classes_folder}/{c}/{n}.png,{c},{c}{n},{n % 5}"
        for c in CLASSES[:2]
        for n in range(24 - 8 * CLASSES.index(c))
    ]
    manifest = put(tmp_path / "m.csv", "\n".join(["path,label,group,fold", *rows]).encode())
    recipe = load_recipe("vbm-cnn", [*SMALL, "network.height=48", "augmentation.copies=3"], ["augment-first"])
    shared = {}
    for split in ("groups", "publisher"):
        data = Run(tmp_path, Plan(recipe=recipe, data=(manifest,), split=split, held_out=(3, 0))).load_data()
        parts = data.training, data.validation, data.held_out
        assert not any((part.folds == 0).any() for part in parts)
        trained, _, scored = ({source.partition(" (copy")[0] for source in part.sources} for part in parts)
        shared[split] = len(trained & scored) / len(scored)
    assert (shared["groups"], shared["publisher"] > 0.8) == (0, True)

    originals = load_slices([manifest], Labels(), 64)[0]
    enlarged = with_copies(originals, recipe.augmentation, 0)
    assert enlarged.allowed.sum(axis=0).tolist() == [80, 80]
    assert np.array_equal(enlarged.images[:40], originals.images)
    assert len(np.unique(enlarged.images, axis=0)) == len(set(enlarged.sources)) == 160
    batches = Batches(data.training, (), recipe, data.background, 0)
    assert {image.numpy().tobytes() for image in batches[0].images} <= {one.tobytes() for one in data.training.images}
    with pytest.raises(RecipeError, match="copies needs"):
        load_recipe("edge", ["augmentation.copies=1"])


def test_cross_validation_by_image_says_that_it_leaks(classes_folder, tmp_path, capsys):
    settings = [f"--set={one}" for one in (*SMALL, "network.height=64", "augmentation.copies=1", "schedule.epochs=1")]
    arguments = ["ablate", "vbm-cnn", *settings, "--data", str(classes_folder), "--vary=wide"]
    assert main([*arguments, "--split=publisher", "--output", str(tmp_path)]) == 0
    assert "LEAKING" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["leaking"]
    assert has_leaking_split(load_model(tmp_path / "variant0-fold1/variant0.onnx").info)


@pytest.mark.parametrize(
    ("counts", "said"), [((), "no labelled scans"), ((5,), "at least two"), ((5, 3), "the knn head needs 3")]
)
def test_data_that_cannot_work_is_reported_before_training(tmp_path, capsys, counts, said):
    (tmp_path / "in").mkdir()
    for label, images in zip(CLASSES, counts, strict=False):
        for seed in range(images):
            put(tmp_path / f"in/{label}/{seed}.png", encoded(toy(label, seed)[0]))
    assert main(["train", "mica", "--data", str(tmp_path / "in"), "--output", str(tmp_path / "run")]) == 2
    assert (said in capsys.readouterr().err, (tmp_path / "run").exists()) == (True, False)


@pytest.mark.parametrize("name", ["mica", "mica-fp16"])
def test_the_shipped_mica_is_never_ok(name):
    results = list(Classifier(name, "onnxruntime").predict_many(head(seed, seed % 2 == 0) for seed in range(4)))
    assert {(one.status, one.reason_codes[0]) for one in results} == {("uncertain", "leaking_split")}


@pytest.mark.parametrize(
    ("option", "name", "said"),
    [
        ("--set=network.weights=", "a.h5", "another kind of file; expected test_resnet's state dict"),
        ("--set=network.weights=", "other.safetensors", "another network"),
        ("--set=network.weights=", "none.pt", "no file of weights"),
        ("--start-from=", "a.h5", "can't read"),
        ("--set=network.weights=", "right.pt", "no labelled scans"),
    ],
)
def test_unfit_weights_are_refused_before_the_data_is_read(tmp_path, capsys, option, name, said):
    put(tmp_path / "a.h5", b"\x89HDF" + bytes(99))
    save_file({"fc.weight": torch.ones(2, 2)}, tmp_path / "other.safetensors")
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "right.pt")
    (tmp_path / "in").mkdir()
    arguments = ["train", "gamma-glcm", "--set=network.backbone=test_resnet", f"{option}{tmp_path / name}"]
    assert main([*arguments, "--data", str(tmp_path / "in"), "--output", str(tmp_path / "run")]) == 2
    assert said in capsys.readouterr().err


def test_a_backbone_that_ends_at_a_layer_trains_only_what_leads_to_it():
    recipe = load_recipe("gamma-glcm", SMALL, ["no-denoiser", "trained-tap"])
    network, images = new_network(recipe, 3, None, False), torch.from_numpy(np.stack([head(1), head(2)])[:, ::4, ::4])
    network(images).features.sum().backward()
    reached = [name for name, values in network.backbone.named_parameters() if values.grad is not None]
    assert reached[-1] == "blocks.3.1.se.conv_reduce.bias"
    own = network.eval()(images).features.detach().numpy()
    assert Body(network, recipe.features, False).infer(images.numpy())["features"][:, :20] == pytest.approx(own)
    earlier = recipe.changed(settings=["features.tap=blocks.1.0.se.conv_reduce", "features.texture=false"])
    assert Body(network, earlier.features, False).infer(images.numpy())["features"].shape == (2, 4)
    with pytest.raises(RecipeError, match="runs no layer"):
        Body(network, recipe.changed(["efficientnet-273"]).features, False).infer(images.numpy())
