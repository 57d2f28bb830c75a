"""How far an enhancement moves a slice from the original, beside the usual histogram methods."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from skimage.metrics import mean_squared_error, structural_similarity

from bt_export.errors import RecipeError
from bt_export.evaluation.sample import SIDE, Sampled
from bt_export.networks.base import enhancement_steps
from bt_export.recipes.tables import Enhancement, Network
from bt_runtime.filters import filtered
from bt_runtime.model import ModelInfo

Method = Callable[[NDArray[Any]], NDArray[Any]]


def fidelity(sample: Sequence[Sampled], models: dict[str, ModelInfo]) -> list[dict[str, Any]]:
    """In grey levels from 0 to 255. PSNR is that of the mean squared error."""
    methods: dict[str, Method] = {
        "histogram equalisation": cv2.equalizeHist,
        "AHE": cv2.createCLAHE(clipLimit=0).apply,
        "CLAHE": cv2.createCLAHE(clipLimit=2).apply,
    }
    rows: list[dict[str, Any]] = []
    for name, info in models.items():
        settings = Enhancement(**info.provenance.get("recipe", {}).get("enhancement", {}))
        try:
            if settings.steps or settings.filters:
                steps = enhancement_steps(settings, Network(backbone="", size=SIDE))
                methods[f"the enhancement of {name}"] = partial(_enhanced, settings, steps)
        except RecipeError:
            rows.append({"method": f"the enhancement of {name}: its denoiser's file is not here"})
    images = [one.alone.grey for one in sample]
    for name, method in methods.items():
        pairs = [(image.astype(float), method(image).astype(float)) for image in images]
        mse = float(np.mean([mean_squared_error(*pair) for pair in pairs]))
        ssim = float(np.mean([structural_similarity(*pair, data_range=255) for pair in pairs]))
        rows.append(
            {"method": name, "mse": mse, "psnr_db": float(10 * np.log10(255**2 / mse)) if mse else None, "ssim": ssim}
        )
    return rows


@torch.no_grad()
def _enhanced(settings: Enhancement, steps: torch.nn.Module, image: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(steps(torch.from_numpy(filtered(image, settings.filters, None))[None, None] / 255)[0, 0] * 255)
