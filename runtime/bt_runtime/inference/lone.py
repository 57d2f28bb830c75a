"""Put all the cores on a slice that comes alone, where that is faster."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from bt_runtime.engines import Engine, Settings, choose_engine
from bt_runtime.errors import EngineError
from bt_runtime.model import Model


class LoneSlices:
    """A CPU engine that keeps a slice on each core can't split one, so a heavy model gets a second engine that can.

    It is opened for the second lone slice, because a single one would gain less than the loading costs. A light
    model's layers are so short that waking the other cores takes most of what they would save.
    """

    def __init__(self, usual: Engine, backend: str, model: Model, settings: Settings) -> None:
        self._usual = self._chosen = usual
        self._backend, self._model, self._settings = backend, model, replace(settings, mode="latency")
        is_on_cpu = backend != "tensorrt" and (settings.device or "CPU").upper() == "CPU"
        self._gains = is_on_cpu and usual.streams > 1 and model.info.is_heavy
        self._slices = 0
        self._in_use = threading.Lock()

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """The engine for one slice. While a slice has all the cores, those of other callers get one each."""
        if not (self._gains and self._in_use.acquire(blocking=False)):
            yield self._usual
            return
        try:
            self._slices += 1
            if self._slices == 2:
                with suppress(EngineError):  # such as for want of memory: the usual engine still answers
                    _, self._chosen = choose_engine(self._backend, self._model, self._settings)
            yield self._chosen
        finally:
            self._in_use.release()
