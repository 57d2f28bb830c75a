"""The one order of the report and the worklist: what a person should look at first."""

from enum import Enum
from typing import NamedTuple

from bt_runtime.decision import MORE_LIKELY_THAN_NOT


class Rank(Enum):
    """From the most urgent to the least."""

    TUMOUR = 14, "tumour"
    POSSIBLE_TUMOUR = 12, "possible tumour"
    UNREADABLE = 10, "unreadable or set aside"
    UNCERTAIN = 8, "uncertain"
    WAITING = 6, "waiting"
    REJECTED = 4, "rejected"
    WITHDRAWN = 2, "withdrawn"
    CLEAR = 0, "no finding"

    def __init__(self, score: int, title: str) -> None:
        self.score, self.title = score, title


class Urgency(NamedTuple):
    rank: Rank
    tumour_probability: float

    @property
    def score(self) -> float:
        """Higher is more urgent. The ranks are two apart, so a probability orders only within its own."""
        return self.rank.score + self.tumour_probability


_UNANSWERED = {"error": Rank.UNREADABLE, "rejected": Rank.REJECTED, "withdrawn": Rank.WITHDRAWN}


def urgency(status: str, label: str | None, tumour_probability: float | None) -> Urgency:
    """For a model without a background class, every label is a finding."""
    if status in _UNANSWERED or label is None:
        return Urgency(_UNANSWERED.get(status, Rank.UNREADABLE), 0)
    if tumour_probability is None or tumour_probability >= MORE_LIKELY_THAN_NOT:
        return Urgency(Rank.TUMOUR if status == "ok" else Rank.POSSIBLE_TUMOUR, tumour_probability or 0)
    return Urgency(Rank.CLEAR if status == "ok" else Rank.UNCERTAIN, tumour_probability)


def rank_of(score: float) -> Rank:
    return next(rank for rank in Rank if rank.score <= score)
