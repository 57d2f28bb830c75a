"""Answer numbered units, here or on a Dask cluster. Either way the results come in the units' order."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path

from bt_runtime.classifier import Classifier
from bt_runtime.cli.model_options import Choice
from bt_runtime.decision import Result
from bt_runtime.errors import BtError, first_line, missing_extra
from bt_runtime.model import Model
from bt_runtime.scans import Series, into_studies
from bt_runtime.support import ordered_map

Unit = list[Series]  # what is done or not done as a whole
Numbered = Iterable[tuple[int, Unit]]
Answered = tuple[int, list[Result]]

_FILES_A_TASK = 128
_TIMEOUT_SECONDS = 15
_of_this_thread = threading.local()


def into_units(series: Iterable[Series], by_study: bool) -> Iterator[Unit]:
    """Studies, or else series. The parts of one DICOM series stay together, because they can share files."""
    if by_study:
        return into_studies(series)
    same_series = groupby(series, lambda one: (one.study, one.series_uid) if one.frames else object())
    return (list(parts) for _, parts in same_series)


def here(classifier: Classifier, units: Numbered, masks: Path | None) -> Iterator[Answered]:
    begun: deque[tuple[int, int]] = deque()  # each unit's number and size; the classifier reads ahead

    def all_series() -> Iterator[Series]:
        for number, unit in units:
            begun.append((number, len(unit)))
            yield from unit

    results = classifier.predict_series(all_series(), masks=masks)
    for first in results:
        number, size = begun.popleft()
        yield number, [first, *islice(results, size - 1)]


def on_cluster(address: str, choice: Choice, model: Model, units: Numbered, masks: Path | None) -> Iterator[Answered]:
    """The workers need bt-edge, and the files under the same paths. Dask repeats the work of one that dies."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise BtError(missing_extra("Dask", "cluster")) from error
    try:
        client = Client(address, timeout=_TIMEOUT_SECONDS, direct_to_workers=False)
    except (OSError, ValueError) as error:
        raise BtError(f"can't reach a Dask scheduler at {address}: {first_line(error)}") from error
    with client:
        if not (threads := sum(client.nthreads().values())):
            raise BtError(f"the cluster at {address} has no workers")
        choice = replace(choice, settings=replace(choice.settings, threads=1))  # Dask has a thread for each core
        shared = client.submit(replace, model)  # unlike scattered data, a task's result outlives its worker
        work = partial(client.submit, _task, choice, shared, masks and masks.absolute(), pure=False)
        try:
            yield from chain.from_iterable(ordered_map(work, _tasks(units), ahead=4 * threads))
        except (KilledWorker, ImportError) as error:
            raise BtError(f"the cluster failed: {first_line(error)}") from error


def _tasks(units: Numbered) -> Iterator[Numbered]:
    task, files = [], 0
    for number, unit in units:
        task.append((number, unit))
        files += sum(len(series.files) for series in unit)
        if files >= _FILES_A_TASK:
            yield task
            task, files = [], 0
    if task:
        yield task


def _task(choice: Choice, model: Model, masks: Path | None, units: Numbered) -> list[Answered]:
    if getattr(_of_this_thread, "key", None) != (key := (model.checksum, choice)):
        _of_this_thread.classifier, _of_this_thread.key = choice.open(model), key
    return list(here(_of_this_thread.classifier, units, masks))
