import ast
import inspect
import sys
from importlib import import_module
from typing import get_origin

import pytest

from tests.helpers import ROOT

LEAN = {"numpy", "cv2", "onnxruntime", "PIL", "google", "pydicom", "nibabel", "nrrd", "isal", "deflate", "tqdm"}
LEAN |= sys.stdlib_module_names
MAY_IMPORT = {
    "models/bt_models": {*sys.stdlib_module_names},
    "runtime/bt_runtime": LEAN | {"bt_runtime", "bt_models"},
    "benchmarks/bt_bench": LEAN | {"bt_bench", "bt_runtime", "bt_models"},
}
OPTIONAL = {
    "serve": {"aiohttp", "highdicom", "prometheus_client", "pynetdicom", "tomli", "tomllib"},
    "cohort": {"distributed"},
    "engines/openvino.py": {"openvino"},
    "model/series_part.py": {"onnx"},
    "peers": {"bt_export", "openvino", "pywt", "skimage", "sklearn", "threadpoolctl", "torch"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_the_lean_packages_import_nothing_else(package):
    for path in (ROOT / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        allowed = MAY_IMPORT[package] | OPTIONAL.get(path.relative_to(ROOT / package).as_posix(), set())
        allowed |= OPTIONAL.get(path.parent.name, set())
        assert {name.partition(".")[0] for name in names} <= allowed, path


STAGES = ("cli", "decision", "engines", "model", "preprocess", "scans", "support")
PUBLIC = ["bt_runtime", *(f"bt_runtime.{name}" for name in (*STAGES, "errors", "filters", "fit", "phantom"))]


@pytest.mark.parametrize("folder", ["export", "benchmarks", "devices"])
def test_other_packages_use_only_the_runtimes_public_names(folder):
    for path in set((ROOT / folder).rglob("*.py")) - {ROOT / "benchmarks/month.py"}:  # it sets the service's clock
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bt_runtime"):
                assert node.module in PUBLIC, path
                names = {alias.name for alias in node.names} - {"__version__"}
                assert names <= set(getattr(import_module(node.module), "__all__", names)), path


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_class_and_function_is_documented(name):
    module = import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name and key[0] != "_"]
    values = [getattr(module, key) for key in getattr(module, "__all__", own)]
    values = [one for one in values if not get_origin(one)]  # Python 3.10 takes a type alias for a class
    sources = [inspect.getsource(one) for one in values if inspect.isfunction(one) or inspect.isclass(one)]
    definitions = [ast.parse(source).body[0] for source in sources]
    assert definitions
    assert [one.name for one in definitions if not ast.get_docstring(one)] == []
