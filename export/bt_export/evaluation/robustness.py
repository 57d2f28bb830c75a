"""Scores under graded damage, which is done to the source slice before the runtime sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft
from tqdm import tqdm

from bt_export.evaluation.cases import Case
from bt_export.evaluation.metrics import Answers, overall
from bt_export.evaluation.statistics import Bootstrap
from bt_export.training.augment.effects import Image, compressed, rician, smooth_noise
from bt_runtime import Classifier

SIDE = 256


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
    cases: Sequence[Case], classifiers: Sequence[Classifier], allowed: Sequence[NDArray[np.bool_]]
) -> list[list[dict[str, Any]]]:
    """For each model, a row for the undamaged slices, and one for each damage and level."""
    clean = [case.fitted(SIDE)[0] / np.float32(255) for case in cases]
    bootstrap = Bootstrap(np.array([case.group for case in cases]))
    conditions = [("none", 0.0), *((name, level) for name, (_, levels, _) in DAMAGES.items() for level in levels)]
    tables: list[list[dict[str, Any]]] = [[] for _ in classifiers]
    for name, level in tqdm(conditions, "robustness", disable=None, leave=False):
        rng = np.random.default_rng(0)
        images = [DAMAGES[name][2](rng, image, level) for image in clean] if level else clean
        for table, classifier, labels in zip(tables, classifiers, allowed, strict=True):
            answers = Answers.of(classifier.info, list(classifier.predict_many(images)), labels)
            table.append({"damage": name, "level": level} | overall(answers, bootstrap))
    return tables
