"""The peers: what the same job takes with the usual libraries, at their best plain settings."""

import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from tqdm import tqdm

import bt_models
from bt_bench.case import Case, Record, Report, Row
from bt_bench.child import apart
from bt_runtime.engines import installed
from bt_runtime.errors import BtError, missing_extra
from bt_runtime.model import ModelInfo

REFERENCE = "efficientnet_b0"
_LARGEST_BATCH = 16  # past this, the peers only lose the cache
_APP = "import bt_runtime; from openvino.tools.benchmark.main import main; main()"  # with its telemetry off


def check_installed() -> None:
    if missing := [name for name in ("torch", "timm", "sklearn", "skimage", "pywt") if not find_spec(name)]:
        raise BtError(missing_extra(f"{missing[0]}, which the peers need,", "peers"))


def measure(
    report: Report, models: dict[str, ModelInfo], base: Case, sizes: Sequence[int], threads: int | None, scratch: Path
) -> None:
    from bt_bench.peers.build import prepare

    engines = [name for name in installed() if name != "tensorrt"]
    sizes, ours = [size for size in sizes if size <= _LARGEST_BATCH] or [min(sizes)], list(report.rows)
    cases = []
    for number, (name, info) in enumerate({REFERENCE: None, **models}.items()):
        if info is None or "recipe" in info.provenance:  # a fused model doesn't say how to build it again
            prepare(info, folder := scratch / f"peer{number}")
            kinds = [("stock", engine) for engine in engines] + [("eager", "torch")] * bool(info)
            for (peer, engine), size in product(kinds, sizes):
                cases.append(
                    (
                        name,
                        replace(base, model=str(folder), backend=engine, batch_size=size, threads=threads, peer=peer),
                    )
                )
    for name, case in tqdm(cases, "peers", disable=None, leave=False):
        row = Row(name, "fp32", case.backend, "files", case.batch_size, peer=case.peer)
        report.rows.append(replace(row, **apart("measure.timing", case)))
    for name, info in models.items():
        if any((row.model, row.backend, row.work) == (name, "openvino", "model") for row in ours):
            row = Row(name, info.precision, "openvino", "model", 1, threads, "benchmark_app")
            report.rows.append(replace(row, **_benchmark_app(name, info, base.seconds, threads)))
    pairs = dict.fromkeys((row.model, row.backend) for row in ours)
    report.tables["Times as fast as each peer's best row"] = [_ratios(report.rows, *pair) for pair in pairs]


def _benchmark_app(name: str, info: ModelInfo, seconds: float, threads: int | None) -> Record:
    rows, columns = info.input_shape
    settings = f"-hint throughput -infer_precision f32 -t {max(1, round(seconds))} -shape [1,{rows},{columns}]"
    command = [sys.executable, "-c", _APP, "-m", str(bt_models.shipped().get(name, name)), *settings.split()]
    done = subprocess.run(command + ["-nthreads", str(threads)] * bool(threads), capture_output=True, text=True)
    if found := re.search(r"Throughput:\s*([\d.]+) FPS", done.stdout):
        return {"images_per_second": round(float(found[1]), 1)}
    return {"error": (done.stdout + done.stderr).strip().rpartition("\n")[2]}


def _ratios(rows: list[Row], model: str, backend: str) -> Record:
    """From files, ours is the row with all of them in one call, which is what `bt predict` does."""

    def best(**wanted: object) -> float:
        matching = (row for row in rows if all(getattr(row, key) == value for key, value in wanted.items()))
        return max((row.images_per_second or 0 for row in matching), default=0)

    from_files = best(model=model, backend=backend, peer=None, batch_size=None)
    alone = best(model=model, backend=backend, peer=None, work="model")
    pairs = {
        "its stock pipeline": (from_files, best(model=model, peer="stock")),
        "PyTorch eager": (from_files, best(model=model, peer="eager")),
        "EfficientNet-B0's pipeline": (from_files, best(model=REFERENCE, peer="stock")),
        "benchmark_app, model only": (alone, best(model=model, peer="benchmark_app")),
    }
    return {"model": Path(model).name, "engine": backend} | {
        title: round(a / b, 2) if a and b else None for title, (a, b) in pairs.items()
    }
