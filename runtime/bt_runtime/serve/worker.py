"""Answer each exam that has gone quiet."""

import logging
import time
from collections.abc import Iterator

from bt_runtime.errors import ScanError
from bt_runtime.reports.heading import Heading
from bt_runtime.serve import metrics
from bt_runtime.serve.adoption import beside_format_1
from bt_runtime.serve.config import Config
from bt_runtime.serve.disk import digest
from bt_runtime.serve.exams import answer_exam
from bt_runtime.serve.live import LiveModel
from bt_runtime.serve.records import Record, blank_record
from bt_runtime.serve.revision import Draft, Revision, make_revision
from bt_runtime.serve.spool import Spool

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 6
_DISK_RETRY_SECONDS = 10


class Worker:
    def __init__(self, config: Config, spool: Spool, model: LiveModel) -> None:
        self._config, self._spool, self._model = config, spool, model
        # When to look at an exam again. One that was cut off waits longer each time, so that the others get their
        # turn, and a run of unrelated restarts doesn't use up its attempts.
        interrupted = ((key, tried) for key in spool.quiet(0) if (tried := spool.attempts(key)))
        self._not_before = {key: time.monotonic() + 2.0**tried for key, tried in interrupted}

    def step(self) -> Iterator[None]:
        """Yields after each exam, so that the service can stop in between."""
        self._not_before = {key: at for key, at in self._not_before.items() if at > time.monotonic()}
        for key, changed in self._spool.quiet(self._config.quiet_seconds).items():
            if key not in self._not_before and self._spool.is_still(key, changed):
                try:
                    self._advance(key, changed)
                except OSError as error:  # the disk's fault, not the exam's
                    log.error("exam %s waits: %s", key, error.strerror)
                    self._not_before[key] = time.monotonic() + _DISK_RETRY_SECONDS
                yield

    def _advance(self, key: str, changed: float) -> None:
        spool = self._spool
        earlier = self._earlier_record(key)
        if (attempt := spool.count_attempt(key)) > MAX_ATTEMPTS:
            self._set_aside(key, changed, f"the service stopped while classifying it, {MAX_ATTEMPTS} times")
            return
        try:
            revision = self._revision(key, earlier)
            if revision is None:
                spool.finish(key, changed)
            elif spool.commit(key, changed, revision.record, revision.files):
                _announce(key, revision.record)
        except OSError:
            spool.forget_attempts(key)
            raise
        except ScanError as error:
            self._set_aside(key, changed, str(error))
        except Exception as error:  # its message may quote a tag, so it stays out of the log
            log.error("exam %s failed with %s, on attempt %d", key, type(error).__name__, attempt)
            if attempt == MAX_ATTEMPTS:
                self._set_aside(key, changed, repr(error))
            self._not_before[key] = time.monotonic() + 2.0**attempt
        else:
            spool.forget_attempts(key)

    def _earlier_record(self, key: str) -> Record:
        """If it is damaged, the exam is answered from the images that are here, but never again with `ok`."""
        try:
            return self._spool.record(key)
        except ValueError:
            log.error("results/%s.json is damaged, and is made anew", key)
            catalogue = self._spool.catalogue
            catalogue.add_shortfall(key, "record", "its earlier answer is damaged", self._spool.clock())
            exam = catalogue.get(key)
            return blank_record(exam.revision if exam else 0)

    def _revision(self, key: str, earlier: Record) -> Revision | None:
        """None if there is nothing new to say."""
        spool, model, images = self._spool, self._model.current, self._spool.images(key)
        if not (images or earlier["revision"]):
            return None
        if not (images or "fingerprint" in earlier):
            raise ScanError("its earlier answer is damaged, and its images are gone; send it again")
        had = {name for names in earlier.get("series_images", {}).values() for name in names}
        moved, shortfalls = spool.catalogue.moved_from(key, had), spool.catalogue.shortfalls(key).values()
        heading = Heading.of_images(images)
        if heading is None and earlier.get("heading"):
            heading = Heading.read(spool.results / key / earlier["heading"])
        # All that a report follows from. The same exam, sent again to the same model, needs no second one.
        names = sorted(path.name for path in images)
        with_masks = self._config.send_masks and model.classifier.info.has_mask
        destinations = self._config.send_to, self._config.webhook, with_masks
        facts = names, sorted(set(shortfalls)), heading and heading.values(), model.checksum, destinations
        fingerprint = digest(ascii(facts))
        if fingerprint == earlier.get("fingerprint") and not moved:
            log.info("exam %s came again unchanged; revision %d stands", key, earlier["revision"])
            return None

        answered = answer_exam(model.classifier, images, earlier, moved, shortfalls, with_masks)
        if answered.study:
            answered = answered._replace(study=beside_format_1(spool, answered.study))
        if answered.study and not earlier["revision"] and all(one.status == "error" for one in answered.study.series):
            raise ScanError(f"none of it can be read: {answered.study.reason}")
        draft = Draft(key, earlier, fingerprint, names, heading, answered, has_lost_images=bool(moved))
        return make_revision(spool, self._config, model, draft)

    def _set_aside(self, key: str, changed: float, reason: str) -> None:
        if folder := self._spool.set_aside(key, reason, changed):
            log.error("exam %s was set aside; see %s", key, folder / "reason.txt")


def _announce(key: str, record: Record) -> None:
    if record["is_withdrawn"]:
        log.info("exam %s, revision %d: withdrawn", key, record["revision"])
        return
    study = record["study"]
    for result in record["results"]:
        metrics.RESULTS.labels("spool", result["status"]).inc()
    answer = " ".join(filter(None, (study["status"], study["label"], *(f"[{one}]" for one in study["reason_codes"]))))
    sizes = len(record["results"]), len(record["images"])
    log.info("exam %s, revision %d: %s, from %d series in %d files", key, record["revision"], answer, *sizes)
