import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from bt_bench import cli, models, plan
from bt_bench.models import PRECISIONS, Variant, choose_variants, provide, recipes
from bt_export.graph.untrained import made_up_head
from bt_runtime.engines import table
from tests.helpers import put
from tests.toy_model import toy_path

TINY = """
[network]
kind = "plain"
backbone = "mica"
weights = "random"
size = 32
[schedule]
epochs = 1
[head]
names = ["knn"]
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(models, "_exporter_digest", models._exporter_digest.__wrapped__)


def test_a_name_is_a_shipped_file_or_else_an_untrained_recipe():
    every = choose_variants(recipes(), PRECISIONS)
    assert len(every) == len(set(every.values())) == 6 * 4
    trained = {name for name, variant in every.items() if not variant.is_untrained_recipe}
    assert trained == {"edge", "edge-fp16", "edge-fp32", "edge-int8-symmetric", "mica", "mica-fp16"}
    assert choose_variants(["xcepfusion", "vbm-cnn-int8"], ()) == {
        "xcepfusion": Variant("xcepfusion", "fp32", True),
        "vbm-cnn-int8": Variant("vbm-cnn", "int8", True),
    }
    assert list(choose_variants(["gamma-glcm", str(toy_path())], ["fp16"])) == ["gamma-glcm-fp16"]


def test_an_untrained_file_is_made_once_and_again_when_it_is_damaged_or_out_of_date(tmp_path, monkeypatch):
    recipe = put(tmp_path / "exporter/recipes/tiny.toml", TINY.encode())
    monkeypatch.setattr(models, "_exporter", lambda: tmp_path / "exporter")
    ((name, variant),) = choose_variants(["tiny"], ()).items()
    made = provide(name, variant)
    assert (made.info.untrained, made.info.head, made.file.startswith(str(tmp_path / "cache"))) == (True, "knn", True)
    kept, exports = shutil.copy(made.file, tmp_path / "kept.onnx"), []
    assert kept.stat().st_size > 5618 * 256 * 4  # the features of a real training set

    def export(command, **_options):
        exports.append(put(tmp_path / command[-1], kept.read_bytes()))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", export)
    assert (provide(name, variant), exports) == (made, [])
    put(tmp_path / made.file, b"cut short")
    assert (provide(name, variant), len(exports)) == (made, 1)
    recipe.write_text(TINY.replace("32", "64"))
    assert (provide(name, variant).file != made.file, len(exports)) == (True, 2)


def test_made_up_classes_overlap_so_that_a_tree_grows_as_on_real_features():
    tree = made_up_head("tree", np.random.default_rng(0).random((8, 32), np.float32))
    assert tree.get_depth() == tree.max_depth
    assert tree.get_n_leaves() > 100


def test_rows_name_the_extra_that_a_plain_install_lacks(tmp_path, monkeypatch, capsys):
    put(tmp_path / "lean/sitecustomize.py", b"import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path / "lean"), *sys.path]))
    monkeypatch.setattr(table, "find_spec", lambda name: name == "onnxruntime")
    monkeypatch.setattr(
        plan, "apart", lambda task, case: {"images_per_second": 1.0} if "timing" in task else {"error": ""}
    )
    monkeypatch.setattr(cli, "_GENERATED_FILES", 1)

    def rows(*arguments):
        status = cli.main([*arguments, "--precision", "fp32", "--batch-sizes", "1,2", "--format", "json"])
        return status, json.loads(capsys.readouterr().out)["rows"]

    status, found = rows("--all", "--model", "edge", "xcepfusion")
    assert (status, [(row["model"], row["backend"], row["batch_size"], row["error"]) for row in found]) == (
        0,
        [
            ("edge-fp32", "onnxruntime", 1, None),
            ("edge-fp32", "onnxruntime", 2, None),
            ("edge-fp32", "tensorrt", None, None),
            ("edge-fp32", "openvino", None, None),
            ("xcepfusion", "any", None, None),
        ],
    )
    for row, extra in zip(found[2:], ("tensorrt", "openvino", "export"), strict=True):
        assert f"bt-edge[{extra}" in row["skipped"]
    status, (row,) = rows("--model", "xcepfusion")
    assert (status, "bt-edge[export]" in row["error"]) == (1, True)
