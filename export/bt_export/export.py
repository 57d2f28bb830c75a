"""Export a finished run: fit or choose its head, fuse, set the thresholds, check and write."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from bt_export import finish
from bt_export.calibration import calibrated, choose_thresholds, is_right
from bt_export.errors import ExportError
from bt_export.gate import Evidence
from bt_export.graphs import lesion_body
from bt_export.heads.families import HEADS, fit_head, softmax_head
from bt_export.heads.lowering import Head
from bt_export.run import Run
from bt_export.training.trainer import infer
from bt_export.verify import on_engines, run_exactly
from bt_runtime.model import BRAIN_SCORE, FEATURES, PROBABILITIES, ModelInfo, SeriesRule

log = logging.getLogger(__name__)

_CALIBRATION_IMAGES = 512
_VOLUME_SLICES_FOR_HEADS = 1000


def export(run: Run, output: Path, heads: Sequence[str] = ("softmax",), precision: str = "fp32") -> ModelInfo:
    """Of several `heads`, the most accurate on the validation slices is taken, the earlier of equals."""
    if unknown := set(heads) - set(HEADS):
        raise ExportError(f"no head {min(unknown)!r}; expected some of: {', '.join(HEADS)}")
    recipe, data = run.plan.recipe, run.load_data()
    network = run.trained_network(data)
    rng, validation = np.random.default_rng(run.plan.seed), data.validation[data.validation.scored()]
    share = _VOLUME_SLICES_FOR_HEADS / len(data.training)
    training = data.training[data.training.scored() | (rng.random(len(data.training)) < share)]
    softmax = softmax_head(*(values.detach().numpy() for values in network.linear_head()))
    outputs = infer(network, validation.images)
    expected = {FEATURES: outputs.features.numpy(), BRAIN_SCORE: outputs.brain_logit.sigmoid().numpy()}

    def fitted(name: str, of_training: NDArray[Any], of_validation: NDArray[Any]) -> Head:
        estimator = softmax
        if name != "softmax":  # where a label allows several classes, the network picks among them
            labels = np.where(training.allowed, softmax.predict_proba(of_training), -1).argmax(axis=1)
            estimator = fit_head(name, of_training, labels, training.groups.astype(str))
        return calibrated(estimator, of_validation, validation.allowed)

    cached = infer(network, training.images).features.numpy() if set(heads) != {"softmax"} else np.empty(0)
    candidates = {name: fitted(name, cached, expected[FEATURES]) for name in heads}
    accuracies = {}
    for name, candidate in candidates.items():
        right = is_right(candidate.predict_proba(expected[FEATURES]), validation.allowed)
        accuracies[name] = round(float(right.mean()), 4)
        log.info("head %s: validation accuracy %.4f", name, accuracies[name])
    chosen = max(accuracies, key=accuracies.__getitem__)

    def refit(body: onnx.ModelProto) -> Head:
        return fitted(chosen, *(run_exactly(body, part.images)[FEATURES] for part in (training, validation)))

    info = ModelInfo(
        name=recipe.name,
        classes=data.classes,
        background=None if data.background is None else data.classes[data.background],
        input_size=recipe.network.size,
        head=chosen,
        precision=precision,
        series_rule=SeriesRule(**recipe.series.model_dump()),
        provenance=_provenance(run, data.digest(), len(data.training)),
    )
    # A map that no box has taught points at whatever tells the classes apart, which need not be the lesion.
    with_map = data.background is not None and not np.isnan(data.training.boxes).all()
    evidence = Evidence(rng.permutation(training.images)[:_CALIBRATION_IMAGES], validation.images, validation.allowed)
    refitting: Callable[[onnx.ModelProto], Head] | None = None if chosen == "softmax" else refit
    body = lesion_body(network, recipe.network.size, with_map)
    graph, scores = finish.checked_graph(body, candidates[chosen], info, evidence, expected, refitting)

    found = on_engines(graph, info, validation.images)["onnxruntime"]
    thresholds = choose_thresholds(
        found[PROBABILITIES],
        found[BRAIN_SCORE][validation.holds_brain == 1],
        validation.allowed,
        data.background,
        recipe.abstaining,
    )
    return finish.write(graph, replace(info, thresholds=thresholds, scores=scores | {"heads": accuracies}), output)


def _provenance(run: Run, digest: str, slices: int) -> dict[str, Any]:
    """With file names but no folders, which may name people or machines."""
    recipe = run.plan.recipe.model_dump()
    recipe["network"]["weights"] = Path(recipe["network"]["weights"]).name
    return {
        "bt_edge": version("bt-edge"),
        "data": [path.name for path in run.plan.data],
        "data_digest": digest,
        "training_slices": slices,
        "validation_fold": run.plan.validation_fold,
        "seed": run.plan.seed,
        "recipe": recipe,
    }
