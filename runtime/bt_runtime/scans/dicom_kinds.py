"""Tell from its tags whether a DICOM object is a brain MR image, and which acquisition of its series it is."""

import re

from pydicom.uid import UID

from bt_runtime.reasons import ReasonCode
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.scans.refusal import Refusal

# MR, enhanced MR, enhanced colour MR and legacy converted enhanced MR image storage.
MR_IMAGES = frozenset(f"1.2.840.10008.5.1.4.1.1.4{ending}" for ending in ("", ".1", ".3", ".4"))
# DICOM's terms for the head and its parts, and the words that scanners in other languages write.
_HEAD = re.compile(
    r"HEAD(?! OF)|BRAIN|SKULL|CRANI|CEREB|ENCEPH|ENCEFAL|PITUITAR|HYPOPHYS|SELLA|AUDITORY|ORBIT|WILLIS|KOPF|HIRN|HERSEN"
    r"|(?<![A-Z])(IAC|IAM|EAR|NEURO|SCH.{1,2}DEL|T.TE|CRANE|CRANEO|CERVEAU|CABE.A|TESTA|HOOFD)(?![A-Z])"
)
_UNSTATED = frozenset(("", "UNKNOWN", "NONE", "OTHER", "UNDEFINED", "UNSPECIFIED"))
_NOT_SLICES = {
    "LOCALIZER": "a localiser",
    "SCREEN SAVE": "a screen capture",
    "MOSAIC": "a mosaic of several slices",
    "PROJECTION IMAGE": "a projection",
    "MIP": "a projection",
    "P": "a phase image",
    "PHASE": "a phase image",
}
_TRAITS = {
    "EchoTime": "echo time",
    "EffectiveEchoTime": "echo time",
    "EchoNumbers": "echo",
    "DiffusionBValue": "b-value",
    "ComplexImageComponent": "component",
}


def sop_class(tags: Tags) -> str:
    return tags.text("SOPClassUID") or tags.text("MediaStorageSOPClassUID")


def why_not_head_mr(tags: Tags) -> Refusal | None:
    """None for an MR image of the head, and when the tags don't say."""
    kind, modality = sop_class(tags), tags.text("Modality").upper()
    name = UID(kind).name
    if kind not in MR_IMAGES and name != kind:  # a private class has no name, and goes by its modality
        return Refusal(ReasonCode.NOT_MR, f"not an MR image: its class is {name}")
    if modality not in ("MR", ""):
        return Refusal(ReasonCode.NOT_MR, f"not an MR image: its modality is {modality[:16]}")
    regions = (Tags.of(item).text("CodeMeaning") for item in tags.values("AnatomicRegionSequence"))
    parts = {tags.text("BodyPartExamined").upper(), *map(str.upper, regions)} - _UNSTATED
    if parts and not any(map(_HEAD.search, parts)):
        return Refusal(ReasonCode.NOT_HEAD, f"not the head: the body part examined is {min(parts)[:64]}")
    return None


def why_not_a_slice(tags: Tags) -> Refusal | None:
    for word in (*(tags.values("FrameType") or tags.values("ImageType")), tags.text("ComplexImageComponent")):
        if word in _NOT_SLICES:
            return Refusal(
                ReasonCode.NOT_ANATOMICAL,
                f"not an anatomical slice: its image type says that it is {_NOT_SLICES[word]}",
            )
    return None


def traits(tags: Tags) -> tuple[tuple[str, str], ...]:
    """What tells the acquisitions in one series apart."""
    found = ((name, tags.values(keyword)) for keyword, name in _TRAITS.items())
    return tuple((name, f"{v[0]:.4g}" if isinstance(v[0], float) else str(v[0])[:16]) for name, v in found if v)


def protocol(tags: Tags) -> tuple[str, ...]:
    """What tells two series in one folder apart, where their UIDs don't."""
    return tuple(tags.text(keyword) for keyword in ("SeriesNumber", "SeriesDescription", "RepetitionTime"))
