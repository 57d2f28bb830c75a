"""The timings. Each function here is a task for a fresh process."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from bt_bench import sensors
from bt_bench.case import Case, Record
from bt_bench.samples import list_scans
from bt_bench.subjects import Subject, open_classifier, open_subject
from bt_bench.turns import rates_in_turns
from bt_runtime.filters import filtered
from bt_runtime.preprocess import prepare
from bt_runtime.scans import find_series

_WARM_UP_SHARE = 0.2
_MIN_CALLS, _CALLS_FOR_P99 = 3, 200
_LEAST_FILES_A_THREAD = 4
_WINDOWS = 10
_LABELLED_FILES, _COMPARED_FILES = 2000, 128


def timing(case: Case) -> Record:
    subject = open_subject(case)
    (first, *_), _ = _repeat(subject, case.batch_size or 1, 0, 1)
    count = _warmed_up(subject, case)
    with sensors.PowerMeter() as meter:
        seconds, images = _repeat(subject, count, case.seconds, _MIN_CALLS, case.max_p99_ms)
    found: Record = {"engine": subject.engine, "threads": subject.threads, "calls": len(seconds)}
    for name, values in (("latency", seconds), ("image", np.divide(seconds, images).tolist())):
        found |= {f"{name}_{f'p{rank}' if rank else 'min'}_ms": percentile_ms(values, rank) for rank in (0, 50, 90, 99)}
    if case.work == "exam":
        found |= {"seconds_per_exam": round(fmean(seconds), 4), "exams_per_hour": round(3600 / fmean(seconds), 1)}
    return found | {
        "engine_batch": subject.engine_batch(),
        "images_per_second": round(sum(images) / sum(seconds), 1),
        "peak_memory_mb": sensors.memory_mb("VmHWM"),
        "gpu_memory_mb": sensors.gpu_memory_mb() if case.backend == "tensorrt" else None,
        "power_w": meter.watts,
        "load_ms": round(1000 * subject.load_seconds, 1),
        "first_call_ms": round(1000 * first, 2),
    }


def turns(*cases: Case) -> Record:
    """For each case, its images a second in each repeat. The first case sets the repeats and the time."""
    subjects = list(map(open_subject, cases))
    calls = [partial(one.call, _warmed_up(one, case)) for one, case in zip(subjects, cases, strict=True)]
    return {"rates": rates_in_turns(calls, cases[0].repeats, cases[0].seconds / _MIN_CALLS)}


def percentile_ms(seconds: Sequence[float], rank: int) -> float | None:
    """None unless at least two calls lie above it."""
    is_supported = rank <= 50 or len(seconds) * (100 - rank) >= 200
    return round(1000 * float(np.percentile(seconds, rank)), 3) if is_supported else None


def sustained(case: Case) -> Record:
    subject = open_subject(case)
    count, windows, started = (
        _warmed_up(subject, replace(case, seconds=min(case.seconds / _WINDOWS, 1))),
        [],
        time.perf_counter(),
    )
    for _ in range(_WINDOWS):
        with sensors.PowerMeter() as meter:
            seconds, images = _repeat(subject, count, case.seconds / _WINDOWS, 1)
        window = {"seconds": round(time.perf_counter() - started, 1), "images/s": round(sum(images) / sum(seconds), 1)}
        windows.append(window | {"resident MB": sensors.memory_mb("VmRSS"), "W": meter.watts} | sensors.heat())
    return {"windows": windows}


def stages(case: Case) -> Record:
    """Milliseconds a slice on one thread, where nothing overlaps."""
    classifier, files = open_classifier(replace(case, threads=1)), cycle(list_scans(Path(case.folder)))
    info, spent, count = classifier.info, dict.fromkeys(("read", "fit", "model", "answer"), 0.0), 0

    while sum(spent.values()) < case.seconds / 2:
        paths, marks = list(islice(files, 8)), [time.perf_counter()]
        volumes = [series.read() for series in find_series(paths) if not series.refusal]
        marks.append(time.perf_counter())
        prepared = [prepare(volume, info) for volume in volumes]
        shown = (one.image(part, info.input_size) for one in prepared for part in range(len(one.parts)))
        images = [filtered(one[0], info.filters, info.input_height) for one in shown if one]
        marks.append(time.perf_counter())
        if images:
            classifier.run(np.array(images))
        marks.append(time.perf_counter())
        count += sum(len(result.slices or (result,)) for result in classifier.predict_many(paths))
        *steps, whole = np.diff([*marks, time.perf_counter()]).tolist()
        for name, seconds in zip(spent, (*steps, max(0, whole - sum(steps))), strict=True):
            spent[name] += seconds
    return {f"{name} ms": round(1000 * seconds / count, 3) for name, seconds in spent.items()}


def answers(case: Case) -> Record:
    """The likeliest classes of evenly spread files, and their true ones where a folder above is named for a class."""
    classifier, files = open_classifier(case), list_scans(Path(case.folder))
    by_folder = {name.casefold(): name for name in classifier.info.classes}

    def truth(path: str) -> str | None:
        return next(filter(None, (by_folder.get(part.casefold()) for part in reversed(Path(path).parts[:-1]))), None)

    is_labelled = len(set(map(truth, files)) - {None}) > 1
    results = list(
        classifier.predict_many(files[:: -(-len(files) // (_LABELLED_FILES if is_labelled else _COMPARED_FILES))])
    )
    slices = [one for result in results for one in result.slices or (result,)]
    return {
        "labels": [one.probabilities and max(one.probabilities, key=one.probabilities.__getitem__) for one in slices],
        "truths": [truth(one.source) if is_labelled else None for one in slices],
    }


def _warmed_up(subject: Subject, case: Case) -> int:
    """The inputs for a call: the batch, or as many as take a third of the time."""
    if case.work == "exam":  # one exam is hundreds of slices, so the first call is warm-up enough
        return 1
    count = case.batch_size or _LEAST_FILES_A_THREAD * (subject.threads or 1)
    seconds, _ = _repeat(subject, count, case.seconds * _WARM_UP_SHARE, 1)
    return case.batch_size or count * max(1, int(case.seconds / _MIN_CALLS / min(seconds)))


def _repeat(
    subject: Subject, count: int, duration: float, least: int, max_p99_ms: float | None = None
) -> tuple[list[float], list[int]]:
    """Under a budget, it goes on until the count supports a 99th percentile, or three calls have settled the matter."""
    seconds: list[float] = []
    images, late, end = [], 0, time.perf_counter() + duration
    while (
        len(seconds) < (_CALLS_FOR_P99 if max_p99_ms and late < 3 else least)
        or time.perf_counter() < end
        or len(seconds) % subject.period
    ):
        started = time.perf_counter()
        images.append(subject.call(count))
        seconds.append(time.perf_counter() - started)
        late += 1000 * seconds[-1] > (max_p99_ms or 0)
    return seconds, images
