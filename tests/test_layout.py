import ast
import sys

import pytest

from tests.helpers import ROOT

LEAN = {"numpy", "cv2", "onnxruntime", "PIL", "google", "pydicom", "nibabel", "tqdm", *sys.stdlib_module_names}
MAY_IMPORT = {
    "models/bt_models": {*sys.stdlib_module_names},
    "runtime/bt_runtime": LEAN | {"bt_runtime", "bt_models"},
    "benchmarks/bt_bench": LEAN | {"bt_bench", "bt_runtime", "bt_models"},
}
OPTIONAL = {
    "serve": {"aiohttp", "highdicom", "prometheus_client", "pynetdicom", "tomli", "tomllib"},
    "cohort": {"distributed"},
    "engines/openvino.py": {"openvino"},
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
