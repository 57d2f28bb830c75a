import ast
import inspect
import sys
from functools import cache
from importlib import import_module
from typing import get_origin

import pytest

from tests.helpers import ROOT

LEAN = {"numpy", "cv2", "onnxruntime", "PIL", "google", "pydicom", "nibabel", "nrrd", "isal", "deflate", "tqdm"}
LEAN |= sys.stdlib_module_names
TRAINING = {"jinja2", "joblib", "matplotlib", "onnx", "onnx_ir", "pydantic", "safetensors", "scipy", "skimage"}
TRAINING |= {"skl2onnx", "sklearn", "threadpoolctl", "timm", "tomli", "tomllib", "torch", "torchvision", "umap"}
MAY_IMPORT = {
    "models/bt_models": {*sys.stdlib_module_names},
    "runtime/bt_runtime": LEAN | {"bt_runtime", "bt_models"},
    "export/bt_export": LEAN | TRAINING | {"bt_export", "bt_runtime", "bt_models"},
    "benchmarks/bt_bench": LEAN | {"bt_bench", "bt_runtime", "bt_models"},
}
OPTIONAL = {
    "serve": {"aiohttp", "highdicom", "prometheus_client", "pynetdicom", "tomli", "tomllib"},
    "cohort": {"distributed"},
    "engines/openvino.py": {"openvino"},
    "model/series_part.py": {"onnx"},
    "peers": {"bt_export", "openvino", "pywt", "skimage", "sklearn", "threadpoolctl", "torch"},
}


# The ways in, each with the only other parts of its package that may import it.
WAYS_IN = {
    "runtime/bt_runtime": {"cli": {"__main__", "cohort", "serve"}, "cohort": {"cli"}, "serve": {"cli"}},
    "export/bt_export": {"cli": {"__main__"}, "adapt": {"cli"}, "evaluation": {"adapt", "cli"}},
    "benchmarks/bt_bench": {"cli": {"__main__"}},
}
ROOT_MODULES = {
    "runtime/bt_runtime": {"classifier", "errors", "filters", "fit", "phantom", "reasons"},
    "export/bt_export": {"errors", "fuse"},
}


@cache
def modules(package):
    """Each parsed, by its path within the package."""
    return {path.relative_to(ROOT / package): ast.parse(path.read_text()) for path in (ROOT / package).rglob("*.py")}


def imported(tree):
    """The dotted names, each as a list of its parts."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
            yield from (start + alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_its_install_brings(package):
    for path, tree in modules(package).items():
        allowed = MAY_IMPORT[package] | OPTIONAL.get(path.as_posix(), set()) | OPTIONAL.get(path.parent.name, set())
        assert {name[0] for name in imported(tree)} <= allowed, path


@pytest.mark.parametrize("package", WAYS_IN)
def test_no_stage_depends_on_a_way_in(package):
    for path, tree in modules(package).items():
        own = path.parts[0].removesuffix(".py")
        used = {name[1] for name in imported(tree) if name[0] == package.partition("/")[2] and len(name) > 1}
        assert [way for way, users in WAYS_IN[package].items() if way in used and own not in {way, *users}] == [], path


@pytest.mark.parametrize("package", ROOT_MODULES)
def test_the_root_of_a_large_package_holds_only_its_public_names(package):
    assert {path.stem for path in (ROOT / package).glob("[!_]*.py")} == ROOT_MODULES[package]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_every_module_says_what_its_job_is(package):
    assert [path for path, tree in modules(package).items() if not ast.get_docstring(tree)] == []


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


@pytest.mark.parametrize("name", [*PUBLIC, "bt_export.fuse"])
def test_every_public_class_and_function_is_documented(name):
    module = import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name and key[0] != "_"]
    values = [getattr(module, key) for key in getattr(module, "__all__", own)]
    values = [one for one in values if not get_origin(one)]  # Python 3.10 takes a type alias for a class
    sources = [inspect.getsource(one) for one in values if inspect.isfunction(one) or inspect.isclass(one)]
    definitions = [ast.parse(source).body[0] for source in sources]
    assert definitions
    assert [one.name for one in definitions if not ast.get_docstring(one)] == []
