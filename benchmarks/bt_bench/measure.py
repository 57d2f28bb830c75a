"""Measure one case. It runs as a process of its own, so that its peak memory and load time are its own too."""

import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from bt_bench.case import Case, Row
from bt_bench.samples import list_images
from bt_runtime import BtError, Classifier
from bt_runtime.fit import fit
from bt_runtime.phantom import head_phantom

_WARM_UP_SHARE = 0.15
_MIN_CALLS = 3


def measure_apart(case: Case, row: Row) -> Row:
    """`row` with its figures, or with the reason that there are none."""
    given = json.dumps([asdict(case), asdict(row)])
    child = subprocess.run([sys.executable, "-m", __spec__.name], input=given, capture_output=True, text=True)
    if child.returncode:
        return replace(row, error=(child.stderr.strip().splitlines() or [f"ended with status {child.returncode}"])[-1])
    return Row(**json.loads(child.stdout.splitlines()[-1]))


def percentile_ms(seconds: Sequence[float], rank: int) -> float | None:
    """None unless at least two calls lie above it."""
    return (
        round(1000 * float(np.percentile(seconds, rank)), 3)
        if len(seconds) * (100 - rank) >= 200 or rank == 50
        else None
    )


def _measure(case: Case, row: Row) -> Row:
    started = time.perf_counter()
    call = _prepare(case)
    load_seconds = time.perf_counter() - started
    _repeat(call, case.seconds * _WARM_UP_SHARE, 1)
    seconds, images = _repeat(call, case.seconds, _MIN_CALLS)
    return replace(
        row,
        calls=len(seconds),
        latency_p50_ms=percentile_ms(seconds, 50),
        latency_p90_ms=percentile_ms(seconds, 90),
        latency_p99_ms=percentile_ms(seconds, 99),
        images_per_second=round(images / sum(seconds), 1),
        peak_memory_mb=round(_peak_bytes() / 1e6, 1),
        load_ms=round(1000 * load_seconds, 1),
    )


def _prepare(case: Case) -> Callable[[], int]:
    """A call that does one batch of the work, and returns how many images that was."""
    files = list_images(Path(case.folder))
    stream, count = cycle(files), case.batch_size or len(files)
    if case.peer:
        from bt_bench.peer import Peer

        peer = Peer(case.model, case.threads)
        return lambda: len(peer.predict(list(islice(stream, count))))
    classifier = Classifier(case.model, case.backend, threads=case.threads, mode=case.mode, device=case.device)
    if case.work == "files":
        return lambda: _predict(classifier, list(islice(stream, count)))
    fitted = fit(head_phantom(size=256, lesion=True), classifier.info.input_size)
    assert fitted
    batch = np.stack([fitted[0]] * count)
    return lambda: len(classifier.run(batch)["probabilities"])


def _predict(classifier: Classifier, files: list[str]) -> int:
    for result in classifier.predict_many(files):
        if result.status == "error":  # failing is quick, and would flatter the figure
            raise BtError(f"{result.source}: {result.reason}")
    return len(files)


def _repeat(call: Callable[[], int], duration: float, least: int) -> tuple[list[float], int]:
    seconds: list[float] = []
    images, end = 0, time.perf_counter() + duration
    while len(seconds) < least or time.perf_counter() < end:
        started = time.perf_counter()
        images += call()
        seconds.append(time.perf_counter() - started)
    return seconds, images


def _peak_bytes() -> int:
    if sys.platform == "linux":  # there, getrusage would report the parent's peak if it is higher
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    _case, _row = json.load(sys.stdin)
    try:
        print(json.dumps(asdict(_measure(Case(**_case), Row(**_row)))))
    except BtError as error:
        sys.exit(str(error))
