"""The timings. Each function here is a task for a fresh process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bt_bench import sensors
from bt_bench.case import Case, Record
from bt_bench.samples import list_scans
from bt_runtime import BtError, Classifier
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.phantom import head_phantom
from bt_runtime.preprocess import prepare
from bt_runtime.scans import find_series

_WARM_UP_SHARE = 0.2
_MIN_CALLS, _CALLS_FOR_P99 = 3, 200
_LEAST_FILES_A_THREAD = 4
_WINDOWS = 10
_LABELLED_FILES, _COMPARED_FILES = 2000, 128


class Subject(NamedTuple):
    call: Callable[[int], int]  # works on this many inputs, and returns how many slices they were
    engine: str
    threads: int | None


def timing(case: Case) -> Record:
    subject, load_seconds = _subject(case)
    (first,), _ = _repeat(subject, case.batch_size or 1, 0, 1)
    count = _warmed_up(subject, case)
    with sensors.PowerMeter() as meter:
        seconds, images = _repeat(subject, count, case.seconds, _MIN_CALLS, case.max_p99_ms)
    found: Record = {"engine": subject.engine, "threads": subject.threads, "calls": len(seconds)}
    for name, values in (("latency", seconds), ("image", np.divide(seconds, images).tolist())):
        found |= {f"{name}_{f'p{rank}' if rank else 'min'}_ms": percentile_ms(values, rank) for rank in (0, 50, 90, 99)}
    return found | {
        "images_per_second": round(sum(images) / sum(seconds), 1),
        "peak_memory_mb": sensors.memory_mb("VmHWM"),
        "gpu_memory_mb": sensors.gpu_memory_mb() if case.backend == "tensorrt" else None,
        "power_w": meter.watts,
        "load_ms": round(1000 * load_seconds, 1),
        "first_call_ms": round(1000 * first, 2),
    }


def percentile_ms(seconds: Sequence[float], rank: int) -> float | None:
    """None unless at least two calls lie above it."""
    is_supported = rank <= 50 or len(seconds) * (100 - rank) >= 200
    return round(1000 * float(np.percentile(seconds, rank)), 3) if is_supported else None


def sustained(case: Case) -> Record:
    subject = _subject(case)[0]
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
    classifier, files = _open(replace(case, threads=1)), cycle(list_scans(Path(case.folder)))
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
    classifier, files = _open(case), list_scans(Path(case.folder))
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


def _open(case: Case) -> Classifier:
    return Classifier(
        case.model, case.backend, threads=case.threads, mode=case.mode, device=case.device, allow_untrained=True
    )


def _subject(case: Case) -> tuple[Subject, float]:
    """With the seconds that it took to load."""
    files, started = cycle(list_scans(Path(case.folder))), time.perf_counter()
    if case.peer:
        from bt_bench.peers.pipeline import Pipeline

        pipeline = Pipeline(case)
        subject = Subject(lambda count: pipeline.predict(list(islice(files, count))), pipeline.engine, case.threads)
        return subject, time.perf_counter() - started
    classifier, load_seconds = _open(case), time.perf_counter() - started
    if case.work == "files":
        subject = Subject(
            lambda count: _predict(classifier, list(islice(files, count))),
            classifier.engine.description,
            classifier.threads,
        )
        return subject, load_seconds
    info = classifier.info
    fitted = fit(head_phantom(size=256, lesion=True), info.input_size)
    assert fitted
    batch = np.stack([filtered(fitted[0], info.filters, info.input_height)] * (case.batch_size or 1))
    return Subject(
        lambda _: len(classifier.run(batch)["probabilities"]), classifier.engine.description, classifier.threads
    ), load_seconds


def _predict(classifier: Classifier, files: list[str]) -> int:
    slices = 0
    for result in classifier.predict_many(files):
        if result.status == "error":  # failing is quick, and would flatter the figure
            raise BtError(f"{result.source}: {result.reason}")
        slices += len(result.slices or (result,))
    return slices


def _warmed_up(subject: Subject, case: Case) -> int:
    """The inputs for a call: the batch, or as many as take a third of the time."""
    count = case.batch_size or _LEAST_FILES_A_THREAD * (subject.threads or 1)
    seconds, _ = _repeat(subject, count, case.seconds * _WARM_UP_SHARE, 1)
    return case.batch_size or count * max(1, int(case.seconds / _MIN_CALLS / min(seconds)))


def _repeat(
    subject: Subject, count: int, duration: float, least: int, max_p99_ms: float | None = None
) -> tuple[list[float], list[int]]:
    """Under a budget, it goes on until the count supports a 99th percentile, or three calls have settled the matter."""
    seconds: list[float] = []
    images, late, end = [], 0, time.perf_counter() + duration
    while len(seconds) < (_CALLS_FOR_P99 if max_p99_ms and late < 3 else least) or time.perf_counter() < end:
        started = time.perf_counter()
        images.append(subject.call(count))
        seconds.append(time.perf_counter() - started)
        late += 1000 * seconds[-1] > (max_p99_ms or 0)
    return seconds, images
