"""Split slices into training and validation sets by group, leaving out the test fold."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold

from bt_export.data.copies import have_copy, near_copies
from bt_export.data.dataset import NO_FOLD, Slices
from bt_export.data.listing import TEST_FOLD
from bt_export.errors import DataError

log = logging.getLogger(__name__)

_VALIDATION_SHARE = 0.125
_SERIES_VALIDATION_SHARE = 0.17  # the series head is fitted on these alone
_LEAST_SITE_GROUPS = 3  # a smaller site is worth more to training
Rows = NDArray[np.bool_]  # passed around in place of slices, as each selection copies their pixels


def split(
    slices: Slices,
    classes: tuple[str, ...],
    validation_fold: int | None,
    seed: int,
    keep_copies: bool = False,
    validation_sites: Sequence[str] = (),
) -> tuple[Slices, Slices]:
    """Training and validation slices. Validation is the given fold, or else a share of each label's groups.

    The `validation_sites` go to validation whole, beside those.
    """
    if validation_fold == TEST_FOLD:
        raise DataError(f"fold {TEST_FOLD} is the test set; validate on another")
    slices, usable = _outside_test(slices, keep_copies)
    if validation_fold is None:
        held = _draw_groups(slices, usable, seed)
    else:
        held = slices.groups[usable & (slices.folds == validation_fold)].tolist()
    for site in validation_sites:
        if not (at_site := usable & (slices.sites == site)).any():
            known = ", ".join(sorted(set(slices.sites[usable]) - {""})) or "none"
            raise DataError(f"found no site {site!r} outside the test fold; the manifests have: {known}")
        held += slices.groups[at_site].tolist()
    in_validation = usable & np.isin(slices.groups.astype(str), held)
    parts = slices[_apart_from(slices, usable, in_validation, "validation", keep_copies)], slices[in_validation]
    for name, part in zip(("training", "validation"), parts, strict=True):
        present = part.allowed[part.allowed.sum(axis=1) == 1].any(axis=0)
        if not present.all():
            raise DataError(
                f"the {name} set has no slice of {classes[int(present.argmin())]!r}; "
                "each class needs groups outside the test fold for both training and validation"
            )
    return parts


def as_published(slices: Slices) -> Slices:
    """The publisher's test set, and every image a group of its own, as the papers have it. This leaks."""
    if not (slices.published == "test").any():
        raise DataError("the publisher's split needs a `Testing` folder, or a `split` column with `test` in it")
    return replace(by_image(slices), folds=np.where(slices.published == "test", TEST_FOLD, NO_FOLD))


def by_image(slices: Slices) -> Slices:
    """Every image a group of its own. This leaks."""
    return replace(slices, groups=slices.sources)


def hold_out(
    slices: Slices, classes: tuple[str, ...], count: int, index: int, seed: int, keep_copies: bool = False
) -> tuple[Slices, Slices]:
    """For cross-validation: all but one of `count` parts of the groups outside the test fold, and that part."""
    slices, usable = _outside_test(slices, keep_copies)
    slices = slices[usable]
    for name, rows in zip(classes, (slices.allowed & (slices.allowed.sum(1, keepdims=True) == 1)).T, strict=True):
        if (groups := len(set(slices.groups[rows]))) < count:
            raise DataError(f"{name!r} has {groups} groups outside the test fold, too few for {count} folds")
    kinds = np.unique(np.column_stack([slices.allowed, slices.from_volume]), axis=0, return_inverse=True)[1]
    folds = StratifiedGroupKFold(count, shuffle=True, random_state=seed).split(kinds, kinds, slices.groups.astype(str))
    held = np.isin(np.arange(len(slices)), list(folds)[index][1])
    return slices[_apart_from(slices, ~held, held, "held-out", keep_copies)], slices[held]


def _outside_test(slices: Slices, keep_copies: bool = False) -> tuple[Slices, Rows]:
    """All the slices, now with groups, and which of them may be used."""
    slices = _with_groups(slices)
    _check_folds(slices)
    in_test = slices.folds == TEST_FOLD
    return slices, _apart_from(slices, ~in_test, in_test, "test", keep_copies)


def _apart_from(slices: Slices, rows: Rows, held: Rows, name: str, keep_copies: bool = False) -> Rows:
    """A copy goes without its group: near-empty slices of two people can match, and would chain whole data sets."""
    rows = rows & ~held
    leaking = rows & np.isin(slices.groups.astype(str), slices.groups[held].astype(str))
    if not keep_copies:
        asked = rows & ~slices.from_series  # healthy heads are alike enough to pass for copies
        leaking[asked] |= have_copy(slices.images, asked, held)
    if leaking.any():
        log.warning("left out %d slices that have their group or a copy in the %s set", leaking.sum(), name)
    return rows & ~leaking


def _check_folds(slices: Slices) -> None:
    first: dict[str, int] = {}
    for group, fold in zip(slices.groups, slices.folds.tolist(), strict=True):
        if fold != NO_FOLD and first.setdefault(group, fold) != fold and not group.startswith("\t"):
            raise DataError(f"group {group} is in both fold {first[group]} and fold {fold}; give it one")


def _draw_groups(slices: Slices, rows: Rows, seed: int) -> list[str]:
    """Draw within each kind of group, so that rare labels, whole heads and their sites are represented."""
    names, first, sizes = np.unique(slices.groups[rows].astype(str), return_index=True, return_counts=True)
    sites = np.unique(np.where(slices.from_series, slices.sites, "").astype(str), return_inverse=True)[1]
    kinds = np.column_stack([slices.allowed, slices.from_volume, sites, slices.from_series])[rows][first]
    rng, held = np.random.default_rng(seed), []
    for kind in np.unique(kinds, axis=0):
        members = rng.permutation(np.flatnonzero((kinds == kind).all(axis=1)))
        *_, site, is_series = kind
        if site and len(members) < _LEAST_SITE_GROUPS:
            continue
        before = np.cumsum(sizes[members]) - sizes[members]
        wanted = before < (_SERIES_VALIDATION_SHARE if is_series else _VALIDATION_SHARE) * sizes[members].sum()
        held += names[members[:-1][wanted[:-1]]].tolist()  # one group always stays for training
    return held


def _with_groups(slices: Slices) -> Slices:
    """Slices without a group are grouped with their near-copies, under names that no manifest can hold."""
    unknown = slices.groups == ""
    if not unknown.any():
        return slices
    groups = slices.groups.copy()
    groups[unknown] = [f"\t{cluster}" for cluster in near_copies(slices.images[unknown])]
    return replace(slices, groups=groups)
