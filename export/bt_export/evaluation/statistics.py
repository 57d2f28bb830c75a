"""Intervals and tests. Slices of one patient are not independent, so resampling is by group."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

RESAMPLES = 2000
_EXACT_BELOW = 25  # discordant pairs


def wilson(successes: int, count: int) -> tuple[float, float] | None:
    """The 95 % interval of a share, if every case were independent."""
    if not count:
        return None
    interval = stats.binomtest(successes, count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


class Resampled(NamedTuple):
    """A measure from `least` to 1: on the sample, and then on each of its resamples."""

    values: NDArray[Any]
    groups: int  # how many it rests on
    least: float = 0.0

    def estimate(self) -> dict[str, Any]:
        """The value and a 95 % interval; None where undefined.

        Resampling can't show what the sample never held, so 8 of 8 would get an interval of no width. Each limit
        therefore allows for one more group, as bad or as good as can be. For a share of independent cases, that is
        close to the exact interval of Clopper and Pearson, and equal to it at the ends.
        """
        resampled = self.values[1:][~np.isnan(self.values[1:])]
        if np.isnan(self.values[0]) or not len(resampled):
            return {"value": None, "bootstrap": None}
        # That group's weight follows Beta(1, groups). Evenly spaced quantiles of it add no noise of their own.
        ranks = np.random.default_rng(0).permutation(np.linspace(0, 1, RESAMPLES))
        weight = 1 - ranks ** (1 / self.groups)
        rest = np.resize(resampled, RESAMPLES) * (1 - weight)
        low, high = np.percentile(rest + weight * self.least, 2.5), np.percentile(rest + weight, 97.5)
        return {"value": float(self.values[0]), "bootstrap": [float(low), min(float(high), 1.0)]}

    def percentiles(self) -> dict[str, Any]:
        """The same without that one more group, for a measure that varies from case to case, as Dice does."""
        return {"value": float(self.values[0]), "bootstrap": np.nanpercentile(self.values[1:], (2.5, 97.5)).tolist()}


class Bootstrap:
    """Resamples of whole groups. Row 0 of everything is the sample itself."""

    def __init__(self, groups: NDArray[Any]) -> None:
        names, self._index = np.unique(groups, return_inverse=True)
        self._counts = np.ones((1 + RESAMPLES, len(names)), np.float32)
        if len(names):
            even = np.full(len(names), 1 / len(names))
            self._counts[1:] = np.random.default_rng(0).multinomial(len(names), even, RESAMPLES)

    def groups(self, among: NDArray[np.bool_]) -> int:
        """How many groups these cases belong to."""
        return len(np.unique(self._index[among]))

    def weights(self, resamples: int) -> NDArray[Any]:
        """How often each case is in each of the first resamples."""
        return self._counts[: 1 + resamples, self._index]

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        """Over the cases of each resample."""
        by_group = np.zeros((self._counts.shape[1], *values.shape[1:]), np.float32)
        np.add.at(by_group, self._index, values)
        return np.tensordot(self._counts, by_group, 1).astype(float)

    def mean(self, values: NDArray[Any], among: NDArray[np.bool_] | None = None, least: float = 0.0) -> Resampled:
        """Of values from `least` to 1."""
        among = np.ones(len(values), bool) if among is None else among
        return Resampled(ratio(self.sums(values * among), self.sums(among)), self.groups(among), least)

    def share(self, hits: NDArray[np.bool_], among: NDArray[np.bool_] | None = None) -> dict[str, Any]:
        """With its counts, and Wilson's interval too."""
        among = np.ones(len(hits), bool) if among is None else among
        successes, count = int((hits & among).sum()), int(among.sum())
        counts = {"hits": successes, "count": count, "groups": self.groups(among)}
        return self.mean(hits, among).estimate() | {"wilson": wilson(successes, count)} | counts


def ratio(above: NDArray[Any], below: NDArray[Any]) -> NDArray[Any]:
    """NaN where there is nothing to divide by."""
    return np.asarray(np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0))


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
    differences = bootstrap.mean(second.astype(int) - first, least=-1)
    test = mcnemar(int((first & ~second).sum()), int((second & ~first).sum()))
    return {"difference": differences.estimate(), "mcnemar": test}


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
