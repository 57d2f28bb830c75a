"""The `bt-bench device` command: all that should be tried on a new device, in one file for a bug report."""

import argparse
import io
import json
import logging
import platform
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from tqdm import tqdm

import bt_models
from bt_bench import paper, sensors
from bt_bench.case import Case, Record, Report, Row
from bt_bench.child import apart
from bt_bench.tables import FORMATS
from bt_runtime import Classifier
from bt_runtime.cli import new_parser, run_command, say, text_output
from bt_runtime.engines import ENGINES, check_every_size, has_nvidia_gpu, wrong_labels
from bt_runtime.errors import BtError, UnavailableError
from bt_runtime.model import load_model
from bt_runtime.phantom import head_phantom, head_volume
from bt_runtime.support import read_text

_PAPERS_MODEL = "mica"
_PICTURES, _LESIONS_MM = 16, (0, 30)
_DRIVERS = {"NVIDIA driver": Path("/proc/driver/nvidia/version"), "Jetson": Path("/etc/nv_tegra_release")}
_COLUMNS = ("model", "engine", "result", "batch sizes", "features off %", "probabilities off", "wrong labels")
_TITLE = "The self-test at every batch size, and generated scans against the CPU"


def main(arguments: Sequence[str]) -> int:
    description = "Try a new device: the self-tests, a comparison with the CPU, and the mica paper's table."
    parser = new_parser("bt-bench device", description, "bt-bench device --output jetson.md")
    parser.add_argument("--output", type=Path, default=Path("device.md"), metavar="FILE.md", help="default: device.md")
    parser.add_argument("--model", nargs="+", action="extend", metavar="FILE|NAME", help="default: every shipped model")
    parser.add_argument("--device", help="for OpenVINO: GPU or NPU; for TensorRT: the GPU's number")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time for a timing; default: 2")
    parser.set_defaults(run=_run)
    return run_command(parser, arguments)


def _run(options: argparse.Namespace) -> int:
    """No engine is loaded in this process, so that one which crashes becomes a line of the report."""
    if options.output.suffix != ".md":
        raise BtError(f"the report is Markdown; expected a name such as {options.output.stem}.md")
    models = options.model or list(bt_models.shipped())
    for name in models:
        if load_model(name).info.self_test is None:
            raise BtError(f"{name} holds no stored answers; export it again")
    drivers = {name: text.splitlines()[0] for name, path in _DRIVERS.items() if (text := read_text(path))}
    report = Report(sensors.machine() | {"system": platform.platform()} | drivers)
    with text_output(options.output) as stream:
        checks = report.tables[_TITLE] = _checks(models, options.device)
        if engines := [one["engine"] for one in checks if (one["model"], one["result"]) == (_PAPERS_MODEL, "pass")]:
            _add_papers_table(report, engines, options)
        FORMATS["markdown"](report, stream)
    FORMATS["table"](report, sys.stdout)
    say(f"saved this in {options.output}; it holds no scan, and can be attached to a bug report")
    results = {one["result"] for one in checks}
    passing = {one["engine"] for one in checks if one["result"] == "pass"}
    if has_nvidia_gpu() and "tensorrt" not in passing and (options.device or "0").isdecimal():
        say("no model has run on the NVIDIA GPU; the rows of tensorrt say why")
        return 1
    return int("FAIL" in results or not passing or any(row.error for row in report.rows))


def _checks(models: list[str], device: str | None) -> list[Record]:
    """A row for each model on each engine. One that is not installed gets a row too, which says what to install."""
    pairs = tqdm(list(product(models, ENGINES)), "checking", disable=None, leave=False)
    found = {(name, engine): _check_apart(name, engine, device) for name, engine in pairs}
    rows = []
    for (name, engine), one in found.items():
        on_cpu = (found[name, other] for other in ENGINES if " on CPU" in found[name, other].get("on", ""))
        rows.append(dict.fromkeys(_COLUMNS) | {"model": name, "engine": engine} | _judged(one, next(on_cpu, None)))
    return rows


def _check_apart(name: str, engine: str, device: str | None) -> Record:
    device = None if engine == "onnxruntime" else device  # it is the CPU that the others are compared with
    return apart("device.check", Case(name, engine, "model", None, "", 0, device=device))


def _judged(found: Record, cpu: Record | None) -> Record:
    if "probabilities" not in found:
        return {"result": "FAIL" if "error" in found else "skip", "remarks": found.get("error") or found["skipped"]}
    row = {"result": "pass", "batch sizes": f"1 to {found['sizes']}", "features off %": 100 * found["features_off"]}
    if cpu and cpu is not found:
        row["probabilities off"] = float(np.abs(np.subtract(found["probabilities"], cpu["probabilities"])).max())
        row["wrong labels"] = wrong_labels(found["probabilities"], cpu["probabilities"])
        row["result"] = "FAIL" if row["wrong labels"] else "pass"
    remarks = [found["on"], *found["warnings"], *["no CPU engine ran, so it was compared with none"] * (cpu is None)]
    return row | {"remarks": "; ".join(remarks)}


def check(case: Case) -> Record:
    """A task for a fresh process: one model on one engine."""
    logging.getLogger("bt_runtime").addHandler(logging.StreamHandler(warnings := io.StringIO()))
    try:
        classifier = Classifier(case.model, case.backend, device=case.device)
    except UnavailableError as error:
        return {"skipped": str(error)}
    assert classifier.info.self_test
    features_off = check_every_size(classifier.engine, classifier.info.self_test)
    results = list(classifier.predict_many(head_phantom(seed, 256, seed % 2 == 0) for seed in range(_PICTURES)))
    results += [classifier.predict_volume(*head_volume(lesion_mm=size_mm)) for size_mm in _LESIONS_MM]
    rejected = dict.fromkeys(classifier.info.classes, 0.0)
    return {
        "on": classifier.engine.description,
        "sizes": classifier.engine.batch_size,
        "features_off": features_off,
        "probabilities": [list((one.probabilities or rejected).values()) for one in results],
        "warnings": list(dict.fromkeys(warnings.getvalue().splitlines())),
    }


def _add_papers_table(report: Report, engines: list[str], options: argparse.Namespace) -> None:
    if options.device:  # an engine that lacks it would only fail
        engines = [name for name in engines if name != "onnxruntime"] or engines
    arguments = ["--paper", "--format", "json", "--seconds", str(options.seconds), "--backend", *engines]
    arguments += ["--device", options.device] if options.device and engines != ["onnxruntime"] else []
    say("timing the paper's model")
    done = subprocess.run([sys.executable, "-m", "bt_bench", *arguments], capture_output=True, text=True)
    if not done.stdout:
        report.rows.append(Row(_PAPERS_MODEL, None, " ".join(engines), "model", None, error=done.stderr.strip()[-300:]))
        return
    timed = json.loads(done.stdout)
    report.rows += [Row(**row) for row in timed["rows"]]
    report.tables[paper.TITLE] = timed["tables"][paper.TITLE]
