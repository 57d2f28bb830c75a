import csv
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

from bt_export.cli.main import main
from bt_export.steps.fit import Fit
from bt_runtime import Classifier
from bt_runtime.fit import fit
from tests.helpers import ROOT, deep, head, put


@pytest.mark.parametrize(
    ("shape", "aspect"), [((256, 256), 1), ((192, 320), 1.6), ((320, 200), 0.7), ((64, 48), 1), ((1024, 900), 1)]
)
def test_the_graphs_fit_is_the_hosts(shape, aspect):
    rng = np.random.default_rng(0)
    plain = cv2.resize(deep(head()), shape[::-1])
    spiked = plain.copy()
    spiked.flat[rng.integers(plain.size, size=5)] = 65535
    step = Fit(shape, 160, aspect)
    for frame in (
        plain,
        spiked,
        plain.astype(np.int16) - 1000,
        np.roll(plain, shape[1] // 9, 1),
        plain / np.float32(999),
    ):
        found, is_blank = step(torch.from_numpy(frame))
        error = abs(found[0].numpy().astype(int) - fit(frame, 160, aspect)[0])
        assert (error.max() <= 1, error.mean() < 0.02, bool(is_blank)) == (True, True, False)
    assert step(torch.zeros(shape))[1]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not os.environ.get("BT_ORT"):
        assert not os.environ.get("CI"), "CI must compile the C example"
        pytest.skip("set BT_ORT to a prefix that holds onnxruntime's headers and library")
    output = tmp_path_factory.mktemp("c") / "classify"
    subprocess.run(["make", "-C", ROOT / "devices/c", f"ORT={os.environ['BT_ORT']}", f"OUTPUT={output}"], check=True)
    return output


@pytest.fixture(scope="module")
def frames():
    found = [deep(head(seed, seed % 2 == 0, 512)) for seed in range(4)]
    if data := os.environ.get("BT_DATA"):
        with open(f"{data}/nickparvar.csv") as stream:
            paths = [row["path"] for row in csv.DictReader(stream) if row["fold"] == "1"][::12]
        found += [deep(image) for path in paths if (image := cv2.imread(f"{data}/{path}", 0)).shape == (512, 512)]
    return [
        *found,
        np.zeros((512, 512), np.uint16),
        np.random.default_rng(0).integers(4096, size=(512, 512), dtype=np.uint16),
    ]


@pytest.mark.parametrize(("model", "tolerance"), [("edge-fp32", 0.005), ("edge", 0.2)])
def test_the_c_program_gives_pythons_answers(program, frames, tmp_path, model, tolerance):
    """In INT8, one grey level can move a doubtful slice's probabilities; there the labels of `ok` answers must hold."""
    assert main(["firmware", model, "--matrix", "512x512", "--output", str(tmp_path / "m.onnx")]) == 0
    paths = [put(tmp_path / f"{number}.raw", frame.tobytes()) for number, frame in enumerate(frames)]
    done = subprocess.run([program, tmp_path / "m.onnx", *paths], capture_output=True, text=True, check=True)
    rows, results = (
        [line.split("\t") for line in done.stdout.splitlines()],
        list(Classifier(model).predict_many(frames)),
    )
    assert np.mean([row[0] == result.status for row, result in zip(rows, results, strict=True)]) > 1 - tolerance
    assert rows[-2:] == [["rejected"]] * 2
    classifier = Classifier(model)
    for (_, label, *probabilities), result, frame in zip(rows[:-2], results, frames, strict=False):
        assert list(map(float, probabilities)) == pytest.approx(list(result.probabilities.values()), abs=tolerance)
        if label != result.label and result.status != "uncertain":
            # A type is named in one sequence only, so a tie of two sequences can give or take it.
            sequences = classifier.run(fit(frame, classifier.info.input_size)[0][None])["sequence_probabilities"][0]
            assert np.ptp(np.sort(sequences)[-2:]) < tolerance
            assert {label, result.label} == {"tumor", max(result.probabilities, key=result.probabilities.get)}

    short = subprocess.run(
        [program, tmp_path / "m.onnx", put(tmp_path / "short", b"12")], capture_output=True, text=True
    )
    assert (short.returncode, "not one frame" in short.stderr) == (2, True)
    paths[1].replace(tmp_path / "m.onnx.raw")
    assert (
        "the self-test: failed" in subprocess.run([program, tmp_path / "m.onnx"], capture_output=True, text=True).stderr
    )


def test_the_python_path_needs_no_threads_files_or_home():
    """The manual's example, on a read-only root."""
    code = (ROOT / "docs/firmware.md").read_text().split("```python\n")[1].partition("```")[0]
    watching = """
import sys
touched = []
sys.addaudithook(lambda event, _: event == "open" and touched.append(event))
assert [classifier.predict(frame).label for _ in range(50)] == [result.label] * 50
assert (touched, len(os.listdir("/proc/self/task")), os.access("/", os.W_OK)) == ([], 1, False)
"""
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -o remount,bind,ro / && exec "$@"', "-"]
    if subprocess.run([*mounting, "true"]).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount in a namespace"
        pytest.skip("needs mount namespaces")
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    done = subprocess.run(
        [*mounting, sys.executable, "-c", code + watching], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
