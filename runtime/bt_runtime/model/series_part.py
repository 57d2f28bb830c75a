"""Run a model's series part, which is small, once a series on the CPU."""

import base64
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_runtime.model.info import SERIES_PROBABILITIES, SPACING, SeriesPart


class SeriesHead:
    """From the slice part's outputs for one series to that series' probabilities."""

    def __init__(self, part: SeriesPart) -> None:
        self._graph = base64.b64decode(part.graph_base64)

    @cached_property
    def _session(self) -> Any:
        import onnxruntime  # not before a series needs it

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # errors arrive as exceptions
        return onnxruntime.InferenceSession(self._graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, outputs: dict[str, NDArray[np.float32]], spacing_mm: tuple[float, float]) -> list[float]:
        """`outputs` have a row for each of the evenly spaced slabs, all zero where one was not judged.

        `spacing_mm` is the distance between two slabs, and the side of one of the map's cells.
        """
        given = outputs | {SPACING: np.array(spacing_mm, np.float32)}
        taken = {one.name: given[one.name] for one in self._session.get_inputs()}
        (found,) = self._session.run([SERIES_PROBABILITIES], taken)
        return [float(value) for value in found[0]]
