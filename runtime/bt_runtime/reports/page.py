"""One self-contained HTML page for a run, most urgent first."""

import base64
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from string import Template
from typing import IO

import cv2

from bt_runtime.decision import AnyResult, Result, StudyResult
from bt_runtime.model import ModelInfo
from bt_runtime.reports.draw import draw, key_slices, score
from bt_runtime.reports.tables import findings, uid_of
from bt_runtime.support import printable

_CARDS = 200  # the results past these are rows without pictures
_PICTURE_SIZE = 256
_SECTIONS = ("Findings", "Uncertain", "Unreadable", "Rejected", "No finding")


def with_report(results: Iterable[AnyResult], info: ModelInfo, stream: IO[str]) -> Iterator[AnyResult]:
    """Pass the results on, and write the page after the last."""
    rows: list[tuple[int, float, int, str]] = []
    most_urgent: list[tuple[int, float, int, AnyResult]] = []
    for number, result in enumerate(results):
        section, urgency = _section(result, info), score(result)
        rows.append((section, -urgency, number, _row(result)))
        keep = heapq.heappush if len(most_urgent) < _CARDS else heapq.heappushpop
        keep(most_urgent, (-section, urgency, -number, result))
        yield result

    cards = {-number: result for *_, number, result in most_urgent}
    counts = Counter(section for section, *_ in rows)
    head, tail = files(__package__).joinpath("page.html").read_text("utf-8").split("$results")
    links = (f'<a class="s{n}" href="#s{n}"><b>{counts[n]}</b> {_SECTIONS[n].lower()}</a>' for n in sorted(counts))
    stream.write(Template(head).substitute(model=_text(f"{info.name} ({info.precision})"), summary="".join(links)))
    shown = None
    for section, _, number, row in sorted(rows):
        if section != shown:
            stream.write(f'<h2 id="s{section}">{_SECTIONS[section]}</h2>\n')
            shown = section
        content = row + (_details(cards[number], info) if number in cards else "")
        stream.write(f'<article class="s{section}">{content}</article>\n')
    stream.write(tail)


def _section(result: AnyResult, info: ModelInfo) -> int:
    if result.label is None:
        return _SECTIONS.index("Unreadable" if result.status == "error" else "Rejected")
    if result.label != info.background and (info.background or result.status == "ok"):
        return _SECTIONS.index("Findings")
    return _SECTIONS.index("No finding" if result.status == "ok" else "Uncertain")


def _row(result: AnyResult) -> str:
    status = "" if result.status == "ok" else f'<span class="status">{result.status}</span>'  # not beside a tumour
    remarks = [uid_of(result), findings(result), result.reason, *result.notes]
    if isinstance(result, StudyResult):
        remarks += [f"{one.source}: {one.status} {_verdict(one)} {findings(one)}" for one in result.series]
    elif result.slices:
        remarks.insert(0, f"{len(result.slices)} slices")
    heading = f'<h3>{_text(_verdict(result))} {status}</h3><p class="source">{_text(result.source)}</p>'
    return heading + "".join(f"<p>{_text(remark)}</p>" for remark in remarks if remark)


def _verdict(result: AnyResult) -> str:
    return f"{result.label} {result.confidence:.0%}" if result.label else ""


def _details(answered: AnyResult, info: ModelInfo) -> str:
    result = answered.leading if isinstance(answered, StudyResult) else answered
    if not result.probabilities:
        return ""
    slices = result.slices or (result,)
    scores = [score(one) for one in slices]
    keys = key_slices(result)
    figures = ""
    for index, picture in draw(result, keys, info, _PICTURE_SIZE):
        jpeg = base64.b64encode(cv2.imencode(".jpg", picture, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].data).decode()
        caption = f"<figcaption>slice {index}: {scores[index]:.0%}</figcaption>" if result.slices else ""
        figures += f'<figure><img alt="the slice with its map" src="data:image/jpeg;base64,{jpeg}">{caption}</figure>'
    classes = " · ".join(f"{_text(name)} {value:.1%}" for name, value in result.probabilities.items())
    return f'<p>{classes}</p><div class="slices">{figures}</div>{_strip(slices, scores, keys) if result.slices else ""}'


def _strip(slices: tuple[Result, ...], scores: list[float], keys: list[int]) -> str:
    bars = ""
    for index, (one, value) in enumerate(zip(slices, scores, strict=True)):
        height = max(value, 0.03) if one.probabilities else 1
        kind = "key" if index in keys else "score" if one.probabilities else one.status
        title = f"slice {index}: {value:.0%}" if one.probabilities else f"slice {index}: {one.status}"
        shape = f'x="{index}" y="{1 - height:.3f}" width=".9" height="{height:.3f}"'
        bars += f'<rect class="{kind}" {shape}><title>{title}</title></rect>'
    view = f'viewBox="0 0 {len(slices)} 1" preserveAspectRatio="none"'
    return f'<svg role="img" aria-label="slice scores" {view}>{bars}</svg>'


def _text(text: str) -> str:
    return escape(printable(text))
