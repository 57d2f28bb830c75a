"""What a row times: for each kind of work, a call that can be repeated."""

import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_bench.case import Case
from bt_bench.samples import list_scans
from bt_runtime import BtError, Classifier, Result
from bt_runtime.engines import Engine, Outputs, Settings, choose_engine
from bt_runtime.filters import filtered
from bt_runtime.fit import fit
from bt_runtime.model import PROBABILITIES, ModelInfo, load_model
from bt_runtime.phantom import head_phantom
from bt_runtime.support import default_threads


class Subject(NamedTuple):
    call: Callable[[int], int]  # works on this many inputs, and returns how many slices they were
    engine: str
    threads: int | None
    load_seconds: float
    engine_batch: Callable[[], int | None]  # the largest batch that the engine has run so far
    period: int = 1  # calls that differ, and so are timed only as whole rounds


def open_subject(case: Case) -> Subject:
    if case.peer:
        return _peer(case)
    if case.work == "model" and case.batch_size:
        return _one_batch(case, case.batch_size)
    started = time.perf_counter()
    classifier = open_classifier(case)
    load_seconds = time.perf_counter() - started
    call = {"model": _slices, "files": _files, "exam": _exams}[case.work](classifier, case)
    engine, period = classifier.engine, len(case.exams) if case.work == "exam" else 1
    return Subject(call, engine.description, classifier.threads, load_seconds, _watched(engine), period)


def open_classifier(case: Case) -> Classifier:
    return Classifier(
        case.model, case.backend, threads=case.threads, mode=case.mode, device=case.device, allow_untrained=True
    )


def _one_batch(case: Case, size: int) -> Subject:
    """The engine by itself, with all threads on the batch. `Classifier` would split it."""
    started, threads = time.perf_counter(), case.threads or default_threads()
    model = load_model(case.model)
    _, engine = choose_engine(case.backend, model, Settings(threads, "latency", case.device, batch_size=size))
    load_seconds = time.perf_counter() - started
    images, most = _phantoms(model.info, size), engine.batch_size  # TensorRT's plans have a limit

    def call(_count: int) -> int:
        return sum(len(engine.run(images[start : start + most])[PROBABILITIES]) for start in range(0, size, most))

    return Subject(call, engine.description, threads, load_seconds, _watched(engine))


def _slices(classifier: Classifier, _case: Case) -> Callable[[int], int]:
    image = _phantoms(classifier.info, 1)
    return lambda count: len(classifier.run(image.repeat(count, axis=0))[PROBABILITIES])


def _files(classifier: Classifier, case: Case) -> Callable[[int], int]:
    files = cycle(list_scans(Path(case.folder)))
    return lambda count: sum(map(_slices_answered, classifier.predict_many(list(islice(files, count)))))


def _exams(classifier: Classifier, case: Case) -> Callable[[int], int]:
    exams = cycle(case.exams)
    return lambda _count: sum(map(_slices_answered, classifier.predict_study(next(exams)).series))


def _peer(case: Case) -> Subject:
    files, started = cycle(list_scans(Path(case.folder))), time.perf_counter()
    from bt_bench.peers.pipeline import Pipeline

    pipeline = Pipeline(case)
    return Subject(
        lambda count: pipeline.predict(list(islice(files, count))),
        pipeline.engine,
        case.threads,
        time.perf_counter() - started,
        lambda: case.batch_size,
    )


def _phantoms(info: ModelInfo, count: int) -> NDArray[np.uint8]:
    fitted = fit(head_phantom(size=256, lesion=True), info.input_size)
    assert fitted
    return np.stack([filtered(fitted[0], info.filters, info.input_height)] * count)


def _slices_answered(result: Result) -> int:
    if result.status == "error":  # failing is quick, and would flatter the figure
        raise BtError(f"{result.source}: {result.reason}")
    return len(result.slices or (result,))


def _watched(engine: Engine) -> Callable[[], int | None]:
    """Note the size of every call to the engine from now on, and give a function that tells the largest batch."""
    sizes, run = set[int](), engine.run

    def noted(images: NDArray[np.uint8]) -> Outputs:
        sizes.add(len(images))
        return run(images)

    engine.run = noted  # type: ignore[method-assign]
    return lambda: (engine.fixed_batch or max(sizes)) if sizes else None
