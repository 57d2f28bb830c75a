"""The `bt-bench` command."""

import argparse
import math
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import get_args

import bt_models
from bt_bench import device, paper, peers, sensors
from bt_bench.case import Case, Report, Row, Work
from bt_bench.compare import compare
from bt_bench.models import PRECISIONS, Entry, Variant, choose_variants, is_one_trained_model, provide, recipes
from bt_bench.plan import Bench
from bt_bench.plot import plot
from bt_bench.samples import list_exams, list_scans, write_phantoms
from bt_bench.tables import FORMATS
from bt_runtime.cli import add_engine_arguments, new_parser, positive, run_command, say, text_output
from bt_runtime.engines import ENGINES, Mode, Profile, default_path
from bt_runtime.errors import BtError, UnavailableError
from bt_runtime.scans import is_scan
from bt_runtime.support import check_writable

_GENERATED_FILES = 512
_ENDINGS = {".md": "markdown", ".csv": "csv", ".json": "json"}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:1]) == ["device"]:
        return device.main(arguments[1:])
    if is_comparing := list(arguments[:1]) == ["compare"]:
        description = "Set the JSON results of several devices side by side."
        parser = new_parser("bt-bench compare", description, "bt-bench compare pi.json jetson.json")
        parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    else:
        description = "Measure latency, throughput and memory by batch size. See also: bt-bench compare|device --help"
        parser = new_parser("bt-bench", description, "bt-bench --batch-sizes 1,8 --max-p99-ms 20 --save-profile")
        _add_arguments(parser)
    parser.add_argument("--format", choices=FORMATS, help="default: by --output's ending, or else table")
    parser.add_argument("--output", type=Path, metavar="FILE")
    parser.set_defaults(run=_compare if is_comparing else _run)
    return run_command(parser, arguments[is_comparing:])


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--all", action="store_true", help="every recipe, in each precision, on each engine")
    names = f"a file, or one of: {', '.join(recipes())}; default: the default model"
    add("--model", nargs="+", action="extend", metavar="FILE|NAME", help=names)
    add("--backend", nargs="+", action="extend", choices=("auto", *ENGINES), help="default: all installed")
    add("--precision", nargs="+", action="extend", choices=PRECISIONS, help="take the named models in these")
    add("--batch-sizes", type=_counts, default=[1, 8, 16, 32, 64], metavar="N,N", help="default: 1,8,16,32,64")
    add("--work", nargs="+", action="extend", choices=get_args(Work), help="default: model files; with --all, model")
    add("--data", type=Path, metavar="FOLDER", help="scans to read, best in class folders; default: generated ones")
    add("--seconds", type=_amount, default=2.0, help="the least time for a row; default: 2")
    add("--peers", action="store_true", help="time the stock pipelines too; needs the peers extra")
    add("--repeats", type=positive, default=5, metavar="N", help="of the turns against the peers; default: 5")
    add("--paper", action="store_true", help="the mica paper's hardware table, beside this machine")
    add("--sustain", type=_amount, metavar="SECONDS", help="one long run instead, to show throttling and growth")
    add("--max-p99-ms", type=_amount, metavar="MS", help="a budget for a call")
    add("--max-memory-mb", type=_amount, metavar="MB", help="a budget for the process")
    add("--plot", type=Path, metavar="FILE.svg")
    meaning = "keep the fastest settings within the budgets, for bt predict and bt serve"
    add("--save-profile", nargs="?", type=Path, const=default_path(), metavar="FILE", help=meaning)
    add_engine_arguments(parser, threads=False)
    add("--threads", type=_counts, default=[None], metavar="N,N", help="default: the usable cores, up to 8")


def _run(options: argparse.Namespace) -> int:
    if options.paper:
        options.model, options.batch_sizes, options.work = ["mica"], paper.BATCH_SIZES, ["model"]
    options.work = list(dict.fromkeys(options.work or (["model"] if options.all else ["model", "files"])))
    _check(options)
    variants = _variants(options)
    with ExitStack() as stack:
        stream = stack.enter_context(text_output(options.output))
        picture = options.plot and stack.enter_context(text_output(options.plot))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        base, inputs = _inputs(options, scratch)
        models, absent = _models(options, variants)
        bench, report = Bench(options, models, base), Report(sensors.machine() | inputs)
        if options.sustain:
            bench.sustain(report, options.sustain)
        else:
            bench.measure(report)
        if options.peers:
            peers.measure(report, models, replace(base, threads=options.threads[0]), options, scratch)
        report.rows += absent
        if options.paper and models:
            name, first = next(iter(models.items()))
            report.tables[paper.TITLE] = paper.paper_table(report, name, first.info)
        if profile := options.save_profile and bench.best_profile(report.rows):
            profile.save(options.save_profile)  # first, as standard output may be a closed pipe
        if picture:
            picture.write(plot(report.rows))
        FORMATS[_format(options)](report, stream)
    return max(any(row.error for row in report.rows), _judge(options, profile, report))


def _variants(options: argparse.Namespace) -> dict[str, Variant]:
    default = recipes() if options.all else [bt_models.default((options.backend or ["auto"])[0])]
    variants = choose_variants(options.model or default, options.precision or (PRECISIONS if options.all else ()))
    if missing := set(options.precision or ()) - {variant.precision for variant in variants.values()}:
        raise BtError(f"none of these models is {min(missing)}; export one and give it to --model")
    if options.save_profile and not is_one_trained_model(variants):
        raise BtError("--save-profile chooses by speed, so it takes one trained model, in any of its precisions")
    return variants


def _inputs(options: argparse.Namespace, scratch: Path) -> tuple[Case, dict[str, str]]:
    """What all rows share, and the lines of the header that describe their inputs."""
    folder, exams, header = options.data or scratch / "exam", [], {"files": "those of the exams"}
    if options.work != ["exam"]:
        if options.data is None:
            write_phantoms(folder := scratch / "scans", _GENERATED_FILES)
        kind = "files" if options.data else "generated 512 x 512 JPEG phantoms"
        header["files"] = f"{len(list_scans(folder))} {kind}"
    if "exam" in options.work:
        if options.data is None:
            from bt_bench.generated import write_exam  # pydicom and nibabel are slow to load

            write_exam(scratch / "exam")
        exams = list_exams(options.data or scratch / "exam")
        kind = "files" if options.data else "generated 256 x 256 DICOM files"
        header["exams"] = f"{len(exams)}, in {sum(map(len, exams))} {kind}"
    mode: Mode = options.mode or "throughput"
    return Case("", "onnxruntime", "files", None, str(folder), options.seconds, mode=mode, exams=exams), header


def _models(options: argparse.Namespace, variants: dict[str, Variant]) -> tuple[dict[str, Entry], list[Row]]:
    """Those that are there or can be made, and for each of the others a row that says why not."""
    models, absent = {}, []
    for name, variant in variants.items():
        try:
            models[name] = provide(name, variant)
        except BtError as error:
            row = Row(name, variant.precision, "any", options.work[0], None, untrained=True)
            is_skipped = options.all and isinstance(error, UnavailableError)
            absent.append(replace(row, skipped=str(error)) if is_skipped else replace(row, error=str(error)))
    return models, absent


def _check(options: argparse.Namespace) -> None:
    if options.sustain and any(
        (options.peers, options.paper, options.save_profile, options.plot, options.max_p99_ms, options.max_memory_mb)
    ):
        raise BtError("--sustain takes no budgets, peers, plot, profile or --paper; run it by itself")
    if options.peers and options.work == ["exam"]:
        raise BtError("--peers times pictures, not exams; add --work files, or see benchmarks/series.py")
    if options.plot and options.plot.suffix.lower() != ".svg":
        raise BtError(f"the plot is SVG; expected a name such as {options.plot.stem}.svg")
    if options.output and (is_scan(options.output) or options.output.suffix == ".onnx"):
        raise BtError(f"{options.output} is a scan or a model, and would be lost; write the results elsewhere")
    if options.save_profile:
        check_writable(options.save_profile.parent)
    if options.peers:
        peers.check_installed()


def _judge(options: argparse.Namespace, profile: Profile | None, report: Report) -> int:
    """1 if a model has no row within the budgets; of its rows from files and of its exams, if it has such."""
    works = set(options.work) - {"model"} or {"model"}
    judged = [row for row in report.rows if row.within_budget is not None and row.work in works]
    met = {(row.model, row.work) for row in judged if row.within_budget}
    over = {row.model for row in judged if (row.model, row.work) not in met}
    if over:
        say(f"no row is within the budget for: {', '.join(sorted(over))}")
    if options.save_profile:
        if not profile:
            say("no row of exams or files qualifies, so no profile was saved")
            return 1
        batch = f", batch {profile.batch_size}" if profile.batch_size else ""
        chosen = f"{profile.model} on {profile.backend}{batch}, {profile.threads} threads"
        say(f"saved {chosen} in {options.save_profile}")
        return 0
    return int(bool(over))


def _compare(options: argparse.Namespace) -> int:
    if options.output and options.output.resolve() in [path.resolve() for path in options.files]:
        raise BtError(f"{options.output} is one of the inputs, and would be lost")
    with text_output(options.output) as stream:
        FORMATS[_format(options)](compare(options.files), stream)
    return 0


def _format(options: argparse.Namespace) -> str:
    return str(options.format or _ENDINGS.get(options.output.suffix.lower() if options.output else "", "table"))


def _counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def _amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected a number above 0")
    return float(text)
