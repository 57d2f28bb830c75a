"""The worklist's data: exams, the most urgent first."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from bt_runtime.reports.urgency import Rank, rank_of
from bt_runtime.serve import summary
from bt_runtime.serve.catalogue import Exam
from bt_runtime.serve.spool import Spool

PAGE_SIZE = 50
# What was set aside needs a person, whatever an earlier revision said, and what waits has no rank of its own yet.
_URGENCY = (
    f"max(urgency, case when failed is not null then {Rank.UNREADABLE.score} "
    f"when revision = 0 then {Rank.WAITING.score} else 0 end)"
)


def listing(spool: Spool, search: str, with_seen: bool, offset: int) -> dict[str, Any]:
    """One page. Every word of the search must occur."""
    words = summary.searchable(search).split()[:16]
    condition = " and ".join(["(? or not is_seen)", *["instr(search || ' ' || key, ?)"] * len(words)])
    order = f"order by is_seen, {_URGENCY} desc, arrived_at limit {PAGE_SIZE} offset ?"
    exams = spool.catalogue.where(f"{condition} {order}", with_seen, *words, offset)
    total = spool.catalogue.total("1", condition, with_seen, *words)
    return {"total": total, "offset": offset, "exams": [_described(spool, exam) for exam in exams]}


def key_image(spool: Spool, key: str, name: str) -> Path | None:
    """Only what the exam's summary lists."""
    exam = spool.catalogue.get(key)
    listed = [one["file"] for one in json.loads(exam.summary).get("key_images", ())] if exam else []
    return spool.results / key / name if name in listed else None


def _described(spool: Spool, exam: Exam) -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(exam.summary)
    rank = rank_of(exam.urgency) if exam.revision else Rank.WAITING
    set_aside, can_retry = None, False
    if exam.failed:
        paths = list((spool.failed / exam.failed).glob("*"))
        reasons = [path.read_text("utf-8", "replace").strip() for path in paths if path.name == "reason.txt"]
        set_aside, can_retry = "".join(reasons) or "no reason was kept", len(paths) > len(reasons)
        rank = max(rank, Rank.UNREADABLE, key=lambda one: one.score)
    if exam.is_bare:
        facts["key_images"] = []
    return facts | {
        "key": exam.key,
        "received": datetime.fromtimestamp(exam.arrived_at).astimezone().isoformat(timespec="seconds"),
        "rank": rank.title,
        "is_arriving": bool(exam.is_due),
        "is_seen": bool(exam.is_seen),
        "delivery": exam.delivery,
        "set_aside": set_aside,
        "can_retry": can_retry,
    }
