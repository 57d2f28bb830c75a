"""Grad-CAM++ with SmoothGrad, from the model file alone."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from bt_export.evaluation.cases import Case
from bt_export.evaluation.statistics import Bootstrap, estimate
from bt_export.evaluation.tail import Tail
from bt_runtime.engines import Outputs
from bt_runtime.model import FEATURES, PROBABILITIES, Model

SIDE = 192
_COPIES, _NOISE_LEVELS = 6, 10


class Explainer:
    """A linear head is followed exactly. Neighbours and trees have no gradient, so a fit to `sample` stands in."""

    def __init__(self, model: Model, sample: Outputs) -> None:
        graph, self.info = onnx.load_from_string(model.data), model.info
        self.is_exact = model.info.head in ("softmax", "logistic")
        if self.is_exact:
            ends = (n for n in graph.graph.node if n.name.startswith("head/") and n.op_type in ("Softmax", "Sigmoid"))
            self._tail, self._weights = Tail(graph, next(ends).input[0]), np.eye(len(model.info.classes))
        else:
            scaler, labels = StandardScaler().fit(sample[FEATURES]), sample[PROBABILITIES].argmax(axis=1)
            wanted = np.eye(len(model.info.classes))[labels]
            fitted = RidgeClassifier(alpha=len(labels) / 10).fit(scaler.transform(sample[FEATURES]), wanted)
            self._tail, self._weights = Tail(graph, FEATURES), fitted.coef_ / scaler.scale_

    def heat(self, image: NDArray[np.uint8], label: int) -> NDArray[np.float32]:
        """For one class against the mean of all, from 0 to 1, in `SIDE` pixels."""
        noise = np.random.default_rng(0).normal(0, _NOISE_LEVELS, (_COPIES, *image.shape))
        noise[0] = 0
        grids, ends = self._tail((image + noise).clip(0, 255).astype(np.uint8))
        score = (ends @ torch.tensor(self._weights[label] - self._weights.mean(axis=0)).float()).sum()
        total = np.zeros((SIDE, SIDE), np.float32)
        for grid, gradient in zip(grids, torch.autograd.grad(score, grids), strict=True):
            values, slopes = grid[0].detach(), gradient[:: len(grid) // _COPIES]  # of several views, the unmoved one
            values = values - values.amin((1, 2), keepdim=True).clamp(max=0)  # the method expects a ReLU's output
            first, second, third = ((slopes**power).mean(0) for power in (1, 2, 3))
            below = 2 * second + values.sum((1, 2), keepdim=True) * third.relu()
            weights = (second / below.clamp(min=1e-30) * first.relu()).sum((1, 2), keepdim=True)
            total += cv2.resize((weights * values).sum(0).relu().numpy(), total.shape, interpolation=cv2.INTER_CUBIC)
        return np.asarray((total - total.min()) / max(np.ptp(total), 1e-30))


def against_boxes(explainer: Explainer, cases: Sequence[Case], labels: Sequence[int]) -> dict[str, Any]:
    """How often the peak lies in the box, and what share of the heat; a box's area is what chance would score."""
    hits, shares = [], []
    for case, label in zip(tqdm(cases, "explaining", disable=None, leave=False), labels, strict=True):
        heat, box = explainer.heat(case.model_input(explainer.info), label), case.fitted(SIDE)[1]
        x0, y0, x1, y1 = np.multiply(box or (), SIDE).round().clip(0, SIDE).astype(int)
        y, x = np.unravel_index(heat.argmax(), heat.shape)
        hits.append(x0 <= x < x1 and y0 <= y < y1)
        shares.append((heat[y0:y1, x0:x1].sum() / max(heat.sum(), 1e-30), (x1 - x0) * (y1 - y0) / SIDE**2, 1))
    bootstrap = Bootstrap(np.array([case.group for case in cases]))
    heat_sums, areas, counts = bootstrap.sums(np.array(shares)).T
    peak = bootstrap.share(np.array(hits))
    return {"peak_in_box": peak, "heat_in_box": estimate(heat_sums / counts), "box_area": estimate(areas / counts)}
