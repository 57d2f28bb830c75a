"""Tell whether a DICOM image is known to show another part of the body. A word that is not known says nothing."""

import re
import unicodedata
from functools import cache

from bt_runtime.reasons import ReasonCode
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.scans.refusal import Refusal


def _plain(text: str) -> str:
    """In upper case, without accents."""
    letters = unicodedata.normalize("NFKD", text.upper())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _any_of(stems: str, words: str) -> re.Pattern[str]:
    """Stems count anywhere, and words only whole."""
    any_stem, any_word = ("|".join(_plain(listed).split()) for listed in (stems, words))
    return re.compile(f"{any_stem}|(?<![A-Z])({any_word})S?(?![A-Z])")


# Brain, head, head and neck, skull and pituitary, in SNOMED CT and in SNOMED RT.
_HEAD_CODES = frozenset(
    ("12738006", "69536005", "774007", "89546000", "56329008", "T-A0100", "T-D1100", "T-D1000", "T-11100", "T-B1000")
)
# DICOM's terms, and those of scanners in other languages. The head's only matter beside another's: "head and neck".
_HEAD = _any_of(
    stems="""HEAD BRAIN SKULL CRANI CEREB ENCEPH ENCEFAL PITUITAR HYPOPHYS SELLA AUDITORY ORBIT WILLIS KOPF HIRN HERSEN
        頭 头 脳 脑 腦 두부 두경 머리 뇌 ГОЛОВ""",
    words="IAC IAM EAR NEURO SCHADEL SCHAEDEL TETE CRANE CRANEO CERVEAU CABEZA CABECA TESTA HOOFD",
)
_HEAD_OF_A_BONE = re.compile(r"HEAD OF|(FEMORAL|HUMERAL|RADIAL) HEAD|(FEMUR|HUFT|HUMERUS)KOPF|骨[頭头]")
_ELSEWHERE = _any_of(
    stems="""ABDOM PELVI SPINE SPINAL VERTEBR LUMBAR LOMBA SACR COCCY CERVIC CERVIX THORA TORAX TORAC CHEST BREAST
        CARDI HEART AORT LIVER HEPAT KIDNEY RENAL PANCREA SPLEEN BLADDER BILIARY BOWEL INTESTIN COLON RECTUM STOMACH
        ESOPHAG PROSTAT OVAR VAGIN SCROT TESTIS PENIS FETUS PLACENTA THYROID LARYN TRACHEA MEDIASTIN CLAVIC
        SCAPULA AXILLA SHOULDER HUMER ELBOW FOREARM WRIST FINGER THUMB EXTREMIT FEMUR FEMORAL THIGH KNEE PATELLA TIBIA
        FIBULA ANKLE CALCANE BUTTOCK WHOLEBODY WIRBEL BECKEN SCHULTER SCHENKEL ELLENBOGEN HANDGELENK SPRUNGGELENK
        KNIE HUFT RACHIS COLUMNA COLUNA WERVEL MAMMA UTERUS UTERO STERNUM STERNOCLAV
        膝 肩 肘 腰 腹 胸 骨盤 骨盆 盆腔 脊 椎 頸 頚 颈 肝 腎 肾 膵 胰 心臓 心脏
        乳房 乳腺 前立腺 前列腺 子宮 子宫 股 髋 踝 腿 肢 手関節 手指 手腕 手部 足
        무릎 어깨 척추 요추 경추 복부 골반 흉부 유방 심장 전립선
        КОЛЕН ПЛЕЧ ПОЗВОНОЧ БРЮШ ЖИВОТ ГРУД СЕРДЦ ПЕЧЕН ПРОСТАТ ШЕЯ СТОПА КИСТЬ""",
    words="""NECK LUNG RIB BACK ARM UPRARM HAND HIP HIPJOINT SIJOINT LEG LOWERLEG UPPERLEG LIMB UPPERLIMB LOWERLIMB
        CALF FOOT FEET TOE ANUS ILIUM RADIUS ULNA CAROTID BODY HALS HWS BWS LWS BRUST HERZ LEBER NIERE BAUCH FUSS BEIN
        COU GENOU EPAULE COUDE POIGNET HANCHE CUISSE JAMBE CHEVILLE PIED BASSIN SEIN COEUR FOIE CUELLO RODILLA HOMBRO
        CODO MUNECA MANO CADERA MUSLO PIERNA TOBILLO PIE MAMA CORAZON HIGADO COLLO GINOCCHIO SPALLA GOMITO POLSO ANCA
        CAVIGLIA PIEDE ADDOME BACINO CUORE FEGATO JOELHO OMBRO QUADRIL TORNOZELO SCHOUDER HEUP ENKEL VOET BUIK
        BEKKEN""",
)


def why_not_head(tags: Tags) -> Refusal | None:
    """None for the head, and when the tags don't say."""
    regions = tags.items("AnatomicRegionSequence")
    codes = [region.text("CodeValue") for region in regions]
    names = [tags.text("BodyPartExamined"), *(region.text("CodeMeaning") for region in regions)]
    if _HEAD_CODES.intersection(codes) or any(map(_is_head, names)):
        return None
    if not any(map(_is_elsewhere, names)):
        names = [_meanings().get(code, "") for code in codes if code]
    if elsewhere := [name for name in names if _is_elsewhere(name) and not _is_head(name)]:
        return Refusal(ReasonCode.NOT_HEAD, f"not the head: the body part examined is {elsewhere[0].upper()[:64]}")
    return None


def _is_head(name: str) -> bool:
    return bool(_HEAD.search(_HEAD_OF_A_BONE.sub("", _plain(name))))


def _is_elsewhere(name: str) -> bool:
    return bool(_ELSEWHERE.search(_plain(name)) or _HEAD_OF_A_BONE.search(_plain(name)))


@cache
def _meanings() -> dict[str, str]:
    """The English names of DICOM's anatomic regions, by their codes in SNOMED CT and in SNOMED RT."""
    from pydicom.sr.codedict import Collection  # slow to load
    from pydicom.sr.coding import snomed_mapping  # type: ignore[attr-defined]

    meanings = {code.value: code.meaning for code in Collection("CID4").concepts.values()}
    return meanings | {old: meanings[code] for old, code in snomed_mapping["SRT"].items() if code in meanings}
