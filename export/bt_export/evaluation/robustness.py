"""Scores under graded damage, which is done to the source slice before the runtime sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft
from skimage import data as photographs
from tqdm import tqdm

from bt_export.evaluation.metrics import Answers, overall
from bt_export.evaluation.sample import SIDE, Sampled
from bt_export.evaluation.statistics import Bootstrap
from bt_export.training.augment.effects import Image, compressed, rician, smooth_noise
from bt_runtime import Classifier

# Training sees only generated outliers, so all of scikit-image's pictures are of kinds that a model has not seen.
_NOT_MR = (
    "astronaut brick camera cell checkerboard chelsea clock coffee coins colorwheel grass gravel horse "
    "hubble_deep_field immunohistochemistry logo microaneurysms moon page retina rocket text"
)
_SPIKES, _MOVED = 5, 0.02


def _moved(rng: Generator, image: Image, pixels: float) -> Image:
    """The head jumps now and then while the outer lines of k-space are read, which leaves ghosts and ringing."""
    lines, frequencies = fft.fft2(image), fft.fftfreq(SIDE)
    shifts = np.repeat(rng.normal(0, pixels, (32, 2)), SIDE // 32, axis=0) * (abs(frequencies) > 1 / 32)[:, None]
    phase = (-2 * np.pi * (shifts[:, :1] * frequencies + shifts[:, 1:] * frequencies[:, None])).astype(np.float32)
    return np.asarray(abs(fft.ifft2(lines * (np.cos(phase) + 1j * np.sin(phase)))))


# For each: what its level means, the levels, and the damage.
DAMAGES: dict[str, tuple[str, tuple[float, ...], Callable[[Generator, Image, float], Image]]] = {
    "Rician noise": ("deviation, of white", (0.03, 0.06, 0.12), rician),
    "bias field": (
        "deviation of the log gain",
        (0.15, 0.3, 0.5),
        lambda rng, x, v: x * np.exp(v * smooth_noise(rng, SIDE, 3)),
    ),
    "motion": ("deviation in pixels", (0.5, 1.5, 4), _moved),
    "blur": ("sigma in pixels", (1, 2, 3), lambda _, x, v: cv2.GaussianBlur(x, (0, 0), v)),
    "JPEG": ("quality", (40, 15, 5), lambda _, x, v: compressed((x * 255).astype(np.uint8), int(v))),
}


def robustness(
    sample: Sequence[Sampled], classifiers: Sequence[Classifier], allowed: Sequence[NDArray[np.bool_]]
) -> list[list[dict[str, Any]]]:
    """For each model, a row for the undamaged slices, and one for each damage and level."""
    clean = [one.alone.grey / np.float32(255) for one in sample]
    bootstrap = Bootstrap(np.array([one.case.patient for one in sample]))
    conditions = [("none", 0.0), *((name, level) for name, (_, levels, _) in DAMAGES.items() for level in levels)]
    tables: list[list[dict[str, Any]]] = [[] for _ in classifiers]
    for name, level in tqdm(conditions, "robustness", disable=None, leave=False):
        rng = np.random.default_rng(0)
        images = [DAMAGES[name][2](rng, image, level) for image in clean] if level else clean
        for table, classifier, labels in zip(tables, classifiers, allowed, strict=True):
            answers = Answers.of(classifier.info, list(classifier.predict_many(images)), labels)
            table.append({"damage": name, "level": level} | overall(answers, bootstrap))
    return tables


def moved_by_spikes(sample: Sequence[Sampled], classifier: Classifier) -> dict[str, Any]:
    """The share of slices in which a probability moves over 0.02 when five pixels are made very bright."""
    rng, moved = np.random.default_rng(0), []
    for one in sample:
        clean = one.alone.grey.astype(np.uint16) * 16
        spiked = clean.copy()
        spiked.flat[rng.integers(spiked.size, size=_SPIKES)] = np.iinfo(np.uint16).max
        before, after = (result.probabilities or {} for result in classifier.predict_many([clean, spiked]))
        moved.append(any(abs(before.get(name, 0) - after.get(name, 0)) > _MOVED for name in classifier.info.classes))
    return Bootstrap(np.array([one.case.patient for one in sample])).share(np.array(moved))


def on_photographs(classifier: Classifier) -> dict[str, Any]:
    """The shares answered `ok` and `rejected` among pictures that are not MR: each whole, and its four quarters."""
    names, statuses = [], []
    for name in _NOT_MR.split():
        whole = getattr(photographs, name)()
        whole = whole * np.uint8(255) if whole.dtype == bool else whole
        quarters = [part for half in np.array_split(whole, 2) for part in np.array_split(half, 2, axis=1)]
        for result in classifier.predict_many([whole, *quarters]):
            names.append(name)
            statuses.append(result.status)
    bootstrap = Bootstrap(np.array(names))
    return {status: bootstrap.share(np.array(statuses) == status) for status in ("ok", "rejected")}
