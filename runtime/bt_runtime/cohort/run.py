"""Answer numbered units, here or on a Dask cluster. Either way the results come in the units' order."""

import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

from bt_runtime.classifier import Classifier, Tally
from bt_runtime.cli.model_options import Choice
from bt_runtime.cohort.units import Unit, as_jobs
from bt_runtime.decision.results import Result
from bt_runtime.errors import BtError, first_line, missing_extra
from bt_runtime.model import Model
from bt_runtime.support import ordered_map

Numbered = Iterable[tuple[int, Unit]]
Answered = tuple[int, list[Result]]

_FILES_A_TASK = 128
_TIMEOUT_SECONDS = 15
_of_this_thread = threading.local()


def here(classifier: Classifier, units: Numbered, tally: Tally | None = None, folder: str = "") -> Iterator[Answered]:
    for scope, pairs in groupby(classifier.predict_jobs(as_jobs(units, folder), tally), lambda pair: pair[0]):
        yield scope.number, [result for _, result in pairs]


def on_cluster(address: str, choice: Choice, model: Model, units: Numbered, tally: Tally) -> Iterator[Answered]:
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
        work = partial(client.submit, _task, choice, shared, os.getcwd(), pure=False)
        try:
            for number, results in chain.from_iterable(ordered_map(work, _tasks(units), ahead=4 * threads)):
                for _ in {one.source for result in results for one in result.slices or (result,)}:
                    tally.count(is_stray=False)
                yield number, results
        except (KilledWorker, ImportError) as error:
            raise BtError(f"the cluster failed: {first_line(error)}") from error


def _tasks(units: Numbered) -> Iterator[list[tuple[int, Unit]]]:
    task, files = [], 0
    for number, unit in units:
        task.append((number, unit))
        if (files := files + len(unit)) >= _FILES_A_TASK:
            yield task
            task, files = [], 0
    if task:
        yield task


def _task(choice: Choice, model: Model, folder: str, units: Numbered) -> list[Answered]:
    if getattr(_of_this_thread, "key", None) != (key := (model.checksum, choice)):
        _of_this_thread.classifier, _of_this_thread.key = choice.open(model), key
    return list(here(_of_this_thread.classifier, units, folder=folder))
