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
from bt_runtime.serve.reports import reference, report, withdrawal
from bt_runtime.serve.spool import Record, Spool

log = logging.getLogger(__name__)

_PICTURE_SIZE = 512


class Revision(NamedTuple):
    record: Record
    files: dict[Path, bytes]


def make_revision(
    spool: Spool,
    config: Config,
    model: Loaded,
    key: str,
    earlier: Record,
    known: Record,
    answered: Answered,
    heading: Heading | None,
) -> Revision:
    """`known` holds the keys of the new record that the caller has worked out."""
    info, number, folder = model.classifier.info, earlier["revision"] + 1, spool.results / key
    study = answered.study
    had_answer = bool(earlier.get("is_withdrawn") or (earlier.get("study") or {}).get("label"))
    is_withdrawn = study is None or (study.label is None and had_answer)
    pictures = key_images(study, info, _PICTURE_SIZE) if study else []
    files = {folder / _file(number, index): _jpeg(one) for index, one in enumerate(pictures)}
    facts = study.to_dict() if study else {"series": []}
    record: Record = known | {
        "revision": number,
        "origin": spool.origin(key) or earlier.get("origin"),
        "model": f"{info.name} {model.version}",
        "accession_number": heading and heading.text("AccessionNumber"),
        "description": heading and heading.text("StudyDescription"),
        "is_withdrawn": is_withdrawn,
        "results": facts.pop("series"),
        "study": facts,
        "key_images": _listed(pictures, number) + _carried_over(earlier, study),
        "heading": heading and f"{number}.dcm",
        "reports": earlier["reports"],
    }
    if heading:
        files[folder / record["heading"]] = heading.to_bytes()

    sent: list[tuple[bytes, int, str]] = []
    if config.send_to and heading and (earlier["reports"] if is_withdrawn else study and study.label):
        replaces = [one["reference"] for one in earlier["reports"]]
        time = datetime.fromtimestamp(spool.clock())
        edition = Edition(key, known["fingerprint"], number, time, info, model.version, heading, replaces)
        if study is None or is_withdrawn:
            documents = [withdrawal(edition)]
        else:
            documents = [report(study, pictures, edition), *captures(study, pictures, edition)]
            documents += _segmentations(answered.masks, edition)
        record["reports"] = [*earlier["reports"], {"reference": reference(documents[0])}]
        sent += [(encoded(one), index, outbox.DICOM) for index, one in enumerate(documents)]
    # Whoever was told of a finding is also told what became of it.
    record["has_had_finding"] = bool(earlier.get("has_had_finding") or (study and study.is_tumour))
    if config.webhook and record["has_had_finding"]:
        sent.append((_message(key, record), 0, outbox.WEBHOOK))
    record["is_sent"] = bool(sent)
    files |= {spool.outbox.folder / outbox.name_for(key, number, index, ending): data for data, index, ending in sent}
    return Revision(record, files)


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
