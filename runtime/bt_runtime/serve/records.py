"""An exam's record, as `results/KEY.json` holds it. `revision.py` writes it."""

import json
from typing import Any

from bt_runtime.serve import summary

Record = dict[str, Any]

_KEYS = {"revision", "results", "images", "reports"}
_KEYS_SINCE_FORMAT_2 = {"study", "fingerprint", "series_images", "is_sent", "is_withdrawn"}


def blank_record(revision: int = 0) -> Record:
    """That of an exam of which nothing is known."""
    return {"revision": revision, "results": [], "reports": []}


def parse_record(data: bytes) -> Record:
    """Of either format. Raises ValueError if it is damaged."""
    try:
        record: Record = json.loads(data)
        needed = _KEYS if is_format_1(record) else _KEYS | _KEYS_SINCE_FORMAT_2
        if needed <= record.keys() and isinstance(record["revision"], int):
            summary.columns(record)
            summary.files(record)
            return record
    except (AttributeError, LookupError, TypeError):
        pass
    raise ValueError("the record is damaged")


def is_format_1(record: Record) -> bool:
    """Such a record is for one series, and doesn't say whose it is."""
    return record.keys().isdisjoint(_KEYS_SINCE_FORMAT_2)
