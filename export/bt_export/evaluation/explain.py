"""Where a model looked: its own mask, or else Grad-CAM++ with SmoothGrad from the model file alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from bt_export.errors import ExportError
from bt_export.evaluation import charts
from bt_export.evaluation.outcomes import Outcome
from bt_export.evaluation.slices import PICTURE_SIDE, Square
from bt_export.evaluation.statistics import Bootstrap
from bt_export.evaluation.tail import Tail
from bt_runtime import Classifier
from bt_runtime.engines import Outputs
from bt_runtime.model import FEATURES, PROBABILITIES, TUMOUR_MAP, Model

_COPIES, _NOISE_LEVELS = 6, 10
_EXAMPLES = 6

Heat = Callable[[NDArray[np.uint8], int], NDArray[np.float32]]  # from a model's input and a class


class Explainer:
    """A linear head is followed exactly. Neighbours and trees have no gradient, so a fit to `sample` stands in."""

    def __init__(self, model: Model, sample: Outputs) -> None:
        graph, self.info = onnx.load_from_string(model.data), model.info
        self.is_exact = model.info.head in ("softmax", "logistic")
        if self.is_exact:
            ends = (n for n in graph.graph.node if n.name.startswith("head/") and n.op_type in ("Softmax", "Sigmoid"))
            if (end := next(ends, None)) is None:
                raise ExportError("its head was not written by bt-export")
            self._tail, self._weights = Tail(graph, end.input[0]), np.eye(len(model.info.classes))
        else:
            scaler, labels = StandardScaler().fit(sample[FEATURES]), sample[PROBABILITIES].argmax(axis=1)
            wanted = np.eye(len(model.info.classes))[labels]
            fitted = RidgeClassifier(alpha=len(labels) / 10).fit(scaler.transform(sample[FEATURES]), wanted)
            self._tail, self._weights = Tail(graph, FEATURES), fitted.coef_ / scaler.scale_

    def heat(self, image: NDArray[np.uint8], label: int) -> NDArray[np.float32]:
        """For one class against the mean of all, from 0 to 1, in `PICTURE_SIDE` pixels."""
        noise = np.random.default_rng(0).normal(0, _NOISE_LEVELS, (_COPIES, *image.shape))
        noise[0] = 0
        grids, ends = self._tail((image + noise).clip(0, 255).astype(np.uint8))
        score = (ends @ torch.tensor(self._weights[label] - self._weights.mean(axis=0)).float()).sum()
        total = np.zeros((PICTURE_SIDE, PICTURE_SIDE), np.float32)
        for grid, gradient in zip(grids, torch.autograd.grad(score, grids), strict=True):
            values, slopes = grid[0].detach(), gradient[:: len(grid) // _COPIES]  # of several views, the unmoved one
            values = values - values.amin((1, 2), keepdim=True).clamp(max=0)  # the method expects a ReLU's output
            first, second, third = ((slopes**power).mean(0) for power in (1, 2, 3))
            below = 2 * second + values.sum((1, 2), keepdim=True) * third.relu()
            weights = (second / below.clamp(min=1e-30) * first.relu()).sum((1, 2), keepdim=True)
            total += cv2.resize((weights * values).sum(0).relu().numpy(), total.shape, interpolation=cv2.INTER_CUBIC)
        return np.asarray((total - total.min()) / max(np.ptp(total), 1e-30))


def explained(
    model: Model, classifier: Classifier, sample: Outputs, shown: Sequence[tuple[Outcome, Square]]
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """The scores on those with a box, and the first few as pictures with their classes."""
    heat_of: Heat = partial(_mask, classifier)
    record: dict[str, Any] = {"method": "mask", "exact": True}
    if not model.info.has_mask:
        try:
            explainer = Explainer(model, sample)
        except ExportError as error:
            return {"missing": str(error)}, []
        heat_of, record = explainer.heat, {"method": "grad-cam++", "exact": explainer.is_exact}

    pictures: list[tuple[str, str]] = []
    patients, scores = [], []
    for outcome, square in tqdm(shown, "explaining", disable=None, leave=False):
        if square.box is None and len(pictures) == _EXAMPLES:
            continue
        label = _true_class(outcome)
        heat = heat_of(square.model_input(model.info), label)
        if len(pictures) < _EXAMPLES:
            pictures.append((charts.picture(square, heat), model.info.classes[label]))
        if square.box:
            patients.append(outcome.patient)
            scores.append(_against_box(heat, square.box))
    if scores:
        bootstrap = Bootstrap(np.array(patients))
        hits, shares, areas = np.array(scores).T
        record["peak_in_box"] = bootstrap.share(hits == 1)
        record["heat_in_box"] = bootstrap.mean(shares).estimate()
        record["box_area"] = bootstrap.mean(areas).estimate()
    return record, pictures


def _mask(classifier: Classifier, image: NDArray[np.uint8], _label: int) -> NDArray[np.float32]:
    """The answer is made from the mask, so no other map explains it better."""
    values = classifier.run(image[None])[TUMOUR_MAP][0]
    return np.asarray(cv2.resize(values, (PICTURE_SIDE, PICTURE_SIDE)).clip(0, 1), np.float32)


def _true_class(outcome: Outcome) -> int:
    """The likeliest of those that its label allows."""
    probabilities = list((outcome.result.probabilities or dict.fromkeys(outcome.info.classes, 0.0)).values())
    return int(np.where(outcome.allowed, probabilities, -1).argmax())


def _against_box(heat: NDArray[np.float32], box: Sequence[float]) -> tuple[bool, float, float]:
    """Whether the peak lies in the box, the share of the heat that does, and the box's area, which chance scores."""
    x0, y0, x1, y1 = np.multiply(box, PICTURE_SIDE).round().clip(0, PICTURE_SIDE).astype(int)
    y, x = np.unravel_index(heat.argmax(), heat.shape)
    inside = heat[y0:y1, x0:x1]
    return bool(x0 <= x < x1 and y0 <= y < y1), inside.sum() / max(heat.sum(), 1e-30), inside.size / heat.size
