"""The `bt` command."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import bt_models
from bt_runtime.classifier import Classifier
from bt_runtime.cli import model_options, predict
from bt_runtime.cli.command import add_command, add_engine_arguments, new_parser, run_command
from bt_runtime.cli.info import info
from bt_runtime.engines import ENGINES, check_every_size, installed
from bt_runtime.errors import BtError, EngineError, UnavailableError, missing_extra
from bt_runtime.model import load_model
from bt_runtime.serve import config
from bt_runtime.support import printable, stop_at_once


def main(arguments: Sequence[str] | None = None) -> int:
    parser = new_parser("bt", "Classify brain MRI. A research aid, not a medical device.", "bt predict scans/")
    commands = parser.add_subparsers(metavar="COMMAND")
    model_help = f"a file, or a shipped model: {', '.join(bt_models.shipped())}"

    example = "bt predict scans/ --format csv --output results.csv"
    predict.add_arguments(
        add_command(commands, "predict", "Classify images, series and volumes.", example, predict.predict)
    )

    description = "Run unattended: as a DICOM node, an HTTP service, or on a watched folder."
    example = "bt serve --dicom-port 11112 --spool spool --send-to PACS@127.0.0.1:4242"
    serve: argparse.ArgumentParser = add_command(
        commands, "serve", description, example, lambda given: _serve(serve, given)
    )
    config.add_arguments(serve)
    model_options.add_arguments(serve)

    describe = add_command(commands, "info", "Describe a model or a firmware file.", "bt info edge --format json", info)
    describe.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    describe.add_argument("--format", choices=("table", "json"), default="table")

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


def _serve(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        options = config.with_file(options, parser)
        settings = config.from_options(options)
        from bt_runtime.serve.live import LiveModel
        from bt_runtime.serve.service import serve
    except ModuleNotFoundError as error:
        raise BtError(missing_extra(str(error.name), "serve")) from error
    chosen = model_options.Choice.of(options)
    if not options.model and (bundled := os.environ.get("BT_SERVE_MODEL")):  # the unit of a bundle with its own model
        chosen = replace(chosen, settings=replace(chosen.settings, model=bundled))
    serve(settings, LiveModel(chosen.load(), chosen.open_and_say), chosen.settings.batch_size or settings.queue_size)
    return 0


def _selftest(options: argparse.Namespace) -> int:
    verdicts = set()
    for name in options.models or bt_models.shipped():
        model = load_model(name)
        if model.info.self_test is None:
            raise BtError(f"{name} holds no stored answers; export it again")
        for backend in [options.backend] if options.backend else installed():
            try:
                engine = Classifier(model, backend, allow_untrained=True, **_engine_options(options)).engine
                error = check_every_size(engine, model.info.self_test)
                verdict, detail = "pass", f"{engine.description}: features within {error:.3%}"
            except EngineError as fault:
                verdict, detail = "skip" if isinstance(fault, UnavailableError) else "FAIL", str(fault)
            print(printable(f"{verdict}  {name} ({model.info.precision})  {detail}"))
            verdicts.add(verdict)
    return int("FAIL" in verdicts or "pass" not in verdicts)


def _build(options: argparse.Namespace) -> int:
    from bt_runtime.engines.tensorrt import build_ahead

    stop_at_once()  # TensorRT would swallow an exception, and build on
    print(build_ahead(load_model(options.model, "tensorrt"), options.device, options.cache_dir))
    return 0


def _engine_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"threads": options.threads, "mode": options.mode or "throughput", "device": options.device}
