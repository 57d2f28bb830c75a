import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bt_runtime import Classifier
from tests.toy_model import toy_path

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _no_saved_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def classifier():
    """The toy that was fitted on series, as the default model is."""
    return Classifier(toy_path(), "onnxruntime")


@pytest.fixture(scope="session")
def slice_classifier():
    """The toy that goes slice by slice, as models of formats 1 and 2 and the papers' recipes do."""
    return Classifier(toy_path(by_series=False), "onnxruntime")


@pytest.fixture(scope="session")
def shipped():
    """The default model, for tests of its weights."""
    return Classifier(backend="onnxruntime")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("BT_DATA"):
        pytest.skip("set BT_DATA to the folder of the real data")
    return Path(os.environ["BT_DATA"]).resolve()
