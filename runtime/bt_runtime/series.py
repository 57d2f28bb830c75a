"""Gather classified slices into series, keeping results in input order."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bt_runtime.decide import judge_series
from bt_runtime.decision.results import Result
from bt_runtime.model import ModelInfo
from bt_runtime.scans.geometry import Plane, dot
from bt_runtime.scans.slices import Place, Refusal

_PARALLEL_COSINE = 0.996  # five degrees


class Classified(NamedTuple):
    result: Result
    place: Place | None = None
    refusal: Refusal | None = None  # the reader's, if it gave no pixels
    digest: int = 0  # of the pixels


class _Member(NamedTuple):
    result: Result
    place: Place
    kind: tuple[tuple[str, str], ...]  # what sets it apart, other than its plane
    digest: int


class Gatherer:
    """A DICOM series may lie anywhere under a folder, so from its first slice on, results wait for `finish`."""

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._waiting: list[Result | list[_Member]] = []
        self._stacks: dict[str, list[_Member]] = {}
        self._orphans: defaultdict[str, list[str]] = defaultdict(list)
        self._source: str | None = None
        self._in_dicom = False

    def add(self, one: Classified) -> Iterator[Result]:
        result, place, refusal, digest = one
        if self._waiting and not self._in_dicom and (result.source != self._source or not result.frame):
            yield from self._release()
        self._source = result.source
        if place is None:
            if refusal and refusal.orphan:
                self._orphans[_folder(result.source)].append(result.source)
            if self._waiting:
                self._waiting.append(result)
            else:
                yield result
            return
        self._in_dicom |= place.series_uid is not None
        if place.stack not in self._stacks:
            self._waiting.append(self._stacks.setdefault(place.stack, []))
        rejection = (("rejected as", refusal.reason),) if refusal and refusal.kind == "rejected" else ()
        self._stacks[place.stack].append(_Member(result, place, place.traits + rejection, digest))

    def finish(self) -> Iterator[Result]:
        yield from self._release()
        self._orphans.clear()

    def _release(self) -> Iterator[Result]:
        waiting, self._waiting, self._stacks, self._in_dicom = self._waiting, [], {}, False
        for item in waiting:
            if isinstance(item, Result):
                yield item
            else:
                yield from self._results(item)

    def _results(self, members: list[_Member]) -> Iterator[Result]:
        first = members[0].place
        unread = [member.result.source for member in members if member.result.status == "error"]
        if first.series_uid:
            unread += [path for at in {_folder(m.result.source) for m in members} for path in self._orphans.get(at, ())]
        faults = [f"{len(unread)} of its files could not be read, such as {min(unread)}"] if unread else []
        parts = list(_parts(members))
        for number, (part, differences, notes) in enumerate(parts, 1):
            if len(parts) > 1:
                notes.append(f"part {number} of {len(parts)} of a series that was separated: {differences}")
            slices = [member.result for member in part]
            if len(slices) == 1 and not (faults and slices[0].probabilities):
                result = slices[0]
            else:
                result = judge_series(self._info, _common_source([one.source for one in slices]), slices, faults)
            all_notes = dict.fromkeys((*notes, *(note for one in slices for note in one.notes)))
            yield replace(result, notes=tuple(all_notes), study_uid=first.study_uid, series_uid=first.series_uid)


def _parts(members: list[_Member]) -> Iterator[tuple[list[_Member], str, list[str]]]:
    """Each acquisition in spatial order, the largest first, with what sets it apart and what was done to it."""
    planes: list[Plane] = []
    groups: defaultdict[tuple[Plane | None, tuple[tuple[str, str], ...]], list[_Member]] = defaultdict(list)
    for member in members:
        plane = member.place.plane
        if plane is not None:
            known = next((p for p in planes if abs(dot(p.normal, plane.normal)) > _PARALLEL_COSINE), None)
            if known is None:
                planes.append(plane)
            plane = known or plane
        groups[plane, member.kind].append(member)
    shared = set.intersection(*(set(kind) for _, kind in groups))
    for (plane, kind), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        differences = [f"{name} {value}" for name, value in kind if (name, value) not in shared]
        if len({plane for plane, _ in groups}) > 1:
            differences.append(f"{plane.name if plane else 'unknown'} plane")
        unique = _without_copies(group)
        notes = [f"left out {len(group) - len(unique)} repeated copies of slices"] if len(unique) < len(group) else []
        repeats = _in_spatial_order(unique)
        if repeats is None:
            repeats = [sorted(unique, key=_instance_order)]
            if len(unique) > 1:
                notes.append("no positions tell the slices apart; they are in the order of their numbers")
        for number, repeat in enumerate(repeats, 1):
            repetition = [f"repetition {number}"] if len(repeats) > 1 else []
            yield repeat, ", ".join(differences + repetition), notes.copy()


def _without_copies(members: list[_Member]) -> list[_Member]:
    """A copy shares two of place, instance and pixels. One is not enough: anonymisers give many slices one UID."""
    seen: set[tuple[object, ...]] = set()
    unique = []
    for member in members:
        result, position = member.result, member.result.position_mm
        instance = (result.instance_uid or result.source, member.place.number, result.frame, result.status == "error")
        keys: set[tuple[object, ...]] = {(instance, position, member.digest if position is None else None)}
        if position is not None and member.digest:
            keys.add((position, member.digest))
        if not keys & seen:
            unique.append(member)
        seen |= keys
    return unique


def _in_spatial_order(members: list[_Member]) -> list[list[_Member]] | None:
    """One list for each time that the positions were scanned; None if they are missing or all the same."""
    positions = {member.result.position_mm for member in members}
    if None in positions or len(positions) == 1:
        return None
    seen: Counter[float | None] = Counter()
    instances: set[tuple[float | None, str | None]] = set()
    repeats: defaultdict[int, list[_Member]] = defaultdict(list)
    for member in sorted(members, key=lambda m: (m.result.position_mm, m.result.status == "error", _instance_order(m))):
        at = member.result.position_mm
        is_damaged_copy = member.result.status == "error" and (at, member.result.instance_uid) in instances
        instances.add((at, member.result.instance_uid))
        seen[at] += not is_damaged_copy
        repeats[seen[at]].append(member)
    return list(repeats.values())


def _instance_order(member: _Member) -> tuple[int, int]:
    return member.place.number, member.result.frame or 0


def _folder(source: str) -> str:
    return os.path.dirname(source)


def _common_source(sources: list[str]) -> str:
    """The one file, or the deepest folder that holds them all."""
    shared = os.path.commonprefix(sources)  # noqa: RUF071 - unlike commonpath, it keeps the path as given
    return shared if len(set(sources)) == 1 else _folder(shared) or os.curdir
