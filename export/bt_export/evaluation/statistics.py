"""Intervals and tests. Slices of one patient are not independent, so resampling is by group."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

RESAMPLES = 2000
_EXACT_BELOW = 25  # discordant pairs


def wilson(successes: int, count: int) -> tuple[float, float] | None:
    if not count:
        return None
    interval = stats.binomtest(successes, count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


class Bootstrap:
    """Resamples of whole groups. Row 0 of everything is the sample itself."""

    def __init__(self, groups: NDArray[Any]) -> None:
        names, self._index = np.unique(groups, return_inverse=True)
        even = np.full(len(names), 1 / len(names))
        draws = np.random.default_rng(0).multinomial(len(names), even, RESAMPLES)
        self._counts = np.vstack([np.ones(len(names)), draws]).astype(np.float32)

    def weights(self, resamples: int) -> NDArray[Any]:
        """How often each case is in each of the first resamples."""
        return self._counts[: 1 + resamples, self._index]

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        by_group = np.zeros((self._counts.shape[1], *values.shape[1:]), np.float32)
        np.add.at(by_group, self._index, values)
        return np.tensordot(self._counts, by_group, 1).astype(float)

    def share(self, hits: NDArray[np.bool_], among: NDArray[np.bool_] | None = None) -> dict[str, Any]:
        among = np.ones(len(hits), bool) if among is None else among
        successes, count = int((hits & among).sum()), int(among.sum())
        found = estimate(ratio(self.sums(hits & among), self.sums(among)))
        return found | {"wilson": wilson(successes, count), "count": count}


def ratio(above: NDArray[Any], below: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0))


def estimate(values: NDArray[Any]) -> dict[str, Any]:
    """From a measure on the sample and then on its resamples: the value and a 95 % interval; None where undefined."""
    resampled = values[1:][~np.isnan(values[1:])]
    if np.isnan(values[0]) or not len(resampled):
        return {"value": None, "bootstrap": None}
    return {"value": float(values[0]), "bootstrap": np.percentile(resampled, (2.5, 97.5)).tolist()}


def mcnemar(only_first: int, only_second: int) -> dict[str, Any]:
    """From the counts of cases that only one of two models gets right. With the continuity correction."""
    count = only_first + only_second
    chi_square = max(abs(only_first - only_second) - 1, 0) ** 2 / max(count, 1)
    p = (
        stats.chi2.sf(chi_square, 1)
        if count >= _EXACT_BELOW
        else stats.binomtest(only_first, count).pvalue
        if count
        else 1
    )
    return {"only_first": only_first, "only_second": only_second, "chi_square": chi_square, "p": float(p)}


def paired(first: NDArray[np.bool_], second: NDArray[np.bool_], bootstrap: Bootstrap) -> dict[str, Any]:
    """The second's accuracy less the first's."""
    differences = bootstrap.sums(second.astype(int) - first) / bootstrap.sums(np.ones(len(first)))
    test = mcnemar(int((first & ~second).sum()), int((second & ~first).sum()))
    return {"difference": estimate(differences), "mcnemar": test}


def friedman(names: Sequence[str], scores: NDArray[Any]) -> dict[str, Any] | None:
    """With Nemenyi's test of each pair. `scores` has a row for each block, such as a fold. None if too few."""
    blocks, count = scores.shape
    if count < 3 or blocks < 2:
        return None
    chi_square, p = stats.friedmanchisquare(*scores.T) if np.ptp(scores, axis=1).any() else (0, 1)
    ranks = stats.rankdata(-scores, axis=1).mean(axis=0)
    spread = np.sqrt(count * (count + 1) / (12 * blocks))
    pairs = [
        {
            "first": names[a],
            "second": names[b],
            "p": float(stats.studentized_range.sf(abs(ranks[a] - ranks[b]) / spread, count, np.inf)),
        }
        for a, b in combinations(range(count), 2)
    ]
    mean_ranks = dict(zip(names, ranks.tolist(), strict=True))
    return {"blocks": blocks, "chi_square": float(chi_square), "p": float(p), "mean_ranks": mean_ranks, "pairs": pairs}
