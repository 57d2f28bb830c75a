"""The `bt-bench` command."""

import argparse
import math
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from tqdm import tqdm

import bt_models
from bt_bench import peer
from bt_bench.case import Case, Row, Work
from bt_bench.measure import measure_apart
from bt_bench.samples import list_images, write_phantoms
from bt_bench.tables import FORMATS, machine
from bt_runtime import Classifier
from bt_runtime.command import add_engine_arguments, new_parser, positive, run_command, text_output
from bt_runtime.engines import ENGINES, installed
from bt_runtime.errors import BtError, EngineError, UnavailableError
from bt_runtime.model import ModelInfo, load_model

_GENERATED_FILES = 512


def main(arguments: Sequence[str] | None = None) -> int:
    description = "Measure latency, throughput and peak memory by batch size: of the model alone, and from files."
    parser = new_parser("bt-bench", description, "bt-bench --backend onnxruntime --batch-sizes 1,8 --format markdown")
    parser.add_argument("--model", nargs="+", action="extend", metavar="FILE|NAME", help="default: the default model")
    parser.add_argument(
        "--backend", nargs="+", action="extend", choices=("auto", *ENGINES), help="default: all installed"
    )
    parser.add_argument("--precision", nargs="+", action="extend", help="take the shipped models of these precisions")
    parser.add_argument("--batch-sizes", type=_sizes, default=[1, 8, 16, 32], metavar="N,N", help="default: 1,8,16,32")
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="image files to read; default: generated JPEG files"
    )
    parser.add_argument("--seconds", type=_seconds, default=2.0, help="the least time for a row; default: 2")
    parser.add_argument("--peers", action="store_true", help="time EfficientNet-B0 too; needs the export extra")
    parser.add_argument("--format", choices=FORMATS, default="table")
    parser.add_argument("--output", type=Path, metavar="FILE")
    add_engine_arguments(parser)
    parser.set_defaults(run=_run)
    return run_command(parser, arguments)


def _run(options: argparse.Namespace) -> int:
    models = _models(options.model, options.precision, options.backend)
    with text_output(options.output) as stream, tempfile.TemporaryDirectory() as scratch:
        folder = options.data or Path(scratch)
        if options.data is None:
            write_phantoms(folder, _GENERATED_FILES)
        files = f"{len(list_images(folder))} {'images' if options.data else 'generated 512 x 512 JPEG phantoms'}"
        cases = list(_cases(options, models, folder, Path(scratch, "peer.onnx")))
        rows = [measure_apart(case, row) for case, row in tqdm(cases, "measuring", disable=None, leave=False)]
        FORMATS[options.format](machine() | {"files": files} | _against_peer(rows), rows, stream)
    return int(any(row.error for row in rows))


def _models(names: list[str] | None, precisions: list[str] | None, backends: list[str] | None) -> dict[str, ModelInfo]:
    models = {
        name: load_model(name).info
        for name in names
        or (bt_models.shipped() if precisions else [bt_models.default(backends[0] if backends else "auto")])
    }
    present = {info.precision for info in models.values()}
    if missing := set(precisions or ()) - present:
        raise BtError(
            f"no model here is {min(missing)}, only {', '.join(sorted(present))}; export one and give --model"
        )
    return {name: info for name, info in models.items() if not precisions or info.precision in precisions}


def _cases(
    options: argparse.Namespace, models: dict[str, ModelInfo], folder: Path, peer_file: Path
) -> Iterator[tuple[Case, Row]]:
    works: tuple[Work, ...] = ("model", "files")
    loads: list[tuple[Work, int | None]] = [*product(works, options.batch_sizes), ("files", None)]
    pairs = [(name, backend) for name in models for backend in options.backend or _usable(name, options.device)]
    for (name, backend), (work, size) in product(pairs, loads):
        case = Case(
            name, backend, work, size, str(folder), options.seconds, options.threads, options.mode, options.device
        )
        yield case, Row(Path(name).name, models[name].precision, backend, work, size)
    if options.peers:
        peer.export_peer(peer_file)
        for size in options.batch_sizes:
            case = Case(
                str(peer_file), "onnxruntime", "files", size, str(folder), options.seconds, options.threads, peer=True
            )
            yield case, Row(peer.NAME, "fp32", "onnxruntime", "files", size)


def _usable(model: str, device: str | None) -> list[str]:
    """The installed engines that have the device and the precision. A broken one stays: its rows say why."""
    usable = []
    for backend in installed():
        try:
            Classifier(model, backend, device=device)
        except UnavailableError:
            continue
        except EngineError:
            pass
        usable.append(backend)
    return usable or ["auto"]


def _against_peer(rows: list[Row]) -> dict[str, str]:
    """Each model's run over all the files, against the peer at its best batch size."""
    best = max((row.images_per_second or 0 for row in rows if row.model == peer.NAME), default=0)
    ours = (row for row in rows if best and row.batch_size is None)
    ratios = [f"{r.model} on {r.backend} {r.images_per_second / best:.1f}x" for r in ours if r.images_per_second]
    return {f"against {peer.NAME}": ", ".join(ratios)} if ratios else {}


def _sizes(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected a number above 0")
    return float(text)
