"""An engine and the threads that feed it."""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from bt_runtime.decision import Result
from bt_runtime.engines import Outputs, Settings, choose_engine
from bt_runtime.inference.answering import Answerer
from bt_runtime.inference.chunks import in_chunks, is_one_slice
from bt_runtime.inference.lone import LoneSlices
from bt_runtime.inference.outcome import KeepMask
from bt_runtime.model import Model, SeriesHead
from bt_runtime.scans import Series, Spread
from bt_runtime.support import ordered_map
from bt_runtime.support.threads import helped_map, wait_for_native_threads

_BATCHES_A_CHUNK = 2  # what a thread takes at a time: each hand-over costs the others the interpreter lock
_MOST_SETTLING_S = 1.0
_ALIVE: "weakref.WeakSet[Workers]" = weakref.WeakSet()
_inherited_openvino = False


class Workers:
    """They belong to the process that made them: threads don't survive a fork."""

    def __init__(self, model: Model, backend: str, settings: Settings, batch_size: int | None) -> None:
        self.process = os.getpid()
        self.backend, self.engine = choose_engine(backend, model, settings)
        self._info, self._threads = model.info, settings.threads
        in_numpy = self.backend == "tensorrt"  # onnxruntime can crash on a Jetson just by being loaded
        self._head = SeriesHead(model.info.series_part, in_numpy) if model.info.series_part else None
        most = self.engine.batch_size
        self._batch_size = min(most, -(-batch_size // self.engine.streams)) if batch_size else most  # of one call
        self._pool = ThreadPoolExecutor(settings.threads, "bt-edge")
        self._spread: Spread = partial(helped_map, self._pool, settings.threads - 1) if settings.threads > 1 else map
        self._lone = LoneSlices(self.engine, self.backend, model, settings)
        _ALIVE.add(self)
        # Freeing even the child's own engine can wait for ever, on a lock that a TBB thread held during the fork.
        if self.backend == "openvino" and _inherited_openvino:
            _never_free(self._lone)  # which holds both engines

    def answer(self, series: Iterable[Series], masks: KeepMask | None) -> Iterator[Result]:
        """A result for each series, in order."""
        answerer = Answerer(self._info, self.engine, self._head, self._batch_size, masks, self._spread)
        chunks = in_chunks(series, _BATCHES_A_CHUNK * self._batch_size, self._threads)
        first = list(islice(chunks, 2))
        done: Iterable[list[Result]]
        if len(first) == 1 and len(first[0]) == 1 and is_one_slice(first[0][0]):
            with self._lone.engine() as engine:
                done = [answerer._replace(engine=engine).answer(first[0])]
        elif len(first) < 2 or self._threads == 1:  # on the caller's thread, which spreads a series over the others
            done = map(answerer.answer, chain(first, chunks))
        else:
            done = ordered_map(
                lambda chunk: self._pool.submit(answerer.answer, chunk), chain(first, chunks), 4 * self._threads
            )
        yield from chain.from_iterable(done)

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        """The engine's outputs for any number of images."""
        step = min(self._batch_size, -(-len(images) // self.engine.streams))
        pieces = [np.ascontiguousarray(images[start : start + step]) for start in range(0, len(images), step)]
        if len(pieces) == 1:
            return self.engine.run(pieces[0])
        parts = list(self._spread(self.engine.run, pieces))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def close(self) -> None:
        """Waits for the work that has begun."""
        self._pool.shutdown()


def _let_openvino_settle() -> None:
    """Its threads spin for a while after a call. A lock that one held at the fork would stay locked in the child."""
    if any(workers.backend == "openvino" for workers in _ALIVE):
        wait_for_native_threads(_MOST_SETTLING_S)


def _abandon_engines() -> None:
    """Freeing a parent's engine would wait for threads that the child doesn't have, so it never is, even at exit."""
    global _inherited_openvino
    _inherited_openvino = "openvino" in sys.modules
    for workers in _ALIVE:
        _never_free(workers)


def _never_free(held: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_openvino_settle, after_in_child=_abandon_engines)
