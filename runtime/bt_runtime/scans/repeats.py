"""Among DICOM slices that look alike: leave out the copies, and tell apart each time that the head was scanned."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bt_runtime.scans.frames import Frame
from bt_runtime.scans.geometry import usual_step_mm

MOST_REPEATS = 3  # of an anatomical series

_MOST_COMPARED = 8  # more slices than this in one place are not decoded to look for copies
_EVEN_SHARE, _STEP_TOLERANCE = 0.7, 0.1  # in one stack, this share of the steps are this near to the usual one
_LEAST_STEP_SHARE = 0.6  # of the thickness


class Copies(NamedTuple):
    frames: list[Frame]
    differing: int  # how many of them have other pixels than their original, which the model then never sees


def grouped(frames: Iterable[Frame], key: Callable[[Frame], Any]) -> list[list[Frame]]:
    """In the order of their first frames."""
    groups: defaultdict[Any, list[Frame]] = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def most_at_one_place(frames: Sequence[Frame]) -> int:
    """How often a place was scanned. If all the slices claim the same place, that says nothing."""
    places = Counter(map(_place, frames))
    return 1 if None in places or len(places) == 1 else max(places.values())


def without_copies(frames: Sequence[Frame]) -> tuple[list[Frame], Copies]:
    """The slices, and the copies. A copy has its original's place, and its instance or its pixels.

    The instance alone is not enough: anonymisers give many slices one UID.
    """
    digests = _Digests()
    places = Counter(map(_place, frames))
    instances = Counter(map(_instance, frames))
    seen: set[object] = set()
    unique, copies = list[Frame](), list[Frame]()
    differing = 0
    for frame in frames:
        place, instance = _place(frame), _instance(frame)
        if place is None:
            keys: set[object] = {(instance, digests.of(frame) if instances[instance] > 1 else None)}
        else:
            keys = {(place, instance)}
            if 1 < places[place] <= _MOST_COMPARED:
                keys.add(pixels := (place, digests.of(frame)))
                differing += (place, instance) in seen and pixels not in seen
        (copies if keys & seen else unique).append(frame)
        seen |= keys
    return unique, Copies(copies, differing)


def in_passes(frames: Sequence[Frame]) -> list[list[Frame]] | None:
    """One list in spatial order for each pass over the head; None if the positions are missing or all the same."""
    places = set(map(_place, frames))
    if None in places or len(places) == 1:
        return None
    ordered = sorted(frames, key=lambda frame: (_place(frame), frame.number, frame.in_file or 0))
    if _is_one_stack(ordered, may_overlap=False):
        return [ordered]
    sweeps = _sweeps(frames)
    for key in (lambda frame: frame.file.folder, lambda frame: frame.acquisition, lambda frame: sweeps[id(frame)]):
        passes = sorted(grouped(ordered, key), key=lambda one: min(frame.number for frame in one))
        if len(passes) > 1 and all(map(_is_one_stack, passes)) and _cover_each_other(passes):
            return passes
    times: Counter[float | None] = Counter()

    def visit(frame: Frame) -> int:
        times[_place(frame)] += 1
        return times[_place(frame)]

    return grouped(ordered, visit)


def _place(frame: Frame) -> float | None:
    return None if frame.position_mm is None else round(frame.position_mm, 2)


def _instance(frame: Frame) -> tuple[str, int, int | None]:
    return frame.instance_uid or frame.file.source, frame.number, frame.in_file


def _is_one_stack(ordered: Sequence[Frame], may_overlap: bool = True) -> bool:
    """Evenly spaced, but for a few gaps. Two passes half a slice apart are so too, but their slices overlap."""
    places = [_place(frame) or 0.0 for frame in ordered]
    steps_mm, usual_mm = np.diff(places), usual_step_mm(places)
    if not usual_mm or not steps_mm.all():
        return False
    if not may_overlap and usual_mm < _LEAST_STEP_SHARE * (ordered[0].grid.thickness_mm or 0):
        return False
    return bool((np.abs(steps_mm - usual_mm) <= _STEP_TOLERANCE * usual_mm).mean() >= _EVEN_SHARE)


def _sweeps(frames: Sequence[Frame]) -> dict[int, int]:
    """By each frame's id: how often the positions had turned back before it, in the order of the instance numbers."""
    numbered = sorted(frames, key=lambda frame: (frame.number, frame.in_file or 0))
    directions = np.sign(np.diff([frame.position_mm or 0.0 for frame in numbered]))
    turns = np.cumsum([0, *(directions != np.sign(directions.sum()))])
    return dict(zip(map(id, numbered), turns.tolist(), strict=True))


def _cover_each_other(passes: Sequence[Sequence[Frame]]) -> bool:
    """Stacks that lie one after the other are pieces of one pass."""
    spans = sorted((one[0].position_mm or 0.0, one[-1].position_mm or 0.0) for one in passes)
    return all(later[0] < (earlier[0] + earlier[1]) / 2 for earlier, later in pairwise(spans))


class _Digests:
    """Checksums of pixels, with each file decoded once."""

    def __init__(self) -> None:
        self._by_file: dict[int, list[int]] = {}

    def of(self, frame: Frame) -> object:
        """What can't be read is like no other."""
        from bt_runtime.scans.dicom_volume import pixels_or_fault  # pictures don't need it

        if id(frame.file) not in self._by_file:
            pixels = pixels_or_fault(frame)
            self._by_file[id(frame.file)] = [] if isinstance(pixels, str) else [zlib.crc32(p.tobytes()) for p in pixels]
        digests = self._by_file[id(frame.file)]
        return digests[frame.in_file or 0] if digests else object()
