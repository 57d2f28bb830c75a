"""One self-contained HTML page for a run, with a card for each study, the most urgent first."""

import base64
import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from string import Template
from typing import IO

import cv2

from bt_runtime.decision import ANY_TUMOUR, AnyResult, Result, StudyResult, judge_study
from bt_runtime.model import ModelInfo
from bt_runtime.reports.draw import score
from bt_runtime.reports.key_images import KeyImage, key_images
from bt_runtime.reports.tables import Counts, findings, plain_verdict, uid_of
from bt_runtime.reports.urgency import Rank, urgency
from bt_runtime.support import printable

# Each rank has pictures of its own, so that many tumours don't leave the uncertain ones without.
_WITH_PICTURES = {Rank.TUMOUR: 100, Rank.POSSIBLE_TUMOUR: 100, Rank.UNCERTAIN: 100, Rank.CLEAR: 20}
_PICTURE_SIZE = 256


def with_report(results: Iterable[AnyResult], info: ModelInfo, stream: IO[str]) -> Iterator[AnyResult]:
    """Pass the results on, and write the page after the last."""
    counts = Counts()
    cards: list[tuple[float, int, Rank, str]] = []
    pictured: defaultdict[Rank, list[tuple[float, int, AnyResult]]] = defaultdict(list)
    for number, (_, of_study) in enumerate(groupby(results, _study_of)):
        members = list(of_study)
        series = [one for one in members if isinstance(one, Result)]
        result = judge_study(series) if len(series) > 1 else members[0]
        found = urgency(result.status, result.label, result.tumour_probability)
        cards.append((-found.score, number, found.rank, _described(result, found.rank)))
        heapq.heappush(pictured[found.rank], (found.score, -number, result))
        if len(pictured[found.rank]) > _WITH_PICTURES.get(found.rank, 0):
            heapq.heappop(pictured[found.rank])
        for member in members:
            counts.add(member)
            yield member

    head, tail = _frame(info, counts, Counter(rank for _, _, rank, _ in cards))
    stream.write(head)
    by_number = {-number: result for kept in pictured.values() for _, number, result in kept}
    for _, number, rank, text in sorted(cards, key=lambda card: card[:2]):
        details = _details(by_number[number], info) if number in by_number else ""
        width = ' class="wide"' if "<svg" in details else ""
        stream.write(f'<article data-rank="{rank.title}"{width}>{text}{details}</article>\n')
    stream.write(tail)


def _study_of(result: AnyResult) -> object:
    return (isinstance(result, Result) and result.scan and result.scan.study) or object()


def _frame(info: ModelInfo, counts: Counts, ranks: Counter[Rank]) -> Sequence[str]:
    """The page before the cards, and after them."""
    page, style, script = (
        files(__package__).joinpath(f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    options = (f'<option value="{rank.title}">{rank.title} ({ranks[rank]})</option>' for rank in Rank if ranks[rank])
    values = {
        "model": _text(f"{info.name} ({info.precision})"),
        "counts": counts,
        "ranks": "".join(options),
        "style": style,
        "script": script,
        "script_hash": "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return [Template(part).substitute(values) for part in page.split("$results")]


def _described(result: AnyResult, rank: Rank) -> str:
    remarks = [uid_of(result), findings(result), result.reason, *result.notes]
    if isinstance(result, StudyResult):
        for one in result.series:
            remarks.append("; ".join(filter(None, (f"{one.source}: {plain_verdict(one)}", findings(one), one.reason))))
    elif result.slices:
        remarks.insert(0, f"{len(result.slices)} slices")
    if result.tumour_probability is not None:
        remarks.insert(0, f"probability of a tumour: {result.tumour_probability:.1%}")
    heading = f'<h3>{_text(plain_verdict(result))} <span class="status">{rank.title}</span></h3>'
    source = f'<p class="source">{_text(result.source)}</p>'
    return heading + source + "".join(f"<p>{_text(remark)}</p>" for remark in remarks if remark)


def _details(result: AnyResult, info: ModelInfo) -> str:
    leading = result.leading if isinstance(result, StudyResult) else result
    images = key_images(result, info, _PICTURE_SIZE)
    strip = (
        _strip(leading.slices, [one.slice_index for one in images if one.series is leading]) if leading.slices else ""
    )
    return f'{_classes(result)}<div class="slices">{"".join(map(_figure, images))}</div>{strip}'


def _classes(result: AnyResult) -> str:
    """Only where a type is named. Beside any other answer, the likeliest type would pass for a finding."""
    if result.label == ANY_TUMOUR or (result.tumour_probability is not None and not result.is_tumour):
        return ""
    shares = (f"{_text(name)} {value:.1%}" for name, value in (result.probabilities or {}).items())
    return f"<p>{' · '.join(shares)}</p>"


def _figure(image: KeyImage) -> str:
    jpeg = base64.b64encode(cv2.imencode(".jpg", image.picture, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].data).decode()
    caption = f"<figcaption>{_text(image.caption)}</figcaption>" if image.series.slices else ""
    return f'<figure><img alt="a key slice" src="data:image/jpeg;base64,{jpeg}">{caption}</figure>'


def _strip(slices: Sequence[Result], keys: Sequence[int]) -> str:
    bars = ""
    for index, one in enumerate(slices):
        height = max(score(one), 0.03) if one.probabilities else 1
        kind = "key" if index in keys else "score" if one.probabilities else one.status
        title = f"slice {index + 1}: " + (f"{score(one):.0%}" if one.probabilities else one.status)
        shape = f'x="{index}" y="{1 - height:.3f}" width=".9" height="{height:.3f}"'
        bars += f'<rect class="{kind}" {shape}><title>{title}</title></rect>'
    view = f'viewBox="0 0 {len(slices)} 1" preserveAspectRatio="none"'
    return f'<svg role="img" aria-label="slice scores" {view}>{bars}</svg>'


def _text(text: str) -> str:
    return escape(printable(text))
