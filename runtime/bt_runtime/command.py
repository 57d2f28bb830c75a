"""What the three commands share: how they end, and the arguments that choose an engine."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cv2

from bt_runtime.atomic import atomic_write
from bt_runtime.errors import BtError
from bt_runtime.formats import printable

WRONG_CALL = 2


def new_parser(name: str, description: str, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(name, description=description, epilog=f"example: {example}", allow_abbrev=False)


def add_command(
    commands: Any, name: str, description: str, example: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=description, description=description, epilog=f"example: {example}", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the parsed `run`. Whatever the user can mend ends as one line on standard error."""
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwinds, so drafts are removed
    warnings.filterwarnings("ignore", module=r"pydicom|PIL")  # what matters of these is in the results
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except (BtError, OSError) as error:
        message = (
            f"{error.filename or 'output'}: {error.strerror}"
            if isinstance(error, OSError) and error.strerror
            else error
        )
        print(f"{parser.prog}: error: {message}", file=sys.stderr)
        return WRONG_CALL
    return status


@contextmanager
def text_output(path: Path | None) -> Iterator[IO[str]]:
    """Standard output, or a file that appears only when it is whole."""
    if path is None:
        yield sys.stdout
    else:
        with atomic_write(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            yield stream


def say(message: str) -> None:
    print(printable(f"bt: {message}"), file=sys.stderr)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from 1")
    return int(text)


def add_engine_arguments(parser: argparse.ArgumentParser, threads: bool = True) -> None:
    if threads:
        parser.add_argument("--threads", type=positive, metavar="N", help="default: the usable cores, up to 8")
    parser.add_argument("--device", help="for OpenVINO: CPU, GPU or NPU; for TensorRT: the GPU's number")
    parser.add_argument(
        "--mode",
        choices=("throughput", "latency"),
        help="a slice on each core (the default), or all cores on each slice",
    )
