"""Tell from its tags whether a DICOM object is an anatomical MR image, and which acquisition of its series it is."""

import re

from bt_runtime.reasons import ReasonCode
from bt_runtime.scans import descriptions
from bt_runtime.scans.descriptions import (
    DIFFUSION,
    FIELD_MAP,
    FUNCTIONAL,
    LOCALISER,
    MAP,
    PERFUSION,
    PHASE,
    PROJECTION,
    SUBTRACTION,
    spaced,
)
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.scans.refusal import Refusal

# MR, enhanced MR, enhanced colour MR and legacy converted enhanced MR image storage.
MR_IMAGES = frozenset(f"1.2.840.10008.5.1.4.1.1.4{ending}" for ending in ("", ".1", ".3", ".4"))

_ECHO_PLANAR = "an echo-planar series, as of diffusion, perfusion or fMRI"
_DYNAMIC, _FLOW = "a dynamic series", "a flow series"
_REAL, _IMAGINARY = "the real part of an image", "the imaginary part of an image"
# One such slice shows how the whole series was acquired. A projection or a map may lie among its anatomical sources.
_OF_SERIES = frozenset((DIFFUSION, FUNCTIONAL, PERFUSION, FIELD_MAP, _ECHO_PLANAR, _DYNAMIC, _FLOW))

# Whole values of ImageType, FrameType, AcquisitionContrast and ComplexImageComponent. The first kind to match is named.
_TYPES = {
    DIFFUSION: r"DIFFUSION.*|DWI|DTI|[DE]?ADC( MAP)?|FA( MAP)?|COLFA|TRACEW?|TENSOR.*|ISOTROPIC|ISODWI",
    PERFUSION: r"PERFUSION.*|P?C?ASL|(R|REL)?CB[FV]|R?MTT|TTP|TMAX|PBP|GBP|KTRANS",
    FUNCTIONAL: r"FMRI|BOLD|T ?TEST|Z SCORE|GLM",
    FIELD_MAP: r"(FIELD|B0|B1) ?MAP|B0|B1",
    _FLOW: r"FLOW ENCODED|VELOCITY.*",
    LOCALISER: r"LOCALI[SZ]ER|SCOUT|SURVEY",
    "a screen capture": r"SCREEN ?SAVE",
    PROJECTION: r"(.* )?(MIP|MINIP|MNIP|MAXIP|MIN IP|MAX IP)( .*)?|PJN|COLLAPSE|VRT|CSA VRT|VOLREN",
    SUBTRACTION: r"SUB|SUBTRACT.*",
    PHASE: r"P|PHASE|PHASE MAP",
    _IMAGINARY: r"I|IMAGINARY",
    MAP: r".*MAP|QUANTITY|QSM|FF|FAT FRAC.*",
    "a fat image": r"F|FAT",
    "a mosaic of several slices": r"MOSAIC|VFRAME",
}
# The vendors' names for their pulse sequences, such as Siemens' *ep_b1000t, GE's epiRT and Philips' DwiSE.
_SEQUENCES = {
    DIFFUSION: r"^(EP|RE|EZ) B\d|^DWI|^DTI",
    PERFUSION: r"ASL",
    FIELD_MAP: r"^FM[23]D|B[01] ?MAP",
    _ECHO_PLANAR: r"^EP(FID|SE|IR|[23]D)|^(MUX|FE|SE) ?EPI|^EPI(RT|2|\b)",
}
_SEQUENCE_TAGS = ("SequenceName", "PulseSequenceName", "GePulseSequence", "PhilipsTechnique")
_ANATOMICAL_ECHO_PLANAR = re.compile(r"FLAIR|GRASE|TGSE|SWI|SWAN|EPIMIX")
_REFORMAT = re.compile(r"\b(MPR|REFORMAT)")
_GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_GE_B_OFFSET = 10**9  # some releases add it
_LEAST_B, _MOST_B = 50, 50_000  # s/mm²; the gradients of anatomical series give a few
_LEAST_DYNAMIC_TIMES = 10  # a dynamic pituitary series has fewer, and each of them is a contrast T1
_TRAITS = {
    "EchoTime": "echo time",
    "EffectiveEchoTime": "echo time",
    "EchoNumbers": "echo",
    "DiffusionBValue": "b-value",
    "ComplexImageComponent": "component",
}


def sop_class(tags: Tags) -> str:
    """The UID of the kind of object."""
    return tags.text("SOPClassUID") or tags.text("MediaStorageSOPClassUID")


def why_not_mr(tags: Tags) -> Refusal | None:
    """None for an MR image, and when the tags don't say."""
    kind, modality = sop_class(tags), tags.text("Modality").upper()
    if kind and kind not in MR_IMAGES:
        import pydicom  # slow to load

        if (name := pydicom.uid.UID(kind).name) != kind:  # a private class has none, and goes by its modality
            return Refusal(ReasonCode.NOT_MR, f"not an MR image: its class is {name}")
    if modality not in ("MR", ""):
        return Refusal(ReasonCode.NOT_MR, f"not an MR image: its modality is {modality[:16]}")
    return None


def why_not_anatomical(tags: Tags) -> Refusal | None:
    """None for an anatomical slice, and when the tags don't say. The reason quotes no free text."""
    time_points = tags.integer("NumberOfTemporalPositions")
    findings = (
        ("its image type says", _kind_by_type(tags)),
        ("its b-value says", DIFFUSION if _is_diffusion_weighted(tags) else None),
        ("its description says", descriptions.kind_described(tags.text("SeriesDescription"))),
        ("its pulse sequence says", _kind_by_sequence(tags)),
        ("its time points say", _DYNAMIC if time_points >= _LEAST_DYNAMIC_TIMES else None),
    )
    refusals = [
        Refusal(ReasonCode.NOT_ANATOMICAL, f"not an anatomical image: {says} that it is {kind}", kind in _OF_SERIES)
        for says, kind in findings
        if kind
    ]
    if not refusals:
        return None
    return refusals[0]._replace(covers_series=any(refusal.covers_series for refusal in refusals))


def traits(tags: Tags) -> tuple[tuple[str, str], ...]:
    """What tells the acquisitions in one series apart."""
    found = ((name, tags.values(keyword)) for keyword, name in _TRAITS.items())
    return tuple((name, f"{v[0]:.4g}" if isinstance(v[0], float) else str(v[0])[:16]) for name, v in found if v)


def protocol(tags: Tags) -> tuple[str, ...]:
    """What tells two series in one folder apart, where their UIDs don't."""
    return tuple(tags.text(keyword) for keyword in ("SeriesNumber", "SeriesDescription", "RepetitionTime"))


def _is_diffusion_weighted(tags: Tags) -> bool:
    """A b-value of 0 says nothing: Philips gives it to every image."""
    keywords = ["DiffusionBValue", "SiemensBValue", "PhilipsBValue", "UihBValue"]
    b_values = [value for keyword in keywords for value in tags.numbers(keyword, 1) or ()]
    if tags.text("MRAcquisitionType") != "3D":  # GE's tag is a spare one, which 3-D sequences use otherwise
        b_values += [value % _GE_B_OFFSET for value in (tags.numbers("GeBValue", 4) or ())[:1]]
    return any(_LEAST_B <= value <= _MOST_B for value in b_values)


def _kind_by_type(tags: Tags) -> str | None:
    stated = (
        *(tags.values("FrameType") or tags.values("ImageType")),
        tags.text("AcquisitionContrast"),
        tags.text("ComplexImageComponent"),
        _GE_COMPONENTS.get(tags.integer("GeComponent"), ""),
    )
    types = {spaced(str(value)) for value in stated}
    for kind, pattern in _TYPES.items():
        if any(re.fullmatch(pattern, one) for one in types):
            return kind
    if "PROJECTION IMAGE" in types and not _is_reformat(tags, types):
        return PROJECTION
    if types & {"R", "REAL"} and not _is_inversion_recovery(tags, types):
        return _REAL
    return None


def _is_reformat(tags: Tags, types: set[str]) -> bool:
    """Siemens and Philips call a plain reformat a projection, and Philips says more only in its description."""
    is_philips = "PHILIPS" in tags.text("Manufacturer").upper()
    description = spaced(tags.text("SeriesDescription")) if is_philips else ""
    return any(map(_REFORMAT.search, (*types, description)))


def _is_inversion_recovery(tags: Tags, types: set[str]) -> bool:
    """Its real part is an anatomical image."""
    names = " ".join((*types, *map(str, tags.values("ScanningSequence")), _named(tags)))
    is_stated = tags.text("InversionRecovery") == "YES" or tags.integer("InversionTime") > 0
    return is_stated or bool(re.search(r"\b(T|PS)?IR(\b|\d)", names))


def _kind_by_sequence(tags: Tags) -> str | None:
    names = [spaced(tags.text(keyword)) for keyword in _SEQUENCE_TAGS]
    kind = next((kind for kind, pattern in _SEQUENCES.items() if any(re.search(pattern, one) for one in names)), None)
    if tags.text("ArterialSpinLabelingContrast") in ("CONTINUOUS", "PSEUDOCONTINUOUS", "PULSED"):
        return PERFUSION
    is_echo_planar = "EP" in tags.values("ScanningSequence") or tags.text("EchoPlanarPulseSequence") == "YES"
    if kind == _ECHO_PLANAR or (is_echo_planar and not kind):
        return None if _ANATOMICAL_ECHO_PLANAR.search(_named(tags)) else _ECHO_PLANAR
    return kind


def _named(tags: Tags) -> str:
    """The names of the series and of its pulse sequence."""
    return spaced(" ".join(tags.text(keyword) for keyword in ("SeriesDescription", *_SEQUENCE_TAGS)))
