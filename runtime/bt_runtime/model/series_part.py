"""Run a model's series part, which is small, once a series on the CPU."""

import base64

import numpy as np
from numpy.typing import NDArray

from bt_runtime.model.info import SERIES_PROBABILITIES, SPACING, SeriesPart


class SeriesHead:
    """From the slice part's outputs for one series to that series' probabilities."""

    def __init__(self, part: SeriesPart) -> None:
        import onnxruntime  # not before a series needs it

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # errors arrive as exceptions
        graph = base64.b64decode(part.graph_base64)
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._names = [given.name for given in self._session.get_inputs()]

    def __call__(self, outputs: dict[str, NDArray[np.float32]], spacing_mm: tuple[float, float]) -> list[float]:
        """`outputs` have a row for each of the evenly spaced slabs, all zero where one was not judged.

        `spacing_mm` is the distance between two slabs, and the side of one of the map's cells.
        """
        given = outputs | {SPACING: np.array(spacing_mm, np.float32)}
        (found,) = self._session.run([SERIES_PROBABILITIES], {name: given[name] for name in self._names})
        return [float(value) for value in found[0]]
