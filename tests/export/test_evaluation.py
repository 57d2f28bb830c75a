import csv
import json
import shutil

import cv2
import numpy as np
import onnx
import pytest
from scipy import stats
from sklearn import metrics as reference

import bt_models
from bt_export.cli.main import main
from bt_export.data.listing import list_entries
from bt_export.evaluation import metrics
from bt_export.evaluation.audit import audit
from bt_export.evaluation.explain import Explainer
from bt_export.evaluation.robustness import DAMAGES
from bt_export.evaluation.statistics import Bootstrap, friedman, mcnemar, paired, wilson
from bt_export.evaluation.tail import Tail
from bt_export.fuse import fitted_images
from bt_export.graph.export import export
from bt_runtime import Classifier
from bt_runtime.decision import answer
from bt_runtime.model import ModelInfo, Thresholds, load_model
from tests.export.reports import evaluated
from tests.export.toys import CLASSES, TINY, toy
from tests.helpers import encoded, head, put, stack, write_series
from tests.toy_model import toy_path


def test_the_mica_papers_own_numbers():
    test = mcnemar(16, 57)
    assert (round(test["chi_square"], 2), f"{test['p']:.2e}") == (21.92, "2.85e-06")
    assert np.round(np.multiply(wilson(1357, 1405), 100), 2).tolist() == [95.50, 97.41]
    assert (mcnemar(0, 0)["p"], mcnemar(0, 5)["p"]) == (1, 0.0625)


def test_copies_in_a_group_do_not_narrow_the_interval():
    right = np.random.default_rng(0).random(60) < 0.7
    once = Bootstrap(np.arange(60)).share(right)
    copied = Bootstrap(np.arange(60).repeat(10)).share(right.repeat(10))
    assert copied["bootstrap"] == pytest.approx(once["bootstrap"])
    assert once["bootstrap"] == pytest.approx(once["wilson"], abs=0.03)
    assert np.ptp(copied["wilson"]) < np.ptp(copied["bootstrap"]) / 2
    assert paired(right, np.ones(60, bool), Bootstrap(np.arange(60)))["difference"]["value"] == pytest.approx(
        1 - right.mean()
    )


@pytest.mark.parametrize(("hits", "count"), [(8, 8), (0, 8), (1, 1), (42, 43), (30, 60)])
def test_an_interval_stays_near_the_exact_one_at_the_ends_too(hits, count):
    exact = stats.binomtest(hits, count).proportion_ci(method="exact")
    found = Bootstrap(np.arange(count)).share(np.arange(count) < hits)
    assert found["bootstrap"] == pytest.approx(exact, abs=0.001 if hits in (0, count) else 0.015)


def test_an_interval_holds_the_truth_with_few_groups():
    """Each patient is right in all their slices or in none."""
    bootstrap = Bootstrap(np.arange(8).repeat(20))
    limits = [bootstrap.share((np.arange(8) < right).repeat(20))["bootstrap"] for right in range(9)]
    for truth in (0.5, 0.8, 0.9, 0.97):
        holds = [low <= truth <= high for low, high in limits]
        assert stats.binom.pmf(range(9), 8, truth) @ holds >= 0.95


def test_no_perfect_score_gets_an_interval_without_width():
    info, truth = ModelInfo("m", CLASSES, "notumor", 64, "softmax", "fp32"), np.eye(3, dtype=bool)[[0, 1, 2] * 3]
    found = metrics.by_class(metrics.Answers(info, truth * 1.0, np.ones(9, bool), truth), Bootstrap(np.arange(9)))
    for figures in (*found["classes"].values(), found["macro"]):
        assert {(one["value"], one["bootstrap"][0] < 0.9) for one in figures.values()} == {(1, True)}


def test_presence_is_decided_before_the_type():
    info = ModelInfo("m", CLASSES, "notumor", 64, "softmax", "fp32", Thresholds(0.5, 0.5))
    split = answer(info, [0.25, 0.35, 0.4])
    answers = metrics.Answers.of(info, [split] * 3, np.eye(3, dtype=bool))
    assert (split.label, answers.right.tolist()) == ("tumor", [False, True, False])
    assert answers.label_is_true.tolist() == [True, True, False]


def test_friedman_and_nemenyi():
    found = friedman("abc", np.tile([0.9, 0.8, 0.7], (10, 1)))
    assert found["chi_square"] == pytest.approx(20)
    # The critical difference in rank for three of ten is 1.05, so only the outer pair is apart.
    assert [pair["p"] < 0.05 for pair in found["pairs"]] == [False, True, False]
    assert friedman("abc", np.ones((4, 3)))["p"] == 1


def test_measures_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=300)
    probabilities = rng.dirichlet(np.ones(3), 300) * 0.7 + np.eye(3)[truth] * 0.3
    info = ModelInfo("m", CLASSES, "notumor", 64, "softmax", "fp32")
    said = np.where(probabilities[:, 2] > 0.5, 2, probabilities[:, :2].argmax(axis=1))
    answers = metrics.Answers(info, probabilities, np.ones(300, bool), np.eye(3, dtype=bool)[truth])
    found = metrics.by_class(answers, Bootstrap(np.arange(300) // 3))
    expected = dict(
        zip(
            ("precision", "recall", "f1"),
            reference.precision_recall_fscore_support(truth, said, average="macro"),
            strict=False,
        )
    )
    expected["auc"] = reference.roc_auc_score(truth, probabilities, multi_class="ovr")
    assert {key: found["macro"][key]["value"] for key in expected} == pytest.approx(expected)
    assert [row[:3] for row in found["confusion"]] == reference.confusion_matrix(truth, said).tolist()
    assert found["lesion"]["specificity"]["value"] == pytest.approx(reference.recall_score(truth == 2, said == 2))
    assert found["lesion"]["npv"]["value"] == pytest.approx(reference.precision_score(truth == 2, said == 2))


@pytest.mark.parametrize("name", ["edge", "edge-fp16", "mica"])
def test_the_tail_computes_what_the_graph_does(name):
    model = load_model(name)
    images = fitted_images([head(), head(2)], model.info.input_size)
    grids, features = Tail(onnx.load_from_string(model.data), "features")(images)
    expected = Classifier(model, "onnxruntime").run(images)["features"]
    shapes = [(256, 32, 32)] if "mica" in name else [(128, 10, 10), (48, 20, 20)]  # edge pools two grids
    assert [grid.shape[1:] for grid in grids] == shapes
    assert np.linalg.norm(features.detach().numpy() - expected) < 0.02 * np.linalg.norm(expected)


def test_a_map_without_an_activation_still_gives_heat():
    model = load_model("mica")
    images = fitted_images([head(seed, seed % 2 == 0) for seed in range(8)], model.info.input_size)
    explainer = Explainer(model, Classifier(model).run(images) | {"probabilities": np.eye(4)[[1, 2] * 4]})
    assert np.ptp(explainer.heat(images[0], 1)) == pytest.approx(1)


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_grows_with_its_level(name):
    (_, levels, damage), image = DAMAGES[name], head() / np.float32(255)
    damaged = [damage(np.random.default_rng(0), image, level) for level in levels]
    errors = [abs(one / (255 if one.dtype == np.uint8 else 1) - image).mean() for one in damaged]
    assert 0.001 < errors[0] < errors[1] < errors[2]


@pytest.fixture(scope="module")
def models(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("softmax", "knn"):
        export(trained, folder / f"<i>{name}.onnx", [name])
    return sorted(map(str, folder.iterdir()))


def test_a_full_report_on_unseen_data(models, trained, tmp_path):
    lines = ["path,label,x0,y0,x1,y1"]
    for label in CLASSES:
        for seed in range(300, 310):
            image, box = toy(label, seed)
            put(tmp_path / f"<script>{label}{seed}.png", encoded(image))
            told = "dark" if (label, seed) == ("light", 300) else label.upper()
            lines.append(
                ",".join([f"<script>{label}{seed}.png", told, *map(str, box if label != "notumor" else [""] * 4)])
            )
    report, page = evaluated(
        models, put(tmp_path / "m.csv", "\n".join(lines).encode()), tmp_path / "out", "--run", trained.folder
    )
    assert [one["copies"] for one in report["overlap"].values()] == [0, 0]
    for name, model in report["models"].items():
        assert 0.8 < model["accuracy"]["value"] < 1
        assert model["worst_mistakes"][0]["source"].endswith("light300.png")
        assert model["explanation"]["heat_in_box"]["value"] > model["explanation"]["box_area"]["value"]
        rows = {(row["damage"], row["level"]): row["calibration_error"]["value"] for row in report["robustness"][name]}
        assert len(rows) == 16
        assert len(set(rows.values())) > 1
    assert len(report["comparison"]["pairs"]) == 1
    assert not {"script", "i"} & page.tags
    assert "<script>light300.png" in page.text
    assert "<i>knn.onnx" in page.text
    assert {source.partition(";")[0] for source in page.sources} == {"data:image/jpeg", "data:image/svg+xml"}


def test_overlap_is_said_first(models, trained, tmp_path, capsys):
    for label in CLASSES:
        put(
            tmp_path / "in" / label / "mirrored.jpg", encoded(cv2.resize(toy(label, 3)[0][:, ::-1], (200, 200)), ".jpg")
        )
        put(tmp_path / "in" / label / "new.png", encoded(toy(label, 400)[0]))
    report, page = evaluated(models[:1], tmp_path / "in", tmp_path / "out", "--quick", "--run", trained.folder)
    assert capsys.readouterr().out.startswith("OVERLAP: 3 of 6")
    assert page.text.strip().startswith("This data overlaps the training data")
    assert next(iter(report)) == "overlap"

    inside = shutil.copy(models[0], trained.folder / "copy.onnx")
    report, _ = evaluated([inside, models[0]], tmp_path / "in", tmp_path / "out", "--quick")
    assert [one and one["copies"] for one in report["overlap"].values()] == [3, None]
    assert "to check for overlap, give --run" in capsys.readouterr().out
    assert main(["evaluate", "edge", "--data", "in", "--output", "out", "--run", str(trained.folder)]) == 2
    assert "holds no fingerprints for these models" in capsys.readouterr().err


def test_only_a_file_that_was_asked_to_holds_fingerprints(models, trained, tmp_path):
    assert main(["export", str(trained.folder), "--fingerprints", "--output", str(tmp_path / "public.onnx")]) == 0
    (kept,) = json.loads((trained.folder / "fingerprints.json").read_text()).values()
    assert load_model(tmp_path / "public.onnx").info.fingerprints == kept != ""
    assert kept[:40].encode() not in load_model(models[1]).data
    assert all(load_model(name).info.fingerprints for name in bt_models.shipped())


def test_series_of_one_class_unknown_labels_and_unreadable_files(tmp_path, capsys):
    write_series(tmp_path / "in/yes/a", stack())
    report, _ = evaluated([toy_path()], tmp_path / "in", tmp_path / "out", "--quick")
    assert (report["data"]["cases"], report["models"][str(toy_path())]["lesion"]["recall"]["value"]) == (1, 1)
    arguments = ["evaluate", str(toy_path()), "--data", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
    for path, said in (("in/yes/bad.png", "can't be read"), ("in/stroke/a.png", "no class for the labels ['stroke']")):
        put(tmp_path / path, b"")
        assert main(arguments) == 2
        assert said in capsys.readouterr().err


def test_the_audit_finds_each_kind_and_groups_them(tmp_path):
    files = {
        f"Training/{label}/{n}.png": toy(kind, n)[0]
        for label, kind in (("=a", "dark"), ("b", "light"))
        for n in range(10)
    }
    files["Testing/=a/exact.png"] = files["Training/=a/0.png"]
    files["Testing/=a/near.jpg"] = cv2.resize(files["Training/=a/1.png"], (150, 150))
    files["Training/b/mirrored.png"] = files["Training/=a/2.png"][:, ::-1]
    for name, pixels in files.items():
        put(tmp_path / "in" / name, encoded(pixels, name[-4:]))
    found = audit([tmp_path / "in"], tmp_path / "out/grouped.csv")
    counts = {kind: value["count"] for kind, value in found.items() if isinstance(value, dict)}
    assert counts == {"exact": 2, "near": 2, "mirrored": 2, "conflicting": 2, "leaking_split": 2, "leaking_folds": 0}
    entries = list_entries(tmp_path / "out/grouped.csv")
    assert ({entry.label for entry in entries}, len(entries)) == ({"=a", "b"}, 23)
    assert len({entry.group for entry in entries}) == len({(entry.group, entry.fold) for entry in entries}) == 20
    assert ",=a" not in (tmp_path / "out/grouped.csv").read_text()
    assert main(["audit", "--data", str(tmp_path / "in"), "--output", str(tmp_path / "out/grouped.csv")]) == 2


def test_the_audit_notices_a_telling_size_and_uses_the_patient_id(tmp_path):
    for seed in range(15):
        put(tmp_path / f"in/a/{seed}.png", encoded(toy("dark", seed)[0]))
        put(tmp_path / f"in/b/{seed}.png", encoded(cv2.resize(toy("light", seed)[0], (128, 128))))
    for study, label in enumerate("ab"):
        pixels = cv2.resize(toy("notumor", study)[0], (96 + 32 * study,) * 2).astype(np.uint16)
        write_series(
            tmp_path / "in" / label, [pixels], StudyInstanceUID=f"1.2.{study}", SeriesInstanceUID=f"1.3.{study}"
        )
    found = audit([tmp_path / "in"], tmp_path / "grouped.csv")
    assert (found["accuracy_from_size"], found["accuracy_of_commonest_label"], found["groups"]) == (1, 0.5, 31)
    assert "secret" not in (tmp_path / "grouped.csv").read_text()


def test_the_audit_of_the_real_folder(real_data, tmp_path):
    found = audit([real_data / "nickparvar"], tmp_path / "grouped.csv")
    assert 900 <= found["leaking_split"]["count"] <= 1000
    with (real_data / "nickparvar.csv").open() as stream:
        known = {str(real_data / row["path"]): row["group"] for row in csv.DictReader(stream)}
    assert all(known[one] == known[other] for one, other in found["leaking_split"]["examples"])


def test_an_ablation_over_folds(classes_folder, tmp_path, capsys):
    recipe = b"""
        network = { backbone = "test_resnet", size = 64 }
        schedule.epochs = 6
        options = { tree.head.names = ["tree"], logistic.head.names = ["logistic"], broken.network.backbone = "none" }
    """
    settings = [f"--set={setting}" for setting in TINY]
    arguments = [str(put(tmp_path / "r.toml", recipe)), "--data", str(classes_folder / "boxes.csv"), "--folds", "2"]
    assert main(["ablate", *arguments, *settings, "--all-folds", "--output", str(tmp_path / "out")]) == 0
    found = json.loads((tmp_path / "out/results.json").read_text())
    assert [row["accuracy"]["count"] for row in found["variants"].values() if "error" not in row] == [144] * 3
    assert len(found["friedman"]["pairs"]) == 3
    assert len(list(tmp_path.glob("out/*/checkpoint.pt"))) == 2  # the heads share their training
    assert "broken could not run: timm has no backbone" in capsys.readouterr().out
