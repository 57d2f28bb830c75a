"""A plain install, outside the checkout, runs without the training side."""

import shutil
import subprocess
import sys

import pytest
from pydicom import uid

from tests.helpers import ROOT, json_lines, stack, write_series
from tests.runtime.test_dicom import compress


def check(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def lean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lean")
    check(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def from_a_wheel(folder):
    check(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source archive
    return next(folder.glob("*.whl"))


def from_git(folder):
    """The working tree, so that the test also holds before a commit."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "dist", "demo"))
    check("git", "init", cwd=folder)
    check("git", "add", ".", cwd=folder)
    check("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "all", cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_a_plain_install(shipped, lean, tmp_path, source):
    check(lean / "pip", "uninstall", "--yes", "bt-edge")
    check(lean / "pip", "install", "--no-compile", source(tmp_path / "source"))
    packages = {line.partition("==")[0].lower() for line in check(lean / "pip", "list", "--format=freeze").split()}
    assert not packages & {"torch", "scikit-learn", "onnx", "openvino", "scipy"}

    syntaxes = [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless]
    for path, syntax in zip(sorted(write_series(tmp_path / "scan", stack(".TT.")).iterdir()), syntaxes, strict=True):
        compress(path, syntax)
    (result,) = json_lines(check(lean / "bt", "predict", "scan", "--format", "jsonl", cwd=tmp_path))
    plain = shipped.predict(write_series(tmp_path / "plain", stack(".TT.")))
    for one, expected in zip(result["slices"], plain.slices, strict=True):
        assert one["probabilities"] == pytest.approx(expected.probabilities, abs=0.02)
    assert "images/s" in check(
        lean / "bt-bench", "--batch-sizes", 1, "--seconds", 0.01, "--data", ROOT / "docs", cwd=tmp_path
    )
    for name, *arguments in (
        ("bt-export", "train", "edge", "--data", "."),
        ("bt", "predict", ".", "--backend", "openvino"),
    ):
        done = subprocess.run([lean / name, *arguments], capture_output=True, text=True, cwd=tmp_path)
        assert (done.returncode, done.stderr.count("\n"), "pip install 'bt-edge[" in done.stderr) == (2, 1, True)
