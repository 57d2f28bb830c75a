"""Give a model file another precision, with INT8's ranges and the gate's evidence from a site's scans."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from tqdm import tqdm

from bt_export.adapt.comparison import compare, rounding_losses
from bt_export.adapt.floats import in_floats, shipped_in_fp32
from bt_export.adapt.site import answers
from bt_export.errors import AdaptError
from bt_export.evaluation.outcomes import Outcome
from bt_export.graph.compose import standard_model
from bt_export.graph.selftest import phantoms
from bt_export.graph.verify import stamped
from bt_export.heads.calibration import scores
from bt_export.heads.lowering import NO_HEAD
from bt_export.quantise.gate import Evidence, lower_precision
from bt_export.training.augment.outliers import outlier
from bt_runtime import Classifier
from bt_runtime.filters import filtered
from bt_runtime.model import PROBABILITIES, Model, ModelInfo
from bt_runtime.preprocess import prepare

log = logging.getLogger(__name__)

_IMAGES = 1024  # half calibrate, and half are for the gate
_LEAST_IMAGES = 16  # of either half
_STRANGERS_SHARE = 0.125  # of the calibration: phantoms and outliers, so that the ranges hold more than the site's look
_SURE = 0.9  # the gate holds a precision to the answers that the model gives with this probability


class Converted(NamedTuple):
    """A model in its new precision, and its answers for the site."""

    model: Model
    outcomes: list[Outcome]


def converted(model: Model, precision: str, before: Sequence[Outcome]) -> Converted:
    """`before` are the model's own answers. Raises `BtError` if the precision loses too much of them."""
    source = shipped_in_fp32(model) or model
    if source.info.precision != "fp32":
        log.info("the weights keep the rounding of %s; its FP32 file would be a better start", source.info.precision)
    graph = in_floats(onnx.load_from_string(source.data))
    kept_scores = {key: value for key, value in model.info.scores.items() if key != "precision_gate"}
    info = replace(model.info, precision=precision, self_test=None, scores=kept_scores)
    after: list[Outcome] = []

    def faults(lowered: onnx.ModelProto) -> list[str]:
        after[:] = answers(stamped(lowered, info), before)
        return rounding_losses(compare(before, after))

    if precision == "fp32":
        if found := faults(graph):
            raise AdaptError(f"in fp32, {'; '.join(found)}; nothing was written. Keep {model.info.precision}")
        return Converted(stamped(graph, info), after)

    rng = np.random.default_rng(0)
    images = _site_images(rng, [one for one in before if one.result.label], info)
    calibration, validation = _with_strangers(rng, images[::2], info), images[1::2]
    with Classifier(model, "onnxruntime") as classifier:
        probabilities = classifier.run(validation)[PROBABILITIES]
    is_sure = probabilities.max(axis=1) >= min(_SURE, np.median(probabilities.max(axis=1)))
    allowed = np.eye(len(info.classes), dtype=bool)[probabilities[is_sure].argmax(axis=1)]
    evidence = Evidence(calibration, validation[is_sure], allowed, faults)
    passed = lower_precision(graph, NO_HEAD, info, evidence, scores(probabilities[is_sure], allowed, info.classes))
    info = replace(info, scores=kept_scores | {"precision_gate": passed.record})
    return Converted(stamped(standard_model(passed.body.graph, graph.graph.name), info), after)


def _site_images(rng: np.random.Generator, cases: Sequence[Outcome], info: ModelInfo) -> NDArray[np.uint8]:
    """About as many from each case, shuffled, as the graph takes them."""
    images = []
    for row in tqdm(rng.permutation(len(cases))[:_IMAGES], "drawing slices", disable=None, leave=False):
        volume = cases[row].cases[0].listed.read()
        assert volume
        prepared = prepare(volume, info)
        for part in rng.permutation(len(prepared.parts))[: -(-_IMAGES // len(cases))].tolist():
            if found := prepared.image(part, info.input_size):
                images.append(filtered(found[0], info.filters, info.input_height))
    if len(images) < 2 * _LEAST_IMAGES:
        raise AdaptError(
            f"the model answers for only {len(images)} of these slices; another precision needs {2 * _LEAST_IMAGES}"
        )
    return rng.permutation(np.array(images))


def _with_strangers(rng: np.random.Generator, images: NDArray[np.uint8], info: ModelInfo) -> NDArray[Any]:
    count = round(_STRANGERS_SHARE / 2 * len(images))
    pictures = (outlier(rng, image / np.float32(255), info.input_size) for image in images[:count])
    outliers = [filtered((one * 255).astype(np.uint8), info.filters, info.input_height) for one in pictures]
    return rng.permutation(np.concatenate([images, outliers, phantoms(info, count)]))
