import pytest

from bt_export.recipes.tables import load_recipe
from bt_export.training.run import Plan, Run
from bt_export.training.trainer import train
from tests.export.toys import TINY, write_classes


@pytest.fixture(scope="session")
def classes_folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("classes"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, classes_folder):
    plan = Plan(recipe=load_recipe("edge", [*TINY, "schedule.epochs=25"]), data=(classes_folder / "boxes.csv",))
    run = Run.start(tmp_path_factory.mktemp("run"), plan)
    train(run, "cpu")
    return run
