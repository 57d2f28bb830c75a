"""Time `bt serve` on loopback: DICOM intake beside pynetdicom's own storescp, its memory, HTTP, and an exam.

Needs DCMTK and Orthanc.
"""

import http.client
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bt_bench.generated import write_series
from bt_bench.samples import write_phantoms

_SENDERS, _SERIES, _SLICES = 8, 100, 20
_EXAMS, _EXAM_SLICES, _QUIET_SECONDS = 5, 150, 2
_BT = str(Path(sys.executable).with_name("bt"))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, (dicom, web, pacs) = Path(name), free_ports(3)
        folders = [write_series(scratch / f"in/{number}", _SLICES) for number in range(_SERIES)]
        storescp = [sys.executable, "-m", "pynetdicom", "storescp", "-ba", "127.0.0.1", "-od", str(scratch / "pacs")]
        with running([*storescp, str(pacs)], pacs):
            theirs = _SERIES * _SLICES / _send(folders, pacs)
            waiting = [_BT, "serve", "--dicom-port", str(dicom), "--quiet-seconds", "600"]  # so it classifies nothing
            with running([*waiting, "--spool", str(scratch / "intake")], dicom):
                intake = _SERIES * _SLICES / _send(folders, dicom)
            options = f"--dicom-port {dicom} --http-port {web} --send-to PACS@127.0.0.1:{pacs} --quiet-seconds 1"
            with running([_BT, "serve", *options.split(), "--spool", str(scratch / "spool")], web) as service:
                seconds, memory = 0.0, []
                for start in range(0, _SERIES, 25):
                    seconds += _send(folders[start : start + 25], dicom)
                    memory.append(_resident_mb(service.pid))
                stopped = time.monotonic()
                while len(list(scratch.glob("spool/results/*.json"))) < _SERIES or any(scratch.glob("spool/outbox/*")):
                    time.sleep(0.1)
                ours, after = _SERIES * _SLICES / seconds, time.monotonic() - stopped
                print(f"| {_SENDERS} senders, {_SERIES} series of {_SLICES} slices | Figure |\n|---|--:|")
                print(f"| pynetdicom's storescp | {theirs:.0f} instances/s |")
                print(f"| `bt serve`, only receiving | {intake:.0f} instances/s ({intake / theirs:.2f}x) |")
                print(f"| `bt serve`, classifying and sending too | {ours:.0f} instances/s ({ours / theirs:.2f}x) |")
                print(f"| resident MB after each 25 series | {', '.join(f'{one:.0f}' for one in memory)} |")
                print(f"| from the last instance to the last result in the PACS | {after:.1f} s |\n")
                _http(scratch, web)
        _exam(scratch)


def _exam(scratch: Path) -> None:
    """From the end of the quiet time until Orthanc has the report and the key images."""
    dicom, pacs, rest = free_ports(3)
    settings = {"DicomPort": pacs, "HttpPort": rest, "StorageDirectory": str(scratch / "orthanc")}
    (scratch / "orthanc.json").write_text(json.dumps(settings))
    options = f"--dicom-port {dicom} --send-to PACS@127.0.0.1:{pacs} --quiet-seconds {_QUIET_SECONDS}"
    spool, seconds = scratch / "exams", []
    with (
        running(["/usr/sbin/Orthanc", str(scratch / "orthanc.json")], pacs),
        running([_BT, "serve", *options.split(), "--spool", str(spool)], dicom),
    ):
        for number in range(1, _EXAMS + 1):
            folders = [write_series(scratch / f"exam/{number}/{n}", _EXAM_SLICES, f"1.2.{number}") for n in range(4)]
            _send(folders, dicom)
            quiet_from = time.monotonic() + _QUIET_SECONDS
            while len(list(spool.glob("results/*.json"))) < number or any(spool.glob("outbox/*")):
                time.sleep(0.02)
            seconds.append(time.monotonic() - quiet_from)
    span = f"{min(seconds):.1f} to {max(seconds):.1f} s"
    print(
        f"\nAn exam of {4 * _EXAM_SLICES} slices in four series is in Orthanc {span} after the end of the quiet time."
    )


def _http(scratch: Path, port: int) -> None:
    write_phantoms(scratch / "jpeg", 1)
    jpeg = next(scratch.glob("jpeg/*")).read_bytes()
    files = sorted(write_series(scratch / "series", 176).iterdir())
    part = b'--x\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n%s\r\n'
    form = b"".join(part % path.read_bytes() for path in files) + b"--x--\r\n"
    print("| HTTP | Clients | Median ms | Slices/s |\n|---|--:|--:|--:|")
    for title, body, kind, slices, clients in (
        ("a JPEG", jpeg, "image/jpeg", 1, 1),
        ("a JPEG", jpeg, "image/jpeg", 1, 16),
        ("a form of 176 DICOM files", form, "multipart/form-data; boundary=x", 176, 1),
    ):
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            times = [one for some in pool.map(partial(_post, body, kind), [port] * clients) for one in some]
        rate = len(times) * slices / (time.perf_counter() - started)
        print(f"| {title} | {clients} | {1000 * statistics.median(times):.1f} | {rate:.0f} |")


def _post(body: bytes, kind: str, port: int) -> list[float]:
    connection, times = http.client.HTTPConnection("127.0.0.1", port), list[float]()
    while sum(times) < 2:
        started = time.perf_counter()
        connection.request("POST", "/classify", body, {"Content-Type": kind})
        assert json.loads(connection.getresponse().read())["label"]
        times.append(time.perf_counter() - started)
    return times


def _send(folders: list[Path], port: int) -> float:
    def send(folder: Path) -> None:
        command = ["/usr/bin/storescu", "-R", "+sd", "127.0.0.1", str(port), str(folder)]
        subprocess.run(command, env=os.environ | {"TCP_NODELAY": "1"}, check=True)

    started = time.perf_counter()
    with ThreadPoolExecutor(_SENDERS) as pool:
        list(pool.map(send, folders))
    return time.perf_counter() - started


@contextmanager
def running(command: list[str], port: int) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def _resident_mb(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


if __name__ == "__main__":
    main()
