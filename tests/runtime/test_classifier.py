import dataclasses
import itertools
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from skimage import data

from bt_runtime import BtError, Classifier
from bt_runtime.support import usable_cores
from tests.helpers import encoded, head, put
from tests.toy_model import toy_path


def test_phantoms(classifier):
    healthy, ill = classifier.predict(head(lesion=False)), classifier.predict(head())
    assert (healthy.label, healthy.lesion) == ("notumor", None)
    assert ill.label in ("glioma", "meningioma", "pituitary", "tumor")
    assert sum(ill.probabilities.values()) == pytest.approx(1, abs=1e-4)
    assert list(ill.probabilities) == ["glioma", "meningioma", "notumor", "pituitary"]


def test_the_lesion_is_in_the_sources_coordinates(classifier):
    pixels = np.pad(head(size=512), ((300, 0), (20, 170)))
    mass = cv2.erode((pixels > 170).astype(np.uint8), np.ones((25, 25)))
    rows, columns = np.nonzero(cv2.dilate(mass, np.ones((25, 25))))
    lesion = classifier.predict(pixels).lesion
    assert lesion.peak == pytest.approx((columns.mean(), rows.mean()), abs=25)
    assert lesion.box == pytest.approx((columns.min(), rows.min(), columns.max(), rows.max()), abs=35)


@pytest.mark.parametrize(
    "pixels",
    [np.zeros((64, 64)), np.full((64, 64), 7), np.random.default_rng(0).random((300, 300)), data.camera(), data.text()],
    ids=["black", "grey", "noise", "photograph", "text"],
)
def test_what_is_not_a_brain_is_rejected(shipped, pixels):
    result = shipped.predict(pixels)
    assert (result.status, result.label, result.probabilities) == ("rejected", None, None)


def test_results_are_frozen_and_travel(classifier):
    result = classifier.predict(head())
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.label = "other"
    with pytest.raises(TypeError):
        result.probabilities["glioma"] = 1
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("pixels", [np.zeros(50), np.zeros((5, 64, 64, 3)), np.zeros((64, 64), complex)])
def test_an_unfit_array_is_an_error(classifier, pixels):
    assert classifier.predict(pixels).status == "error"


def test_closing_ends_the_threads():
    before = set(threading.enumerate())
    with Classifier(toy_path(), threads=2) as classifier:
        assert len(list(classifier.predict_many([head()] * 40))) == 40
        assert set(threading.enumerate()) > before
    assert set(threading.enumerate()) <= before
    classifier.close()
    with pytest.raises(BtError, match="closed"):
        classifier.predict(head())


FORKING = """
import os, signal, sys
from bt_runtime import Classifier
from bt_runtime.phantom import head_phantom

def answers(classifier):
    return [round(one.tumour_probability, 4) for one in classifier.predict_many([head_phantom(lesion=True)] * 20)]

def new():
    return Classifier(sys.argv[1], sys.argv[2], threads=2, mode=sys.argv[3])

classifier = new()
expected = answers(classifier)
uses = [lambda: answers(classifier), lambda: answers(new()), lambda: classifier.close() or expected, lambda: expected]
for number, work in enumerate(uses):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        sys.exit(work() != expected)
    assert (status := os.waitpid(child, 0)[1]) == 0, f"use {number} ended with {os.waitstatus_to_exitcode(status)}"
assert answers(classifier) == expected
"""


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("mode", ["throughput", "latency"])
def test_a_forked_child_answers_and_ends(backend, mode):
    done = subprocess.run([sys.executable, "-c", FORKING, toy_path(), backend, mode], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_wrong_calls(classifier, tmp_path):
    for name in "ab":
        put(tmp_path / f"{name}.png", encoded(head()))
    with pytest.raises(BtError, match="predict_many"):
        classifier.predict(tmp_path)
    with pytest.raises(TypeError, match="bytes"):
        classifier.predict(b"data")
    with pytest.raises(ValueError, match="uint8"):
        classifier.run(np.zeros((1, 160, 160), np.float32))
    with pytest.raises(ValueError, match="threads"):
        Classifier(threads=0)


def test_an_endless_stream_is_read_only_a_little_ahead(classifier):
    taken, frame = itertools.count(), head().copy()

    def frames():
        while True:
            frame[:] = head(lesion=next(taken) % 3 == 0)  # one buffer, refilled
            yield frame

    results = list(itertools.islice(classifier.predict_many(frames()), 300))
    assert [result.label != "notumor" for result in results] == [n % 3 == 0 for n in range(300)]
    assert next(taken) <= 300 + 48 * classifier.threads


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("mode", ["throughput", "latency"])
def test_one_classifier_serves_several_threads(backend, mode):
    classifier = Classifier(toy_path(), backend, mode=mode, threads=2)
    images = [head(seed, seed % 2 == 0) for seed in range(6)]
    expected = [classifier.predict(image).probabilities for image in images]

    def work(count):
        return [result.probabilities for result in classifier.predict_many(images * count)]

    with ThreadPoolExecutor(6) as pool:
        for count, found in enumerate(pool.map(work, range(12))):
            assert found == [pytest.approx(one, abs=1e-4) for one in expected * count]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 16),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_threads_follow_the_mask_and_the_quota(monkeypatch, tmp_path, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in files.items():
        put(tmp_path / name, text.encode())
    assert usable_cores(tmp_path) == cores
