"""The model in use, which is replaced when its file changes and the new one passes its self-test."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple

from bt_runtime.classifier import Classifier
from bt_runtime.errors import BtError, ModelError
from bt_runtime.model import Model, load_model
from bt_runtime.reports.heading import model_version
from bt_runtime.serve import metrics

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    classifier: Classifier
    checksum: str

    @property
    def version(self) -> str:
        return model_version(self.classifier.info, self.checksum)


class LiveModel:
    def __init__(self, model: Model, open_model: Callable[[Model], Classifier]) -> None:
        self._path, self._open = model.source, open_model
        self._seen: tuple[int, ...] | None = None  # so that the first check reads the file again
        self.current = Loaded(open_model(model), model.checksum)
        self.fault: str | None = None  # while the file is one that the next start would fail on

    def check(self) -> None:
        """Work in progress keeps the model that it began with."""
        try:
            status = os.stat(self._path)
            stamp: tuple[int, ...] = (status.st_ino, status.st_size, status.st_ctime_ns)
        except OSError:
            stamp = ()
        if stamp == self._seen:
            return
        self._seen, self.fault = stamp, None
        try:
            model = load_model(self._path)
            if model.checksum == self.current.checksum:
                return
            if model.info.self_test is None:
                raise ModelError(f"{model.source} holds no self-test")
            self.current = Loaded(self._open(model), model.checksum)
        except BtError as error:
            metrics.RELOADS.labels("refused").inc()
            self.fault = "the model's file is missing or unusable, so the old model stays in use"
            log.error("keeping the old model: %s", error)
        else:
            metrics.RELOADS.labels("replaced").inc()
            log.info("the model is now %s (%s)", model.info.name, self.current.version)
