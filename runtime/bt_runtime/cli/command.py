"""What the three commands share: how they end, and the arguments that choose an engine."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cv2

from bt_runtime import __version__
from bt_runtime.errors import BtError, first_line
from bt_runtime.support import Stop, atomic_write, printable

WRONG_CALL, _UNEXPECTED, _CLOSED_PIPE = 2, 3, 141


def new_parser(name: str, description: str, example: str) -> argparse.ArgumentParser:
    """A parser with `--version`, whose help ends in an example."""
    parser = argparse.ArgumentParser(name, description=description, epilog=f"example: {example}", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"bt-edge {__version__}")
    return parser


def add_command(
    commands: Any, name: str, description: str, example: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    """A subcommand that `run_command` will call `run` for."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=description, description=description, epilog=f"example: {example}", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the parsed `run`. Whatever goes wrong ends as one line on standard error."""
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help(sys.stderr)
        return WRONG_CALL
    warnings.filterwarnings("ignore", module=r"pydicom|PIL")  # what matters of these is in the results
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    stop = Stop()
    try:
        with stop:
            status: int = options.run(options)
            sys.stdout.flush()
        return status
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("BT_TRACEBACK"):
            raise
        status, message = (128 + stop.number, "interrupted") if stop.number else _ending(error)
    for stream, text in ((sys.stdout, ""), (sys.stderr, message and f"{parser.prog}: {message}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python complains again as it exits
    return status


def _ending(error: BaseException) -> tuple[int, str]:
    if isinstance(error, BrokenPipeError):
        return _CLOSED_PIPE, ""
    if isinstance(error, OSError) and error.strerror:
        return WRONG_CALL, f"error: {error.filename or 'output'}: {error.strerror}"
    if isinstance(error, BtError | OSError):
        return WRONG_CALL, f"error: {error}"
    if isinstance(error, MemoryError):
        return WRONG_CALL, "error: out of memory; free some, or use fewer threads or less data"
    # Out of memory, libraries fail in every way, down to a TypeError.
    return _UNEXPECTED, printable(
        f"error: {type(error).__name__}: {first_line(error)}. If memory is short, free some or use fewer threads; "
        "if not, this is a bug, and BT_TRACEBACK=1 shows where"
    )


@contextmanager
def text_output(path: Path | None) -> Iterator[IO[str]]:
    """Standard output, or a file that appears only when it is whole."""
    if path is None:
        yield sys.stdout
    else:
        with atomic_write(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            yield stream


def say(message: str) -> None:
    """One line on standard error."""
    print(printable(f"bt: {message}"), file=sys.stderr)


def positive(text: str) -> int:
    """An argument type: a whole number from 1."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from 1")
    return int(text)


def add_engine_arguments(parser: argparse.ArgumentParser, threads: bool = True) -> None:
    """`--threads`, `--device` and `--mode`."""
    if threads:
        parser.add_argument("--threads", type=positive, metavar="N", help="default: the usable cores, up to 8")
    parser.add_argument("--device", help="for OpenVINO: CPU, GPU or NPU; for TensorRT: the GPU's number")
    parser.add_argument(
        "--mode",
        choices=("throughput", "latency"),
        help="a slice on each core (the default), or all cores on each slice",
    )
