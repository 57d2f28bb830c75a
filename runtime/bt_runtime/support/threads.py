"""How many threads to use, and a bounded, ordered way to use them."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")
_Jobs = deque[tuple[Callable[[], Any], "Future[Any]"]]

# Files are read in Python, which feeds no more threads than this; further ones only cost memory.
_MAX_DEFAULT_THREADS = 8


def default_threads() -> int:
    """The usable cores, up to eight."""
    return min(usable_cores(), _MAX_DEFAULT_THREADS)


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask's size, capped by the tightest cgroup quota. The engines themselves ignore quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            words = (read_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            match " ".join(words).split() if not controllers or "cpu" in controllers.split(",") else []:
                case [quota, period] if quota.isdigit():
                    cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def read_text(path: Path) -> str:
    """Of a file that the system may not have."""
    try:
        return path.read_text()
    except OSError:
        return ""


def ordered_map(submit: Callable[[A], "Future[B]"], items: Iterable[A], ahead: int) -> Iterator[B]:
    """Like a pool's `map`, but it takes at most `ahead` items more than it has given results for."""
    running: deque[Future[B]] = deque()
    try:
        for item in items:
            running.append(submit(item))
            while running and (len(running) > ahead or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def helped_map(pool: Executor, helpers: int, function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Like `map`, on this thread and on up to `helpers` of the pool's, as they fall idle.

    It waits only for items that another thread has begun, so the pool's own threads may call it.
    """
    jobs: _Jobs = deque((partial(function, item), Future()) for item in items)
    futures = deque(future for _, future in jobs)
    try:
        with suppress(RuntimeError):  # the pool is shutting down
            for _ in range(min(helpers, len(jobs) - 1)):
                pool.submit(_work, jobs, lambda: False)
        while futures:
            _work(jobs, futures[0].done)
            yield futures.popleft().result()
    finally:
        jobs.clear()


def _work(jobs: _Jobs, is_enough: Callable[[], bool]) -> None:
    while not is_enough():
        try:
            job, future = jobs.popleft()
        except IndexError:
            return
        try:
            future.set_result(job())
        except BaseException as error:  # Ctrl-C too: the caller gets it from the future
            jobs.clear()
            future.set_exception(error)


def wait_for_native_threads(most_s: float) -> None:
    """Until every thread that a library started is asleep. Only Linux says so; elsewhere it returns at once."""
    deadline = time.monotonic() + most_s
    while _has_running_native_thread() and time.monotonic() < deadline:
        time.sleep(0.001)


def _has_running_native_thread() -> bool:
    ours = {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has just ended
            if task.name not in ours and (task / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R":
                return True
    return False
