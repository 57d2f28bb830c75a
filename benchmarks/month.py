"""A month of `bt serve` on a fast clock: its disk, memory and worklist, with PACS outages. Needs DCMTK.

It drives the service's own spool, worker, sender and lifetimes in one process, which is why it reaches past the
runtime's public names. Only the listeners are left out.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

from bt_bench.generated import write_series
from bt_bench.sensors import memory_mb
from bt_runtime import Classifier
from bt_runtime.model import load_model
from bt_runtime.scans import find_files
from bt_runtime.serve import disk, worklist
from bt_runtime.serve.config import Config, Peer
from bt_runtime.serve.intake import dicom_arrival
from bt_runtime.serve.lifetimes import tidy
from bt_runtime.serve.live import LiveModel
from bt_runtime.serve.pacs import Pacs
from bt_runtime.serve.sender import Sender
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.worker import Worker
from service import free_ports, running

_DAYS, _DAY_SECONDS = 30, 86400
_OUTAGES = (3, 4, 12, 13, 14, 23)  # the days on which the PACS is away
_SLICES, _SIZE = 4, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exams", type=int, default=5000)
    parser.add_argument("--keep-days", type=float, default=7, help="shorter than the month, to show the level state")
    options = parser.parse_args()
    os.environ["TCP_NODELAY"] = "1"  # or storescp takes 40 ms to acknowledge each file
    with tempfile.TemporaryDirectory() as name:
        scratch, (port,), now = Path(name), free_ports(1), [time.time()]
        peer = Peer("PACS", "127.0.0.1", port)
        config = Config(0, spool=scratch / "spool", send_to=peer, quiet_seconds=0, keep_days=options.keep_days)
        spool = Spool(scratch / "spool", config.max_spool_gb * 1e9, clock=lambda: now[0])
        worker = Worker(config, spool, LiveModel(load_model(), Classifier))
        print("| Day | Exams so far | Exams kept | Unsent files | Disk MB | Resident MB | Worklist ms |")
        print("|--:|--:|--:|--:|--:|--:|--:|")
        count = 0
        for day in range(1, _DAYS + 1):
            for _ in range(options.exams * day // _DAYS - count):
                now[0] += _DAYS * _DAY_SECONDS / options.exams
                _receive(spool, scratch / "exam")
                deque(worker.step(), maxlen=0)
                count += 1
            with ExitStack() as stack:
                if day not in _OUTAGES:
                    stack.enter_context(running(["/usr/bin/storescp", "--ignore", str(port)], port))
                deque(Sender(Pacs(config, peer), spool).step(), maxlen=0)
            deque(tidy(spool, config), maxlen=0)
            if day % 5 == 0 or day == 14:
                kept, disk_mb = spool.catalogue.total("1", "1"), disk.size_bytes(spool.root) / 1e6
                cells = day, count, kept, len(spool.outbox), f"{disk_mb:.0f}", memory_mb("VmRSS"), _listing_ms(spool)
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _receive(spool: Spool, folder: Path) -> None:
    for file in find_files(str(write_series(folder, _SLICES, size=_SIZE))):
        arrival = dicom_arrival(file)
        assert arrival
        spool.store(arrival)
    shutil.rmtree(folder)


def _listing_ms(spool: Spool) -> str:
    seconds = []
    for _ in range(9):
        started = time.perf_counter()
        json.dumps(worklist.listing(spool, "", False, 0))
        seconds.append(time.perf_counter() - started)
    return f"{1000 * statistics.median(seconds):.1f}"


if __name__ == "__main__":
    main()
