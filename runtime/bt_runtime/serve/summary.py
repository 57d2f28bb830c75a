"""What the catalogue keeps of an exam's record, so that the worklist never has to read one."""

import json
from typing import Any

from bt_runtime.decision import Result, judge_study
from bt_runtime.reports.urgency import urgency

_OF_SERIES = ("status", "label", "sequence", "tumour_probability", "reason")


def columns(record: dict[str, Any]) -> dict[str, Any]:
    """The catalogue's columns for a record of either format."""
    series = [Result.from_dict(one) for one in record["results"]]
    study = record.get("study") or (judge_study(series).to_dict() if series else {})  # format 1 has none
    leading = series[study["series_index"]] if study else None
    facts = {name: record.get(name) for name in ("accession_number", "description", "origin", "model", "revision")}
    facts |= {name: study.get(name) for name in ("status", "label", "tumour_probability", "reason", "study_uid")}
    facts |= {
        "status": "withdrawn" if record.get("is_withdrawn") else facts["status"],
        "notes": study.get("notes", []),
        "sequence": leading and leading.sequence,  # the size depends on it: contrast T1 shows only the core
        **_size(leading),
        "series": [{name: getattr(one, name) for name in _OF_SERIES} | _size(one) for one in series],
        "key_images": [{name: one[name] for name in ("file", "caption")} for one in record.get("key_images", ())],
    }
    searched = ("accession_number", "description", "origin", "study_uid", "status", "label")
    return {
        "revision": record["revision"],
        "has_answer": facts["label"] is not None,
        "urgency": urgency(str(facts["status"]), facts["label"], facts["tumour_probability"]).score,
        "search": searchable(" ".join(facts[name] or "" for name in searched)),
        "summary": json.dumps(facts),
    }


def _size(series: Result | None) -> dict[str, Any]:
    lesions = (series and series.lesions) or ()
    return {
        "lesions": len(lesions),
        "volume_ml": lesions[0].volume_ml if lesions else None,
        "diameter_mm": lesions[0].diameter_mm if lesions else None,
    }


def searchable(text: str) -> str:
    """As the catalogue compares it."""
    return text.casefold().encode(errors="backslashreplace").decode()


def files(record: dict[str, Any]) -> list[str]:
    """Those in the exam's folder of results that the record needs."""
    return [*filter(None, [record.get("heading")]), *(one["file"] for one in record.get("key_images", ()))]
