"""What every DICOM object that we make starts with: whose study it is, and which telling of its answer."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, cast

from pydicom import DataElement, Dataset, uid
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from bt_runtime import __version__
from bt_runtime.model import ModelInfo
from bt_runtime.scans import File, Frame, find_files
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.scans.formats import DICOM, sniff

PRODUCT = "bt-edge"
NOTICE = "For research use only. Not a medical device. No person has verified this result."
REFERENCES = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")

_REQUIRED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_COPIED = (*_REQUIRED, "IssuerOfPatientID", "StudyDescription")
_UTF_8 = "ISO_IR 192"
_ALWAYS_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_LOSSY_TAGS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
_LAST_TAG = Tag("LossyImageCompressionMethod")  # an enhanced file's frames are described later, and are slow to parse


@dataclass(frozen=True)
class Heading:
    """The patient and study tags of one image, so that a report never mixes two sources, and a reference to it."""

    tags: Dataset

    @classmethod
    def of_images(cls, images: Sequence[Path]) -> "Heading | None":
        """From the image that came last, which has any correction. None if they are not DICOM."""
        if not images:
            return None
        latest = max(images, key=lambda path: path.stat().st_mtime_ns)
        with latest.open("rb") as stream:
            return cls.read(latest) if sniff(stream)[0] == DICOM else None

    @classmethod
    def read(cls, path: Path) -> "Heading":
        (file,) = find_files(str(path))
        return cls.of_file(file)

    @classmethod
    def of_file(cls, file: File) -> "Heading":
        source, tags, path = header_of(file), Dataset(), Path(file.source)
        tags.SpecificCharacterSet = _UTF_8
        for keyword in (*_COPIED, *REFERENCES):  # as they are, however they are spelled, so that the PACS files them
            with contextlib.suppress(KeyError, ValueError, TypeError):
                value = source[keyword].value or ""
                setattr(tags, keyword, list(map(str, value)) if isinstance(value, MultiValue) else str(value))
        tags.SOPClassUID = tags.get("SOPClassUID") or uid.MRImageStorage
        tags.SOPInstanceUID = tags.get("SOPInstanceUID") or derived_uid(path.name)
        tags.SeriesInstanceUID = tags.get("SeriesInstanceUID") or derived_uid(path.parent)
        tags.StudyInstanceUID = tags.get("StudyInstanceUID") or derived_uid(tags.SeriesInstanceUID, "study")
        return cls(tags)

    def text(self, keyword: str) -> str | None:
        value = self.tags.get(keyword)
        return "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value or "") or None

    def values(self) -> list[str | None]:
        """Those that are copied."""
        return list(map(self.text, _COPIED))

    def to_bytes(self) -> bytes:
        """As `read` takes it."""
        self.tags.save_as(stream := io.BytesIO(), implicit_vr=False, little_endian=True)
        return stream.getvalue()


@dataclass(frozen=True)
class Edition:
    """One telling of an exam's answer. The same edition has the same UIDs, however often it is made."""

    key: str
    content: str  # stands for all that the answer follows from
    revision: int  # 0 outside the service, where an answer is told once
    time: datetime
    info: ModelInfo
    model_version: str
    heading: Heading
    replaces: Sequence[dict[str, str]]  # references to the reports of earlier revisions

    def uid(self, *names: object) -> str:
        return derived_uid(self.key, self.content, self.revision, *names)

    def evidence(self, **references: str | None) -> Dataset:
        """An image of the study, for highdicom, which would refuse the missing and misspelled tags of a real one."""
        own = {keyword: self.heading.tags[keyword].value for keyword in REFERENCES}
        return item(**own | {keyword: value for keyword, value in references.items() if value})

    def evidence_for(self, frame: Frame) -> Dataset:
        """The stored image that holds a slice."""
        return self.evidence(
            SOPClassUID=frame.sop_class,
            SOPInstanceUID=instance_uid_of(frame),
            SeriesInstanceUID=frame.identity.series_uid,
        )

    def equipment(self, finding: str) -> dict[str, Any]:
        """As highdicom's arguments. The description is what a PACS shows in its list of series."""
        ending = (f", rev {self.revision}" if self.revision else "") + ", RESEARCH USE ONLY"
        return {
            "manufacturer": PRODUCT,
            "manufacturer_model_name": short(self.info.name),
            "software_versions": [__version__, self.model_version],
            "series_description": short(f"{PRODUCT}: {finding}", 64 - len(ending)) + ending,
        }

    def stamp(self, dataset: Dataset) -> Dataset:
        """Give it the patient, the study and the time."""
        dataset.SpecificCharacterSet = _UTF_8
        for keyword in _COPIED:
            if keyword in self.heading.tags:
                element = self.heading.tags[keyword]
                dataset.add(DataElement(element.tag, element.VR, element.value))
            elif keyword in _REQUIRED:
                setattr(dataset, keyword, None)
        dataset.ContentDate = dataset.InstanceCreationDate = dataset.SeriesDate = f"{self.time:%Y%m%d}"
        dataset.ContentTime = dataset.InstanceCreationTime = dataset.SeriesTime = f"{self.time:%H%M%S}"
        return dataset


def model_version(info: ModelInfo, checksum: str) -> str:
    return f"{info.precision} {checksum[:12]}"


def header_of(file: File) -> Dataset:
    """As far as the tags that we copy."""
    stream, _ = file.open()
    with stream:
        return read_partial(cast(BinaryIO, stream), lambda tag, _vr, _length: tag > _LAST_TAG, force=True)


def instance_uid_of(frame: Frame) -> str:
    return frame.instance_uid or derived_uid(frame.file.name)


def inherit_losses(derived: Dataset, source: Dataset) -> None:
    """What the source's pixels have lost to compression, an image that is made from them has lost too."""
    if source.get("LossyImageCompression") == "01" or source.file_meta.get("TransferSyntaxUID") in _ALWAYS_LOSSY:
        for keyword in filter(source.__contains__, _LOSSY_TAGS):
            derived.add(source[keyword])
        derived.LossyImageCompression = "01"


def is_ours(tags: Tags) -> bool:
    return tags.text("Manufacturer") == PRODUCT


def item(**tags: Any) -> Dataset:
    """A data set with these values, by keyword."""
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def as_subject(reference: Dataset) -> Dataset:
    """With the patient and study tags that highdicom reads from an object's first source. `stamp` fills them in."""
    reference.update(item(**dict.fromkeys(_REQUIRED)))
    return reference


def encoded(dataset: Dataset) -> bytes:
    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def short(text: str, most: int = 64) -> str:
    """As DICOM's long string allows."""
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in text)[:most]


def derived_uid(*names: object) -> str:
    return uid.generate_uid(entropy_srcs=[PRODUCT, ascii(names)])
