from functools import cache

import pytest

from bt_export.cli.main import main
from tests.toy_model import toy_path


@pytest.fixture(scope="session")
def firmware_of(tmp_path_factory):
    """The path of a model's firmware file for series."""

    @cache
    def exported(model=None):
        output = tmp_path_factory.mktemp("firmware") / "firmware.onnx"
        assert main(["firmware", str(model or toy_path()), "--output", str(output)]) == 0
        return output

    return exported
