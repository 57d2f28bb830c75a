"""The `bt` command."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import bt_models
from bt_runtime.classifier import Classifier, Tally
from bt_runtime.command import add_command, add_engine_arguments, new_parser, run_command, text_output
from bt_runtime.engines import ENGINES, installed, selftest
from bt_runtime.errors import BtError, EngineError, UnavailableError
from bt_runtime.formats import FORMATS, printable
from bt_runtime.model import load_model
from bt_runtime.results import Result
from bt_runtime.scans.reader import is_scan


def main(arguments: Sequence[str] | None = None) -> int:
    parser = new_parser("bt", "Classify brain MRI. A research aid, not a medical device.", "bt predict scans/")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model_help = f"a file, or a shipped model: {', '.join(bt_models.shipped())}"

    example = "bt predict scans/ --format csv --output results.csv"
    predict = add_command(commands, "predict", "Classify images, series and volumes.", example, _predict)
    predict.add_argument("paths", nargs="+", metavar="PATH", help="files, folders or zip archives")
    predict.add_argument("--model", metavar="FILE|NAME", help=model_help)
    predict.add_argument("--backend", choices=("auto", *ENGINES), default="auto")
    predict.add_argument("--format", choices=FORMATS, help="default: by --output's ending, or else table")
    predict.add_argument("--output", type=Path, metavar="FILE", help="written only once it is whole")
    predict.add_argument("--overlays", type=Path, metavar="DIR", help="save each slice with the tumour map on it")
    predict.add_argument("--report", type=Path, metavar="FILE.html", help="one self-contained page, most urgent first")
    predict.add_argument("--cache-dir", type=Path, metavar="DIR", help="where to keep compiled models")
    add_engine_arguments(predict)

    info = add_command(commands, "info", "Describe a model.", "bt info edge --format json", _info)
    info.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    info.add_argument("--format", choices=("table", "json"), default="table")

    description = "Check models' stored answers on every engine that is installed."
    test = add_command(commands, "selftest", description, "bt selftest mine.onnx", _selftest)
    test.add_argument("models", nargs="*", metavar="MODEL", help="default: every shipped model")
    test.add_argument("--backend", choices=ENGINES, help="default: all")
    add_engine_arguments(test)

    description = "Build a model's TensorRT engine ahead of time. With tensorrt-rtx, this needs no GPU."
    build = add_command(commands, "build-engine", description, "bt build-engine edge-fp16 --cache-dir plans", _build)
    build.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    build.add_argument("--cache-dir", type=Path, metavar="DIR", help="default: ~/.cache/bt-edge")
    build.add_argument("--device", metavar="N", help="build for this GPU alone")
    return run_command(parser, arguments)


def _predict(options: argparse.Namespace) -> int:
    model = load_model(options.model, options.backend)
    for target in filter(None, (options.output, options.report)):
        if is_scan(target) or target.resolve() == Path(model.source).resolve():
            raise BtError(f"{target} is a scan or the model, and would be lost; write the results elsewhere")
    if options.output and options.report and options.output.resolve() == options.report.resolve():
        raise BtError("--output and --report name the same file")
    classifier = Classifier(model, options.backend, cache_dir=options.cache_dir, **_engine_options(options))
    info, tally, counts = classifier.info, Tally(), Counter[str]()
    chosen = " (chosen by auto)" if options.backend == "auto" else ""
    _say(f"model {info.name} ({info.precision}), {classifier.engine.description}{chosen}")

    ending = options.output.suffix.lower().lstrip(".") if options.output else ""
    write = FORMATS[options.format or (ending if ending in FORMATS else "table")]
    with ExitStack() as stack:
        stream = stack.enter_context(text_output(options.output))
        if sys.stderr.isatty():
            from bt_runtime.progress import BarTally

            tally = stack.enter_context(BarTally())
            stream = tally.beside(stream)
        results = classifier.predict_many(options.paths, tally, ignore=[options.overlays] if options.overlays else [])
        if options.overlays:
            from bt_runtime.pictures.overlays import with_overlays

            results = with_overlays(results, options.overlays, classifier.threads)
        if options.report:
            from bt_runtime.pictures.report import with_report

            results = with_report(results, info, stack.enter_context(text_output(options.report)))
        write(_counted(results, counts), info.classes, stream)

    summary = [f"{counts[status]} {status}" for status in ("ok", "uncertain", "rejected", "error") if counts[status]]
    _say(", ".join(summary) + (f"; skipped {tally.strays} files that are not scans" if tally.strays else ""))
    return 1 if counts["unread"] else 0


def _counted(results: Iterable[Result], counts: Counter[str]) -> Iterator[Result]:
    for result in results:
        counts[result.status] += 1
        counts["unread"] += result.has_error
        yield result


def _info(options: argparse.Namespace) -> int:
    model = load_model(options.model)
    facts: dict[str, Any] = {"file": model.source, "size_bytes": len(model.data), "checksum": model.checksum}
    facts |= asdict(model.info) | {"installed_engines": installed()}
    del facts["self_test"], facts["fingerprints"]
    if options.format == "json":
        print(json.dumps(facts, indent=2))
        return 0
    facts["provenance"].pop("recipe", None)
    for key in ("precision_gate", "history"):
        facts["scores"].pop(key, None)
    rows = list(_flattened(facts))
    for name, value in rows:
        print(printable(f"{name:{max(len(name) for name, _ in rows)}}  {value}"))
    return 0


def _flattened(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _selftest(options: argparse.Namespace) -> int:
    verdicts = set()
    for name in options.models or bt_models.shipped():
        model = load_model(name)
        if model.info.self_test is None:
            raise BtError(f"{name} holds no stored answers; export it again")
        for backend in [options.backend] if options.backend else installed():
            try:
                engine = Classifier(model, backend, allow_untrained=True, **_engine_options(options)).engine
                error = selftest.check(engine, model.info.self_test)
                verdict, detail = "pass", f"{engine.description}: features within {error:.3%}"
            except EngineError as fault:
                verdict, detail = "skip" if isinstance(fault, UnavailableError) else "FAIL", str(fault)
            print(printable(f"{verdict}  {name} ({model.info.precision})  {detail}"))
            verdicts.add(verdict)
    return int("FAIL" in verdicts or "pass" not in verdicts)


def _build(options: argparse.Namespace) -> int:
    from bt_runtime.engines.tensorrt import build_ahead

    print(build_ahead(load_model(options.model, "tensorrt"), options.device, options.cache_dir))
    return 0


def _engine_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"threads": options.threads, "mode": options.mode, "device": options.device}


def _say(message: str) -> None:
    print(printable(f"bt: {message}"), file=sys.stderr)
