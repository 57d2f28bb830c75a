"""Sort the DICOM slices of one patient's study into series, and each series into its acquisitions."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bt_runtime.reasons import ReasonCode
from bt_runtime.scans.frames import Frame
from bt_runtime.scans.geometry import Plane, dot
from bt_runtime.scans.refusal import Refusal
from bt_runtime.scans.repeats import MOST_REPEATS, Copies, grouped, in_passes, most_at_one_place, without_copies
from bt_runtime.scans.series import Series, Study

_PARALLEL_COSINE = 0.996  # five degrees
_LEAST_SCATTERED = 3  # fewer lone slices that look alike may well be as many series
_LOCALISER_PLANES, _MOST_LOCALISER_SLICES = 3, 15
_NO_ORIENTATION = "the tags give no orientation; the pixels were taken as upright"

Traits = tuple[tuple[str, str], ...]


@dataclass
class _Part:
    """Slices that get one result."""

    frames: list[Frame]
    traits: Traits = ()
    refusal: Refusal | None = None
    notes: list[str] = field(default_factory=list)
    left_out: list[Frame] = field(default_factory=list)
    missing: tuple[str, ...] = ()


def series_of_study(frames: Sequence[Frame], orphans: Mapping[str, list[str]]) -> Iterator[Series]:
    """In the order of their first files. `orphans` are the unreadable files of no known series, by folder."""
    for members in _by_series(frames):
        broken = [frame for frame in members if frame.refusal and frame.refusal.kind == "error"]
        sound = [frame for frame in members if not (frame.refusal and frame.refusal.kind == "error")]
        unread = [frame.file.source for frame in broken]
        unread += [source for folder in {frame.file.folder for frame in members} for source in orphans.get(folder, ())]
        missing = (f"{len(unread)} of its files could not be read, such as {min(unread)}",) if unread else ()
        parts = _parts(sound) if sound else [_Part([], refusal=broken[0].refusal)]
        _explain(parts, members)
        for number, part in enumerate(parts):
            yield _series(part, members, broken if number == 0 else [], missing)


def _by_series(frames: Sequence[Frame]) -> list[list[Frame]]:
    """By UID, unless an anonymiser blanked it, or gave each slice its own."""
    by_uid = grouped(frames, lambda frame: frame.identity.series_uid)
    lone = [members[0] for members in by_uid if len(members) == 1 and members[0].position_mm is not None]
    scattered = {
        frame.identity.series_uid
        for alike in grouped(lone, _likeness)
        if len({frame.position_mm for frame in alike}) >= _LEAST_SCATTERED
        for frame in alike
    }

    def series_of(frame: Frame) -> object:
        uid = frame.identity.series_uid
        if uid and uid not in scattered:
            return uid
        # With no UID and no place, nothing says that two files belong together.
        return frame.file.source if frame.position_mm is None else _likeness(frame)

    return grouped(frames, series_of)


def _likeness(frame: Frame) -> object:
    return frame.file.folder, frame.protocol


def _parts(frames: list[Frame]) -> list[_Part]:
    """The largest that can be answered comes first."""
    refusals = [frame.refusal for frame in frames if frame.refusal]
    if refusal := next((one for one in refusals if one.covers_series), None):
        return [_Part(frames, refusal=refusal)]
    usable = [frame for frame in frames if not frame.refusal]
    planes = _planes(usable)
    by_plane = grouped(usable, lambda frame: planes[frame.grid.plane])
    if len(by_plane) >= _LOCALISER_PLANES and max(map(len, by_plane)) <= _MOST_LOCALISER_SLICES:
        reason = f"not an anatomical series: a few slices in each of {len(by_plane)} planes make a localiser"
        return [_Part(frames, refusal=Refusal(ReasonCode.NOT_ANATOMICAL, reason))]

    parts: list[_Part] = []
    for alike in grouped(usable, lambda f: (planes[f.grid.plane], _traits(f), f.grid.view.turn)):
        unique, copies = without_copies(alike)
        if (times := most_at_one_place(unique)) > MOST_REPEATS:
            reason = f"not an anatomical series: it scans each place {times} times, as diffusion, perfusion and fMRI do"
            return [_Part(frames, refusal=Refusal(ReasonCode.NOT_ANATOMICAL, reason))]
        parts += _repetitions(unique, copies)
    parts.sort(key=lambda part: -len(part.frames))
    if refusals:
        refused = [frame for frame in frames if frame.refusal]
        parts.append(_Part(refused, (("rejected as", refusals[0].reason),), refusals[0]))
    return parts


def _planes(frames: Sequence[Frame]) -> dict[Plane | None, Plane | None]:
    """For each of their planes, the first that is parallel to it."""
    distinct: list[Plane] = []
    found: dict[Plane | None, Plane | None] = {None: None}
    for plane in dict.fromkeys(frame.grid.plane for frame in frames):
        if plane:
            found[plane] = next((p for p in distinct if abs(dot(p.normal, plane.normal)) > _PARALLEL_COSINE), plane)
            if found[plane] is plane:
                distinct.append(plane)
    return found


def _traits(frame: Frame) -> Traits:
    grid = frame.grid
    matrix = "{1} x {0}".format(*grid.shape) + " of {1:.2g} x {0:.2g} mm".format(*grid.spacing)
    return (*frame.traits, ("plane", grid.plane.name if grid.plane else "unknown"), ("matrix", matrix))


def _repetitions(frames: list[Frame], copies: Copies) -> Iterator[_Part]:
    notes = [f"left out {len(copies.frames)} repeated copies of slices"] if copies.frames else []
    missing = (f"{copies.differing} slices came twice, with different pixels",) if copies.differing else ()
    passes = in_passes(frames)
    if passes is None:
        passes = [sorted(frames, key=lambda frame: (frame.number, frame.in_file or 0))]
        if len(frames) > 1:
            notes.append("no positions tell the slices apart; they are in the order of their numbers")
    if not frames[0].grid.plane:
        notes.append(_NO_ORIENTATION)
    for number, its_frames in enumerate(passes, 1):
        repetition = (("repetition", str(number)),) if len(passes) > 1 else ()
        left_out = copies.frames if number == 1 else []
        yield _Part(its_frames, _traits(frames[0]) + repetition, None, notes.copy(), left_out, missing)


def _explain(parts: list[_Part], members: list[Frame]) -> None:
    """Note how the series was put together, and what sets each part apart."""
    uids = {frame.identity.series_uid for frame in members}
    answered = [part for part in parts if not part.refusal] or parts
    shared = set.intersection(*(set(part.traits) for part in answered))
    for number, part in enumerate(parts, 1):
        if len({frame.file.source for frame in members}) > 1 and (len(uids) > 1 or None in uids):
            part.notes.append("the series UIDs are blank or differ; the slices were joined by their other tags")
        if len(parts) > 1:
            differences = ", ".join(" ".join(trait) for trait in part.traits if trait not in shared)
            part.notes.append(
                f"part {number} of {len(parts)} of a series that was separated: {differences}".strip(": ")
            )


def _series(part: _Part, members: list[Frame], broken: list[Frame], missing: tuple[str, ...]) -> Series:
    files = tuple({frame.file.source: frame.file for frame in (*part.frames, *broken, *part.left_out)}.values())
    patient, study_uid, series_uid = (part.frames or broken)[0].identity
    study = Study(patient, study_uid, "" if study_uid else members[0].file.source)
    return Series(
        _common_source([frame.file.source for frame in (*part.frames, *broken)]),
        part.refusal,
        files,
        tuple(part.frames),
        tuple(broken),
        study=study,
        study_uid=study_uid,
        series_uid=series_uid,
        missing=missing + part.missing,
        notes=tuple(part.notes),
    )


def _common_source(sources: list[str]) -> str:
    """The one file, or the deepest folder that holds them all."""
    shared = os.path.commonprefix(sources)  # noqa: RUF071 - unlike commonpath, it keeps the path as given
    return shared if len(set(sources)) == 1 else os.path.dirname(shared) or os.curdir
