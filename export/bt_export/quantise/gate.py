"""Accept a lower precision only if it keeps its accuracy, leaving the most sensitive layers in float if need be."""

import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from tqdm import tqdm

from bt_export.errors import ExportError
from bt_export.graph.compose import join
from bt_export.graph.selftest import self_tested
from bt_export.graph.verify import on_engines, run_exactly
from bt_export.heads.calibration import scores
from bt_export.heads.lowering import Head, lower
from bt_export.quantise import precision
from bt_runtime.errors import EngineError
from bt_runtime.model import FEATURES, PROBABILITIES, ModelInfo

log = logging.getLogger(__name__)

MAX_ACCURACY_LOSS, MAX_RECALL_LOSS = 0.005, 0.01
_PROBE_IMAGES = 32
_REDRAWS, _REDRAWN_IMAGES = 8, 128


class Evidence(NamedTuple):
    calibration: NDArray[np.uint8]  # training images
    validation: NDArray[np.uint8]
    allowed: NDArray[np.bool_]  # the validation labels
    series_faults: Callable[[onnx.ModelProto], list[str]] | None = None  # what a whole graph loses on series


class Passed(NamedTuple):
    body: onnx.ModelProto
    head: Head
    record: dict[str, Any]


def lower_precision(
    body: onnx.ModelProto,
    head: Head,
    info: ModelInfo,
    evidence: Evidence,
    reference: dict[str, Any],
    refit: Callable[[onnx.ModelProto], Head] | None = None,
) -> Passed:
    """`reference` holds the FP32 scores. `refit` fits the head anew on a body's features."""
    if not precision.convolutions(body):
        raise ExportError(f"the backbone has no convolutions, and {info.precision} changes nothing else; use fp32")
    width = body.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    for attempt, (images, in_float) in enumerate(_attempts(body, info.precision, evidence.calibration), 1):
        lowered = precision.convert(body, info.precision, images, in_float)
        heads = {"as fitted": head}
        found = {"as fitted": _scores(join(lowered, lower(head, width)), info, evidence)}
        if refit:  # only now that the engines have survived this body
            heads["refitted"] = refit(lowered)
            found["refitted"] = _scores(join(lowered, lower(heads["refitted"], width)), info, evidence)
        accuracy = {name: min(one["accuracy"] for one in engines.values()) for name, engines in found.items()}
        faults = {name: losses(reference, engines) for name, engines in found.items()}
        best = max(heads, key=lambda name: (not faults[name], accuracy[name]))
        graph = join(lowered, lower(heads[best], width))
        faults[best] = faults[best] or _self_test_faults(graph, info)
        if not faults[best] and evidence.series_faults:
            faults[best] = evidence.series_faults(graph)
        if not faults[best]:
            record = {"fp32": reference, "engines": found[best], "layers_in_float": list(in_float), "head": best}
            return Passed(lowered, heads[best], record | {"accuracy_by_head": accuracy, "attempts": attempt})
        log.info("%s with %d layers in float: %s", info.precision, len(in_float), "; ".join(faults[best]))
    raise ExportError(
        f"{info.precision} is refused, even with {len(in_float)} layers in float: {'; '.join(faults[best])}; "
        "export a higher precision"
    )


def losses(reference: dict[str, Any], by_engine: dict[str, dict[str, Any]]) -> list[str]:
    """What a variant loses beyond the limits."""
    faults = []
    for engine, found in by_engine.items():
        measures = [("accuracy", reference["accuracy"] - found["accuracy"], MAX_ACCURACY_LOSS)]
        measures += [(f"{c} recall", r - found["recall"][c], MAX_RECALL_LOSS) for c, r in reference["recall"].items()]
        faults += [
            f"{name} falls {100 * loss:.2f} points on {engine}" for name, loss, most in measures if loss > most + 1e-9
        ]
    return faults


def _scores(graph: onnx.ModelProto, info: ModelInfo, evidence: Evidence) -> dict[str, dict[str, Any]]:
    found = on_engines(graph, info, evidence.validation)
    return {engine: scores(outputs[PROBABILITIES], evidence.allowed, info.classes) for engine, outputs in found.items()}


def _self_test_faults(graph: onnx.ModelProto, info: ModelInfo) -> list[str]:
    try:
        self_tested(graph, info)
    except EngineError as error:
        return [str(error).partition(";")[0]]  # without its advice, which is for a device
    return []


def _attempts(
    body: onnx.ModelProto, wanted: str, images: NDArray[np.uint8]
) -> Iterator[tuple[NDArray[np.uint8], Collection[str]]]:
    """Calibration images, and the layers to leave in float. Other ranges cost no speed, so they are tried first."""
    yield images, ()
    if wanted.startswith("int8") and len(images) > _REDRAWN_IMAGES:
        rng = np.random.default_rng(0)
        for _ in range(_REDRAWS):
            yield rng.permutation(images)[:_REDRAWN_IMAGES], ()
    for in_float in _float_layers(body, wanted, images):
        yield images, in_float


def _float_layers(body: onnx.ModelProto, wanted: str, images: NDArray[np.uint8]) -> Iterator[Collection[str]]:
    """One at first; then twice as many each time, up to half, by the harm that each does alone."""
    layers, probe = precision.convolutions(body), images[:_PROBE_IMAGES]
    exact = run_exactly(body, probe)[FEATURES]
    harm = {}
    for layer in tqdm(layers, "finding sensitive layers", disable=None, leave=False):
        alone = precision.convert(body, wanted, probe, set(layers) - {layer})
        harm[layer] = float(np.linalg.norm(run_exactly(alone, probe)[FEATURES] - exact))
    ranked, count = sorted(layers, key=lambda layer: -harm[layer]), 1
    while count <= len(layers) / 2:
        yield ranked[:count]
        count *= 2
