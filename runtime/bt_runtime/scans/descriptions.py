"""What the words that a person gave a series say of its kind. They count only where they can mean nothing else."""

import re

DIFFUSION, FUNCTIONAL, PERFUSION = "a diffusion series", "a functional series", "a perfusion series"
PROJECTION, SUBTRACTION, LOCALISER = "a projection", "a subtraction", "a localiser"
MAP, FIELD_MAP, PHASE = "a parameter map", "a field map", "a phase image"

_WORD = re.compile(r"[A-Z0-9]+")
# Beside one of these, a kind may only be named as a neighbour or a purpose: "T1 post DWI", "anatomy for fMRI".
_ANATOMICAL = re.compile(
    r"T[12]|FLAIR|MP2?RAGE|SPGR|BRAVO|\b(PDW?|STIR|DIR|CISS|FIESTA|SPACE|CUBE|TSE|FSE|ANAT\w*|STRUCT\w*)\b"
    r"|\b(POST|PRE|AFTER|BEFORE|FOR|NO|WITHOUT|GAD\w*|STEREO\w*|\w*NAV\w*|STEALTH)\b"
)
_ALWAYS = {
    MAP: r"\b[TR][12] ?(STAR )?MAP\b",
    PROJECTION: r"(?<!\bNO )(?<!\bNON )\b(MIP|MINIP|MNIP)( (SAG|COR|TRA|AX))?$",
    SUBTRACTION: r". SUB$",
}
_ALONE = {
    DIFFUSION: r"\b([DE]?DWI|DTI|DKI|DIFF|DIFFUSION|TRACEW|COLFA|[DE]?ADC)\b",
    FUNCTIONAL: r"\b((RS)?FMRI|BOLD|RESTING STATE)\b",
    PERFUSION: r"\b(PERF|PERFUSION|PWI|DSC|(3D|P|PC)?ASL|(R|REL)?CB[FV]|MTT|TTP|TMAX|KTRANS)\b",
    FIELD_MAP: r"\b(FIELD|B0|B1) ?MAP(PING)?\b",
    LOCALISER: r"\b(LOCALI[SZ]ER|\w*SCOUT|SURVEY|SMARTBRAIN|(3|TRI) ?PL(ANE)? LOC|CALIBRATION|ASSET CAL)\b",
    PROJECTION: r"\b(MIP|MINIP|MNIP)\b",
    SUBTRACTION: r"\bSUBTRACTION\b",
    PHASE: r"^PHA IMAGES$",
}


def spaced(text: str) -> str:
    """In upper case, with one space between words, whatever parted them."""
    return " ".join(_WORD.findall(text.upper()))


def names_anatomy(text: str) -> bool:
    """Whether it may well describe an anatomical series, whatever else it names."""
    return bool(_ANATOMICAL.search(spaced(text)))


def kind_described(description: str) -> str | None:
    """The kind of series that is not anatomical, if the description leaves no doubt."""
    words = spaced(description)
    for patterns in (_ALWAYS,) if names_anatomy(words) else (_ALWAYS, _ALONE):
        for kind, pattern in patterns.items():
            if re.search(pattern, words):
                return kind
    return None
