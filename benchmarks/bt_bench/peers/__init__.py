"""The peers: what the same job takes with the usual libraries, at their best plain settings."""

import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from tqdm import tqdm

from bt_bench.case import Case, Record, Report, Row
from bt_bench.child import apart
from bt_bench.models import Entry
from bt_bench.turns import Ratio
from bt_runtime.engines import installed
from bt_runtime.errors import BtError, missing_extra
from bt_runtime.model import ModelInfo

REFERENCE = "efficientnet_b0"
_LARGEST_BATCH = 16  # past this, the peers only lose the cache
_APP = "import bt_runtime; from openvino.tools.benchmark.main import main; main()"  # with its telemetry off
_STOCK, _EAGER, _B0 = "its stock pipeline", "PyTorch eager", "EfficientNet-B0's pipeline"
_BENCHMARK_APP = "benchmark_app, model only"
_COLUMNS = [*(column for title in (_STOCK, _EAGER, _B0) for column in (title, f"{title}, spread")), _BENCHMARK_APP]


def check_installed() -> None:
    if missing := [name for name in ("torch", "timm", "sklearn", "skimage", "pywt") if not find_spec(name)]:
        raise BtError(missing_extra(f"{missing[0]}, which the peers need,", "peers"))


def measure(report: Report, models: dict[str, Entry], base: Case, options: Namespace, scratch: Path) -> None:
    """Add the peers' rows. Then the best row of each runs in turns with ours, which gives the ratios."""
    pairs = dict.fromkeys((row.model, row.backend) for row in report.rows if row.engine)
    cases = list(_cases(models, base, options.batch_sizes, scratch))
    best: dict[tuple[str, str | None], tuple[float, Case]] = {}
    for name, case in tqdm(cases, "peers", disable=None, leave=False):
        row = Row(name, "fp32", case.backend, "files", case.batch_size, peer=case.peer)
        report.rows.append(row := replace(row, **apart("measure.timing", case)))
        if row.images_per_second and row.images_per_second > best.get((name, case.peer), (0,))[0]:
            best[name, case.peer] = row.images_per_second, case
    table = report.tables["Times as fast as each peer's best row"] = []
    for name, backend in tqdm(pairs, "in turns", disable=None, leave=False):
        ours = replace(base, model=models[name].file, backend=backend, device=options.device, repeats=options.repeats)
        # PyTorch is loaded last, as a stock pipeline holds the libraries that are already loaded to one thread.
        wanted = {_STOCK: (name, "stock"), _B0: (REFERENCE, "stock"), _EAGER: (name, "eager")}
        rivals = {title: best[key][1] for title, key in wanted.items() if key in best and "files" in options.work}
        ratios: Record = {"model": Path(name).name, "engine": backend} | dict.fromkeys(_COLUMNS)
        ratios |= _ratios_in_turns(ours, rivals) if rivals else {}
        if "error" in ratios:
            report.rows.append(Row(name, None, backend, "files", None, peer="in turns", error=ratios.pop("error")))
        if backend == "openvino" and "model" in options.work:
            ratios[_BENCHMARK_APP] = _against_benchmark_app(report, name, models[name].info, ours)
        table.append(ratios)


def _cases(models: dict[str, Entry], base: Case, sizes: Sequence[int], scratch: Path) -> Iterator[tuple[str, Case]]:
    """Each with the name of the model that it is a peer of."""
    from bt_bench.peers.build import prepare

    engines = [name for name in installed() if name != "tensorrt"]
    sizes = [size for size in sizes if size <= _LARGEST_BATCH] or [min(sizes)]
    infos = {REFERENCE: None, **{name: entry.info for name, entry in models.items()}}
    for number, (name, info) in enumerate(infos.items()):
        if info is None or "recipe" in info.provenance:  # a fused model doesn't say how to build it again
            prepare(info, folder := scratch / f"peer{number}")
            kinds = [("stock", engine) for engine in engines] + [("eager", "torch")] * bool(info)
            for (peer, engine), size in product(kinds, sizes):
                yield name, replace(base, model=str(folder), backend=engine, batch_size=size, peer=peer)


def _ratios_in_turns(ours: Case, rivals: dict[str, Case]) -> Record:
    """Ours has all its files in one call, which is what `bt predict` does."""
    found = apart("measure.turns", ours, *rivals.values())
    if "error" in found:
        return found
    ratios: Record = {}
    for title, rates in zip(rivals, found["rates"][1:], strict=True):
        ratio = Ratio.of(found["rates"][0], rates)
        ratios |= {title: round(ratio.median, 2), f"{title}, spread": ratio.spread}
    return ratios


def _against_benchmark_app(report: Report, name: str, info: ModelInfo, ours: Case) -> float | None:
    """Add its row, and one of ours that also keeps a slice on each core. As a program of its own, it takes no turns."""
    row = Row(name, info.precision, "openvino", "model", None, ours.threads, untrained=info.untrained)
    own = replace(row, **apart("measure.timing", replace(ours, work="model")))
    app = replace(row, batch_size=1, peer="benchmark_app", **_benchmark_app(ours, info))
    report.rows += [own, app]
    if not (own.images_per_second and app.images_per_second):
        return None
    return round(own.images_per_second / app.images_per_second, 2)


def _benchmark_app(case: Case, info: ModelInfo) -> Record:
    rows, columns = info.input_shape
    settings = f"-hint throughput -infer_precision f32 -t {max(1, round(case.seconds))} -shape [1,{rows},{columns}]"
    command = [sys.executable, "-c", _APP, "-m", case.model, *settings.split()]
    command += ["-nthreads", str(case.threads)] if case.threads else []
    done = subprocess.run(command, capture_output=True, text=True)
    if found := re.search(r"Throughput:\s*([\d.]+) FPS", done.stdout):
        return {"images_per_second": round(float(found[1]), 1)}
    return {"error": (done.stdout + done.stderr).strip().rpartition("\n")[2]}
