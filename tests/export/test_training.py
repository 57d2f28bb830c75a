import subprocess

import numpy as np
import pytest
import torch

from bt_export.errors import RecipeError, RunError
from bt_export.networks import new_network
from bt_export.recipes.tables import Augmentation, load_recipe
from bt_export.training import schedule
from bt_export.training.augment import effects, lesions
from bt_export.training.augment.marks import box_marks, box_of
from bt_export.training.loss import label_loss
from bt_export.training.run import Plan, Run
from bt_export.training.trainer import train
from tests.export.toys import TINY, toy
from tests.helpers import command, put, run


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt")


def test_it_learns(trained):
    history = checkpoint(trained.folder)["history"]
    assert history[-1]["validation_accuracy"] > 0.9
    assert history[-1]["training_loss"] < history[0]["training_loss"] / 2


def test_a_killed_run_resumes_to_the_same_weights(classes_folder, tmp_path):
    settings = [word for setting in TINY for word in ("--set", setting)]
    arguments = ["train", "edge", "--data", classes_folder, "--epochs", 6, "--device", "cpu", *settings, "--output"]
    with subprocess.Popen(
        command("bt-export", *arguments, tmp_path / "a"), stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 1/6"))
        process.kill()
    unfinished = Run.open(tmp_path / "a")
    with pytest.raises(RunError, match="unfinished"):
        unfinished.trained_network(unfinished.load_data())
    assert "resuming after epoch" in run("bt-export", *arguments, tmp_path / "a").stderr
    assert run("bt-export", *arguments, tmp_path / "b").returncode == 0
    resumed, unbroken = (checkpoint(tmp_path / name)["averaged"] for name in "ab")
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


def test_another_plan_does_not_overwrite_a_run(trained):
    with pytest.raises(RunError, match="other settings"):
        Run.start(trained.folder, trained.plan.model_copy(update={"seed": 1}))
    assert Run.open(trained.folder).plan == trained.plan


def test_changed_data_is_noticed(trained):
    data = trained.load_data()
    data.training.allowed[0] = ~data.training.allowed[0]
    with pytest.raises(RunError, match="data has changed"):
        trained.trained_network(data)


def test_a_student_learns_its_teachers_features(trained, tmp_path):
    recipe = load_recipe("edge", [*TINY, "schedule.epochs=8"])
    student = Run.start(tmp_path / "a", Plan(recipe=recipe, data=trained.plan.data, teacher=trained.folder))
    train(student, "cpu")
    data = trained.load_data()
    images = torch.from_numpy(data.validation.images)
    ours, theirs = (one.trained_network(data)(images).lesions.cells.detach().flatten() for one in (student, trained))
    assert np.corrcoef(ours, theirs)[0, 1] > 0.6
    with pytest.raises(RunError, match="teacher needs"):
        train(Run.start(tmp_path / "b", student.plan.model_copy(update={"seed": 1})), "cpu")


def test_a_partial_label_is_content_with_any_of_its_classes():
    logits = torch.tensor([[9.0, 0, 0], [0, 9, 0], [0, 0, 9]])
    losses = label_loss(logits, torch.tensor([[True, True, False]] * 3))
    assert losses.tolist() == pytest.approx([0, 0, 9 - np.log(2)], abs=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_marks_follow_moves_and_pastes(seed):
    rng, (donor, box) = np.random.default_rng(seed), toy("light", seed)
    donor, host = donor / np.float32(255), toy("notumor", seed)[0] / np.float32(255)
    settings = Augmentation(rotation_degrees=40, zoom=0.3, mirror=True)
    marks = box_marks(np.array(box), 96)
    moved, pasted = (
        effects.move(rng, donor, marks, 64, settings),
        lesions.paste(rng, host, donor, marks, False, False, 0.07),
    )
    for image, its_marks in (moved, pasted, effects.bend(rng, donor, marks)):
        where = box_of(its_marks)
        x, y = ((where[:2] + where[2:]) / 2 * len(image)).astype(int)
        assert image[y - 2 : y + 3, x - 2 : x + 3].min() > 0.8


def test_quarter_turns_show_a_picture_in_every_direction():
    rng, image = np.random.default_rng(0), toy("light", 0)[0] / np.float32(255)
    turns = [np.rot90(image, count) for count in range(4)]
    moved = (effects.move(rng, image, np.zeros(1), 96, Augmentation(quarter_turns=0.7))[0] for _ in range(30))
    assert {[np.allclose(one, turn, atol=0.01) for turn in turns].index(True) for one in moved} == {0, 1, 2, 3}


def test_painting_out_removes_the_lesion_and_its_control_does_not():
    image = toy("notumor", 0)[0] / np.float32(255)
    image[42:54, 20:32] = 1
    box, rng = np.array([20, 42, 32, 54]) / 96, np.random.default_rng(0)
    assert lesions.paint_out(rng, image, box, elsewhere=False)[42:54, 20:32].max() < 0.7
    controls = [lesions.paint_out(rng, image, box, elsewhere=True) for _ in range(20)]
    assert {bool(control[45:51, 23:29].min() > 0.9) for control in controls if control is not None} == {True}


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("nothing", [], "one of: edge"),
        ("edge", ["schedule.epocs=3"], "schedule.epocs"),
        ("edge", ["network.size=100"], "multiple of 32"),
        ("edge", ["epochs"], "TABLE.KEY=VALUE"),
        ("edge", ["network.dense=64"], "dense needs kind = 'plain'"),
        ("mica", ["enhancement.steps=amplify,blur"], "enhancement.steps.1"),
        ("vbm-cnn", ["schedule.start_scale=0.5"], "a plain network that pools"),
    ],
)
def test_bad_recipes(name, settings, said):
    with pytest.raises(RecipeError, match=said):
        load_recipe(name, settings)


def test_a_users_recipe(tmp_path):
    path = put(tmp_path / "mine.toml", b'[network]\nbackbone = "resnet18"\nsize = 96\n[schedule]\nepochs = 2\n')
    assert (load_recipe(str(path)).name, load_recipe(str(path)).network.size) == ("mine", 96)


def test_missing_weights_are_never_a_random_start(tmp_path):
    missing = load_recipe("edge", [f"network.weights={tmp_path}/none.safetensors"])
    for recipe in (missing, load_recipe("gamma-glcm", options=["nasnet-748"])):
        with pytest.raises(RecipeError, match=r"network\.weights=FILE"):
            new_network(recipe, 3, None, load_weights=True)


def test_a_plateau_lowers_the_rate_and_then_ends_the_run():
    settings = load_recipe("mica").schedule
    history = [{"validation_loss": loss} for loss in [3, 2, 1] + [1.5] * 15]
    rates = [schedule.learning_rate(settings, 0.5, history[:count]) for count in (9, 10, 16, 17)]
    assert rates == [1e-4, 5e-5, 5e-5, 2.5e-5]
    assert [schedule.is_finished(settings, history[:count]) for count in (17, 18)] == [False, True]


def test_stopping_early_keeps_the_best_epoch(classes_folder, tmp_path):
    settings = ["network.size=32", "schedule.stop_epochs=2", "schedule.learning_rate=0.05"]
    run = Run.start(tmp_path, Plan(recipe=load_recipe("mica", settings), data=(classes_folder,)))
    train(run, "cpu")
    data, losses = run.load_data(), [epoch["validation_loss"] for epoch in checkpoint(tmp_path)["history"]]
    network = run.trained_network(data)
    logits = network.last(network(torch.from_numpy(data.validation.images)).features)
    assert np.argmin(losses) == len(losses) - 3
    assert label_loss(logits, torch.from_numpy(data.validation.allowed)).mean().item() == pytest.approx(
        min(losses), abs=1e-4
    )
