"""The `bt predict` command."""

import argparse
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from bt_runtime.classifier import Tally
from bt_runtime.cli import model_options
from bt_runtime.cli.command import say, text_output
from bt_runtime.cli.model_options import Choice
from bt_runtime.decision.results import Result
from bt_runtime.errors import BtError
from bt_runtime.model import Model
from bt_runtime.reports.tables import FORMATS
from bt_runtime.scans.reader import is_scan
from bt_runtime.support import usable_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders or zip archives")
    parser.add_argument("--format", choices=FORMATS, help="default: by --output's ending, or else table")
    parser.add_argument("--output", type=Path, metavar="FILE", help="written only once it is whole")
    parser.add_argument("--overlays", type=Path, metavar="DIR", help="save each slice with the tumour map on it")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="one self-contained page, most urgent first")
    parser.add_argument(
        "--resume", action="store_true", help="write JSON lines to --output as they come, after those in it"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="spread the work over this Dask cluster")
    model_options.add_arguments(parser)


def predict(options: argparse.Namespace) -> int:
    choice = Choice.of(options)
    model = choice.load()
    ending = options.output.suffix.lower().lstrip(".") if options.output else ""
    form = options.format or (ending if ending in FORMATS else "jsonl" if options.resume else "table")
    _check(options, model, form)
    tally, counts = Tally(), Counter[str]()
    classifier = None if options.scheduler else choice.open_and_say(model)
    with ExitStack() as stack:
        stream = sys.stdout if options.resume else stack.enter_context(text_output(options.output))
        if sys.stderr.isatty():
            from bt_runtime.cli.progress import BarTally

            tally = stack.enter_context(BarTally())
            stream = tally.beside(stream)
        ignore = [options.overlays] if options.overlays else []
        if classifier and not options.resume:
            results = classifier.predict_many(options.paths, tally, ignore)
        else:
            from bt_runtime.cohort import run
            from bt_runtime.cohort.journal import Journal
            from bt_runtime.cohort.units import find_units

            units = list(find_units(options.paths, tally, ignore))
            journal = Journal(options.output, units, model) if options.resume else None
            left = [(number, unit) for number, unit in enumerate(units) if not (journal and number in journal.done)]
            if journal and journal.done:
                counts += journal.counts
                say(f"resuming after {journal.counts.total()} results")
            answered = (
                run.here(classifier, left, tally)
                if classifier
                else run.on_cluster(options.scheduler, choice, model, left, tally)
            )
            results = journal.extend(answered) if journal else (result for _, some in answered for result in some)
        if options.overlays:
            from bt_runtime.reports.overlays import with_overlays

            results = with_overlays(results, options.overlays, classifier.threads if classifier else usable_cores())
        if options.report:
            from bt_runtime.reports.page import with_report

            results = with_report(results, model.info, stack.enter_context(text_output(options.report)))
        if options.resume:
            deque(_counted(results, counts), maxlen=0)
        else:
            FORMATS[form](_counted(results, counts), model.info.classes, stream)

    summary = [f"{counts[status]} {status}" for status in ("ok", "uncertain", "rejected", "error") if counts[status]]
    say(", ".join(summary) + (f"; skipped {tally.strays} files that are not scans" if tally.strays else ""))
    return 1 if counts["unread"] else 0


def _check(options: argparse.Namespace, model: Model, form: str) -> None:
    for target in filter(None, (options.output, options.report)):
        if is_scan(target) or target.resolve() == Path(model.source).resolve():
            raise BtError(f"{target} is a scan or the model, and would be lost; write the results elsewhere")
    if options.output and options.output.suffix.lower() == ".json" and form == "table" and not options.format:
        raise BtError(f"the results are lines of JSON; name the file {options.output.stem}.jsonl, or give --format")
    if options.output and options.report and options.output.resolve() == options.report.resolve():
        raise BtError("--output and --report name the same file")
    if options.resume and not (options.output and form == "jsonl"):
        raise BtError("--resume needs --output FILE.jsonl: only JSON lines say which files are done")
    if options.resume and (options.report or options.overlays):
        raise BtError("--resume can't draw the results of an earlier run; leave out --report and --overlays")


def _counted(results: Iterable[Result], counts: Counter[str]) -> Iterator[Result]:
    for result in results:
        counts[result.status] += 1
        counts["unread"] += result.has_error
        yield result
