"""Run a model's series part, which is small, once a series on the CPU."""

import base64
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_runtime.model.info import SERIES_PROBABILITIES, SPACING, SeriesPart

_Loaded = tuple[Callable[[list[str], dict[str, Any]], Any], list[str]]  # what runs the graph, and its inputs' names


class SeriesHead:
    """From the slice part's outputs for one series to that series' probabilities.

    It runs on onnxruntime, or with `in_numpy` on the onnx package's evaluator, which is slower but loads no engine.
    """

    def __init__(self, part: SeriesPart, in_numpy: bool = False) -> None:
        self._graph = base64.b64decode(part.graph_base64)
        self._load = _in_numpy if in_numpy else _on_onnxruntime

    @cached_property
    def _loaded(self) -> _Loaded:
        return self._load(self._graph)  # not before a series needs it

    def __call__(self, outputs: dict[str, NDArray[np.float32]], spacing_mm: tuple[float, float]) -> list[float]:
        """`outputs` have a row for each of the evenly spaced slabs, all zero where one was not judged.

        `spacing_mm` is the distance between two slabs, and the side of one of the map's cells.
        """
        run, names = self._loaded
        given = outputs | {SPACING: np.array(spacing_mm, np.float32)}
        with np.errstate(all="ignore"):  # a saturated sigmoid overflows on its way to the right answer
            (found,) = run([SERIES_PROBABILITIES], {name: given[name] for name in names})
        return [float(value) for value in found[0]]


def _on_onnxruntime(graph: bytes) -> _Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors arrive as exceptions
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return session.run, [one.name for one in session.get_inputs()]


def _in_numpy(graph: bytes) -> _Loaded:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(graph)
    return evaluator.run, evaluator.input_names
