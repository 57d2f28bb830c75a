"""Take each series that has gone quiet through classifying, to deleting its images."""

import io
import logging
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from bt_runtime.decision.results import Result
from bt_runtime.errors import ScanError
from bt_runtime.reasons import SINGLE_SLICE, Reason, ReasonCode
from bt_runtime.serve import metrics, reports
from bt_runtime.serve.config import Config
from bt_runtime.serve.live import LiveModel, Loaded
from bt_runtime.serve.spool import Spool, digest, write

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 6
_DISK_RETRY_SECONDS = 10


class Worker:
    def __init__(self, config: Config, spool: Spool, model: LiveModel) -> None:
        self._config, self._spool, self._model = config, spool, model
        # For a series: its last arrival, and when to look again. One that was cut off waits longer each time, so that
        # the others get their turn, and a run of unrelated restarts doesn't use up its attempts.
        interrupted = ((key, at, tried) for key, at in spool.quiet(0).items() if (tried := spool.attempts(key)))
        self._resting = {key: (at, time.monotonic() + 2.0**tried) for key, at, tried in interrupted}

    def step(self) -> Iterator[None]:
        """Yields after each series, so that the service can stop in between."""
        quiet = self._spool.quiet(self._config.quiet_seconds)
        arrivals = self._spool.quiet(0)
        self._resting = {key: rest for key, rest in self._resting.items() if arrivals.get(key) == rest[0]}
        for key, arrived in quiet.items():
            if time.monotonic() >= self._resting.get(key, (0, 0))[1]:
                try:
                    wait = self._advance(key, arrived)
                except OSError as error:  # the disk's fault, not the series'
                    log.error("series %s waits: %s", key, error.strerror)
                    wait = _DISK_RETRY_SECONDS
                self._resting[key] = arrived, time.monotonic() + wait
                yield

    def _advance(self, key: str, arrived: float) -> float:
        """The seconds until there can be more to do."""
        spool, images = self._spool, self._spool.images(key)
        try:
            record = spool.record(key)
        except ValueError:
            return self._set_aside(key, f"results/{key}.json is damaged")
        if {path.name for path in images} - set(record["images"]):
            if (attempt := spool.count_attempt(key)) > MAX_ATTEMPTS:
                return self._set_aside(key, f"the service stopped while classifying it, {MAX_ATTEMPTS} times")
            try:
                spool.commit(key, self._classify(key, images, record, self._model.current))
            except OSError:
                spool.forget_attempts(key)
                raise
            except ScanError as error:
                return self._set_aside(key, str(error))
            except Exception as error:  # its message may quote a tag, so it stays out of the log
                log.error("series %s failed with %s, on attempt %d", key, type(error).__name__, attempt)
                return self._set_aside(key, repr(error)) if attempt == MAX_ATTEMPTS else 2.0**attempt
        keep_seconds = 3600 * self._config.keep_hours
        if images and spool.waiting(key):
            return max(1, min(keep_seconds, 60))
        if images and (left := spool.delivered_at(key) + keep_seconds - time.time()) > 0:
            return left
        spool.delete(key, arrived)
        return 0

    def _classify(self, key: str, images: list[Path], earlier: dict[str, Any], model: Loaded) -> dict[str, Any]:
        results, names = list(model.classifier.predict_many(images)), [path.name for path in images]
        if all(result.status == "error" for result in results):
            raise ScanError(f"none of it can be read: {results[0].reason}")
        if deleted := len({*earlier["images"], *self._spool.images_set_aside(key)} - set(names)):
            gone = Reason(ReasonCode.INCOMPLETE, f"the series is incomplete: {deleted} earlier files are gone")
            results = [one.doubted(gone) for one in results]
        # One slice may be all that has arrived of a series, and the PACS would show its answer as that of the whole.
        results = [one.doubted(SINGLE_SLICE) if _is_lone_and_clear(one) else one for one in results]
        revision, references = earlier["revision"] + 1, []
        received = datetime.fromtimestamp(max(path.stat().st_mtime for path in images))
        studies = [result.study_uid for result in results]
        places = [studies[:part].count(study) for part, study in enumerate(studies)]
        for part, result in enumerate(results):
            metrics.RESULTS.labels("spool", result.status).inc()
            if self._config.send_to and result.label and result.series_uid:
                # Two patients can share a series UID, and a report replaces only those of its own study.
                replaced = [one["reference"] for one in earlier["reports"] if _is_same_part(one, result, places[part])]
                series = f"{key} {reports.study_uid(result)} {places[part]}"
                edition = reports.Edition(series, digest("".join(names)), revision, received, model.version, replaced)
                made = reports.documents(result, model.classifier.info, edition)
                references.append({"part": places[part], "reference": reports.reference(made[0])})
                for number, dataset in enumerate(made):
                    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
                    write(self._spool.outbox / f"{key}-{revision:04}-{part:02}-{number}.dcm", stream.getvalue())
        log.info(
            "series %s, revision %d: %d files, %s", key, revision, len(images), ", ".join(r.status for r in results)
        )
        return {
            "revision": revision,
            "origin": self._spool.origin(key),
            "model": f"{model.classifier.info.name} {model.version}",
            "results": [result.to_dict() for result in results],
            "images": sorted({*names, *earlier["images"]}),
            "reports": references,
        }

    def _set_aside(self, key: str, reason: str) -> float:
        if folder := self._spool.set_aside(key, reason):
            log.error("series %s was set aside; see %s", key, folder / "reason.txt")
        return 0


def _is_same_part(report: dict[str, Any], result: Result, place: int) -> bool:
    return bool(report["part"] == place and report["reference"]["StudyInstanceUID"] == reports.study_uid(result))


def _is_lone_and_clear(result: Result) -> bool:
    return bool(result.series_uid) and not (result.slices or result.is_tumour)
