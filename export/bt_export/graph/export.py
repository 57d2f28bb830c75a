"""Export a finished run: fit or choose its head, fuse, set the thresholds, check and write."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from bt_export.data.copies import fingerprints
from bt_export.data.dataset import Slices
from bt_export.data.fingerprints import keep_fingerprints
from bt_export.graph import finish
from bt_export.graph.body import Body
from bt_export.graph.compose import check_size, join
from bt_export.graph.series import fit_series_decision
from bt_export.graph.verify import run_exactly, stamped
from bt_export.heads.calibration import calibrated, choose_thresholds, is_right
from bt_export.heads.families import families_in
from bt_export.heads.fitting import fit_head, softmax_head, stored_bytes, usable_heads
from bt_export.heads.lowering import Head, lower
from bt_export.quantise.gate import Evidence
from bt_export.recipes.tables import SEQUENCES, Recipe
from bt_export.training.augment.outliers import outlier
from bt_export.training.run import Data, Run
from bt_runtime import Classifier, __version__
from bt_runtime.filters import filtered
from bt_runtime.model import BRAIN_SCORE, FEATURES, PROBABILITIES, ModelInfo, SeriesRule, Thresholds

log = logging.getLogger(__name__)

_CALIBRATION_IMAGES = 512
_VOLUME_SLICES_FOR_HEADS = 1000
_BRAINS_TO_OUTLIERS = 400
_LARGE_BYTES = 50 * 2**20


def export(
    run: Run,
    output: Path,
    heads: Sequence[str] = (),
    precision: str = "fp32",
    data: Data | None = None,
    with_fingerprints: bool = False,
) -> ModelInfo:
    """Of several `heads`, the most accurate on the validation slices is taken, the earlier of equals.

    The fingerprints of the slices go into the run's folder, and into the file only `with_fingerprints`.
    """
    recipe = run.plan.recipe
    heads = usable_heads(recipe, heads)
    data = data or run.load_data()
    network = run.trained_network(data)
    rng, validation = np.random.default_rng(run.plan.seed), data.validation[data.validation.scored()]
    share = _VOLUME_SLICES_FOR_HEADS / len(data.training)
    is_drawn = (rng.random(len(data.training)) < share) | data.training.from_series
    training = data.training[(data.training.scored() | is_drawn) & data.training.allowed.any(axis=1)]
    # A map that no box has taught points at whatever tells the classes apart, which need not be the lesion.
    is_located = not np.isnan(data.training.boxes).all() or any(one.has_lesion for one in data.training_series)
    has_sequences = any(one.entry.sequence in SEQUENCES for one in data.training_series)
    body = Body(network, recipe.features, data.background is not None and is_located, has_sequences)
    _announce_size(heads, len(training), body.infer(training.images[:1])[FEATURES].shape[1], recipe.head.pca)
    if not body.has_own_brain_score:
        body.fit_brain_score(*_brains_and_outliers(rng, training, recipe))
    expected = {
        name: values for name, values in body.infer(validation.images).items() if name in (FEATURES, BRAIN_SCORE)
    }
    softmax = softmax_head(*(values.detach().numpy() for values in network.linear_head()))

    def fitted(name: str, of_training: NDArray[Any], of_validation: NDArray[Any]) -> Head:
        estimator = softmax
        if name != "softmax":
            known, labels = training.allowed.sum(axis=1) == 1, training.allowed.argmax(axis=1)
            if recipe.has_softmax:  # where a label allows several classes, the network picks among them
                known[:], labels = True, np.where(training.allowed, softmax.predict_proba(of_training), -1).argmax(1)
            groups = training.groups.astype(str)
            estimator = fit_head(name, of_training[known], labels[known], groups[known], recipe.head.pca)
        return calibrated(estimator, of_validation, validation.allowed)

    cached = body.infer(training.images)[FEATURES] if set(heads) != {"softmax"} else np.empty(0)
    candidates = {name: fitted(name, cached, expected[FEATURES]) for name in heads}
    accuracies = {}
    for name, candidate in candidates.items():
        right = is_right(candidate.predict_proba(expected[FEATURES]), validation.allowed)
        accuracies[name] = round(float(right.mean()), 4)
        log.info("head %s: validation accuracy %.4f", name, accuracies[name])
    chosen = max(accuracies, key=accuracies.__getitem__)

    def refit(lowered: onnx.ModelProto) -> Head:
        return fitted(
            chosen, *(run_exactly(lowered, part.images, fused=True)[FEATURES] for part in (training, validation))
        )

    info = described(recipe, data.classes, data.background, chosen, precision)
    if data.training_series:
        info = replace(info, preparation="series")
    if body.with_sequence:
        info = replace(info, sequences=SEQUENCES, typed_sequences=_typed_sequences(data, recipe))
    body_graph, series = body.to_onnx(), None
    if data.training_series:
        exact = join(body_graph, lower(candidates[chosen], expected[FEATURES].shape[1]))
        info = replace(info, thresholds=_thresholds(exact, info, data, recipe))
        series = fit_series_decision(Classifier(stamped(exact, info), "onnxruntime"), data.validation_series)

    calibration = rng.permutation(training.images)[:_CALIBRATION_IMAGES]
    series_faults = partial(series.faults, info=info) if series else None
    evidence = Evidence(calibration, validation.images, validation.allowed, series_faults)
    refitting: Callable[[onnx.ModelProto], Head] | None = None if chosen == "softmax" else refit
    graph, scores = finish.checked_graph(body_graph, candidates[chosen], info, evidence, expected, refitting)

    info = replace(info, thresholds=_thresholds(graph, info, data, recipe))
    if series:
        part, scores["validation_series"] = series.part(Classifier(stamped(graph, info), "onnxruntime"), recipe.series)
        info = replace(info, series_part=part)
    seen = np.concatenate([part.canvases[part.holds_brain == 1] for part in (data.training, data.validation)])
    prints = fingerprints(seen) if len(seen) else ""
    info = replace(
        info,
        scores=scores | {"heads": accuracies, "history": run.finished_state(data)["history"]},
        provenance=info.provenance | _provenance(run, data) | parameter_counts(body),
        fingerprints=prints if with_fingerprints else "",
    )
    keep_fingerprints(run.folder, info.provenance["data_digest"], prints)
    if any(family.stores_rows for family in families_in(chosen)):
        log.warning(
            "the %s head holds features of training slices, so whoever has one can tell that it was used", chosen
        )
    return finish.write(graph, info, output)


def _thresholds(graph: onnx.ModelProto, info: ModelInfo, data: Data, recipe: Recipe) -> Thresholds:
    """For single slices. Where there are series, their slabs say what brain is: loose pictures include some CT."""
    slices = data.validation
    is_scored = slices.scored()
    is_brain = (slices.holds_brain == 1) & (slices.from_series if data.validation_series else is_scored)
    classifier = Classifier(stamped(graph, info), "onnxruntime")
    probabilities = classifier.run(slices.images[is_scored])[PROBABILITIES]
    brain_scores = classifier.run(slices.images[is_brain])[BRAIN_SCORE]
    return choose_thresholds(probabilities, brain_scores, slices.allowed[is_scored], data.background, recipe.abstaining)


def _typed_sequences(data: Data, recipe: Recipe) -> tuple[str, ...]:
    """Those in which training had every type."""
    slices = data.training
    sequences = np.where((slices.sequences == "") & ~slices.from_series, recipe.labels.typed_sequence, slices.sequences)
    is_typed = slices.allowed.sum(axis=1) == 1
    types = [index for index in range(len(data.classes)) if index != data.background]
    return tuple(name for name in SEQUENCES if slices.allowed[is_typed & (sequences == name)][:, types].any(0).all())


def described(recipe: Recipe, classes: tuple[str, ...], background: int | None, head: str, precision: str) -> ModelInfo:
    """With file names but no folders, which may name people or machines."""
    tables = recipe.model_dump(exclude={"options": True, "labels": {"codes"}})
    for table, key in (("network", "weights"), ("network", "maps_weights"), ("enhancement", "denoiser")):
        tables[table][key] = Path(tables[table][key]).name
    return ModelInfo(
        name=recipe.name,
        classes=classes,
        background=None if background is None else classes[background],
        input_size=recipe.network.size,
        input_height=recipe.network.height,
        filters=recipe.enhancement.filters,
        head=head,
        precision=precision,
        series_rule=SeriesRule(recipe.series.min_slices, recipe.series.min_extent_mm),
        codes={name: code for name, code in recipe.labels.codes.items() if name in classes},
        provenance={"bt_edge": __version__, "recipe": tables},
    )


def parameter_counts(body: Body) -> dict[str, int]:
    """Before batch norms are folded away. Nothing for a graph that is cut at a tap, which holds only some of them."""
    statistics = sum(values.numel() for name, values in body.network.named_buffers() if ".running_" in name)
    counts = {"parameters": sum(values.numel() for values in body.network.parameters()), "statistics": statistics}
    return {} if body.settings.tap or body.network.settings.ends_at else counts


def _announce_size(heads: Sequence[str], rows: int, width: int, pca: int) -> None:
    for name in heads:
        if (size := stored_bytes(name, rows, width, pca)) > _LARGE_BYTES:
            log.warning("the %s head stores up to %.0f MB, for %d slices of %d features", name, size / 1e6, rows, width)
            check_size(size)


def _brains_and_outliers(
    rng: np.random.Generator, slices: Slices, recipe: Recipe
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    rows = rng.permutation(np.flatnonzero(slices.holds_brain == 1))[:_BRAINS_TO_OUTLIERS]
    pictures = (outlier(rng, slices.canvases[row] / np.float32(255), recipe.network.size) for row in rows)
    names, height = recipe.enhancement.filters, recipe.network.height
    return slices.images[rows], np.array([filtered((one * 255).astype(np.uint8), names, height) for one in pictures])


def _provenance(run: Run, data: Data) -> dict[str, Any]:
    return {
        "data": [path.name for path in run.plan.data],
        "data_digest": data.digest(),
        "training_slices": int((~data.training.from_series).sum()),
        "training_series": sum(not one.is_recut for one in data.training_series),
        "training_sites": sorted(set(data.training.sites) - {""}),
        "split": run.plan.split,
        "validation_fold": run.plan.validation_fold,
        "validation_sites": list(run.plan.validation_sites),
        "start_from": run.plan.start_from and Path(run.plan.start_from).name,
        "seed": run.plan.seed,
    }
