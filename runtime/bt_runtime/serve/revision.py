"""All that one telling of an exam's answer consists of: its record, its key images, and what is sent."""

import json
import logging
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import cv2
from pydicom import Dataset

from bt_runtime.decision import StudyResult
from bt_runtime.errors import ScanError
from bt_runtime.reports.heading import Edition, Heading, encoded
from bt_runtime.reports.key_images import KeyImage, key_images
from bt_runtime.reports.segmentation import segmentation
from bt_runtime.serve import outbox, summary
from bt_runtime.serve.captures import captures
from bt_runtime.serve.config import Config
from bt_runtime.serve.exams import Answered, Mask
from bt_runtime.serve.live import Loaded
from bt_runtime.serve.records import Record
from bt_runtime.serve.rejection import rejection_note
from bt_runtime.serve.reports import reference, report, withdrawal
from bt_runtime.serve.spool import Spool

log = logging.getLogger(__name__)

_PICTURE_SIZE = 512


class Revision(NamedTuple):
    record: Record
    files: dict[Path, bytes]


class Draft(NamedTuple):
    """What the worker has worked out about an exam."""

    key: str
    earlier: Record
    fingerprint: str  # of all that its answer follows from
    images: list[str]
    heading: Heading | None
    answered: Answered
    has_lost_images: bool  # to another exam, so what was sent may show somebody else


def make_revision(spool: Spool, config: Config, model: Loaded, draft: Draft) -> Revision:
    study = draft.answered.study
    pictures = key_images(study, model.classifier.info, _PICTURE_SIZE) if study else []
    record = _record(draft, model, pictures, spool.origin(draft.key))
    number, folder = record["revision"], spool.results / draft.key
    files = {folder / _file(number, index): _jpeg(one) for index, one in enumerate(pictures)}
    if draft.heading:
        files[folder / record["heading"]] = draft.heading.to_bytes()

    sent: dict[str, bytes] = {}
    has_news = draft.earlier["reports"] if record["is_withdrawn"] else study and study.label
    if config.send_to and draft.heading and has_news:
        documents = _documents(spool, model, draft, record, pictures)
        report_reference, *others = (reference(one) for part, one in documents.items() if part != outbox.REJECTION)
        record["reports"] = [*record["reports"], {"reference": report_reference, "pictures": others}]
        for part, document in documents.items():
            sent[outbox.name_for(draft.key, number, part, outbox.DICOM)] = encoded(document)
    if config.webhook and record["has_had_finding"]:
        sent[outbox.name_for(draft.key, number, 0, outbox.WEBHOOK)] = _message(draft.key, record)
    record["is_sent"] = bool(sent)
    return Revision(record, files | {spool.outbox.folder / name: data for name, data in sent.items()})


def _record(draft: Draft, model: Loaded, pictures: list[KeyImage], origin: str | None) -> Record:
    earlier, heading, study = draft.earlier, draft.heading, draft.answered.study
    number = earlier["revision"] + 1
    had_answer = bool(earlier.get("is_withdrawn") or (earlier.get("study") or {}).get("label"))
    facts = study.to_dict() if study else {"series": []}
    return {
        "fingerprint": draft.fingerprint,
        "images": draft.images,
        "series_images": draft.answered.series_images,
        "revision": number,
        "origin": origin or earlier.get("origin"),
        "model": f"{model.classifier.info.name} {model.version}",
        "accession_number": heading and heading.text("AccessionNumber"),
        "description": heading and heading.text("StudyDescription"),
        "is_withdrawn": study is None or (study.label is None and had_answer),
        "results": facts.pop("series"),
        "study": facts,
        "key_images": _listed(pictures, number) + _carried_over(earlier, study),
        "heading": heading and f"{number}.dcm",
        "reports": earlier["reports"],
        # Whoever was told of a finding is also told what became of it.
        "has_had_finding": bool(earlier.get("has_had_finding") or (study and study.is_tumour)),
    }


def _documents(
    spool: Spool, model: Loaded, draft: Draft, record: Record, pictures: list[KeyImage]
) -> dict[int | str, Dataset]:
    """What the PACS gets, by its part of the revision."""
    assert draft.heading
    study, earlier_reports = draft.answered.study, draft.earlier["reports"]
    edition = Edition(
        key=draft.key,
        content=draft.fingerprint,
        revision=record["revision"],
        time=datetime.fromtimestamp(spool.clock()),
        info=model.classifier.info,
        model_version=model.version,
        heading=draft.heading,
        replaces=[one["reference"] for one in earlier_reports],
    )
    if study is None or record["is_withdrawn"]:
        told = [withdrawal(edition)]
    else:
        told = [report(study, pictures, edition), *captures(study, pictures, edition)]
        told += _segmentations(draft.answered.masks, edition)
    documents: dict[int | str, Dataset] = dict(enumerate(told))

    replaces_unsent_note = any(map(outbox.is_rejection, spool.outbox.names_of(draft.key)))
    if earlier_reports and (draft.has_lost_images or replaces_unsent_note):
        rejected = [each for one in earlier_reports for each in (one["reference"], *one.get("pictures", ()))]
        documents[outbox.REJECTION] = rejection_note(rejected, edition)
    return documents


def _segmentations(masks: list[Mask], edition: Edition) -> Iterator[Dataset]:
    for series, voxels in masks:
        try:
            yield segmentation(series.frames, voxels, edition)
        except Exception as error:  # the report still goes out. pydicom's messages may quote a tag
            reason = error if isinstance(error, ScanError) else type(error).__name__
            log.warning("exam %s: a series' mask is not sent: %s", edition.key, reason)


def _file(revision: int, index: int) -> str:
    return f"{revision}-{index}.jpg"


def _jpeg(one: KeyImage) -> bytes:
    return cv2.imencode(".jpg", one.picture, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes()


def _listed(pictures: list[KeyImage], revision: int) -> list[Record]:
    return [
        {"file": _file(revision, index), "caption": one.caption, "series_uid": one.series.series_uid}
        for index, one in enumerate(pictures)
    ]


def _carried_over(earlier: Record, study: StudyResult | None) -> list[Record]:
    """The key images of tumours whose own images are gone, and can't be drawn again."""
    uids = {one.series_uid for one in study.series if one.is_tumour and one.scan is None} if study else set()
    return [one for one in earlier.get("key_images", ()) if one["series_uid"] in uids]


def _message(key: str, record: Record) -> bytes:
    """Without a watched file's path, which often holds a name."""
    facts = json.loads(summary.columns(record)["summary"])
    del facts["origin"], facts["key_images"], facts["description"]
    return json.dumps({"key": key} | facts).encode()
