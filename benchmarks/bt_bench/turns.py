"""Time rivals in turns. What slows the machine for a while then slows them all, and their ratio stays."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

_PAUSE_SECONDS = 0.1  # an engine's idle threads spin for a while, and would take cores from the next in turn


class Ratio(NamedTuple):
    """Over the repeats."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio":
        """Each of our rates is set against theirs from the same repeat."""
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        return cls(median(ratios), min(ratios), max(ratios))

    @property
    def spread(self) -> str:
        return f"{self.least:.2f} to {self.most:.2f}"


def rates_in_turns(calls: Sequence[Callable[[], int]], repeats: int, turn_seconds: float) -> list[list[float]]:
    """For each call, which returns how much it did, that amount a second in each repeat. Warm them up first."""
    rates: list[list[float]] = [[] for _ in calls]
    for repeat in range(repeats):
        for place in range(len(calls)):
            index = (repeat + place) % len(calls)  # each gets to go first
            time.sleep(_PAUSE_SECONDS)
            started = time.perf_counter()
            done = calls[index]()
            while (seconds := time.perf_counter() - started) < turn_seconds:
                done += calls[index]()
            rates[index].append(done / seconds)
    return rates
