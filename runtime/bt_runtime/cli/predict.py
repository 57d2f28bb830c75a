"""The `bt predict` command."""

import argparse
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from bt_runtime.classifier import Classifier
from bt_runtime.cli import model_options
from bt_runtime.cli.command import say, text_output
from bt_runtime.cli.model_options import Choice
from bt_runtime.cli.progress import Progress
from bt_runtime.decision import AnyResult, judge_studies, judge_study
from bt_runtime.errors import BtError
from bt_runtime.model import Model
from bt_runtime.reports.tables import FORMATS
from bt_runtime.scans import Series, find_series, is_scan
from bt_runtime.support import usable_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders or zip archives")
    parser.add_argument(
        "--by", choices=("series", "study"), default="series", help="what gets an answer; default: series"
    )
    parser.add_argument("--format", choices=FORMATS, help="default: by --output's ending, or else table")
    parser.add_argument("--output", type=Path, metavar="FILE", help="written only once it is whole")
    parser.add_argument("--masks", type=Path, metavar="DIR", help="save the tumour masks, as NIfTI and as DICOM")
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
    classifier = None if options.scheduler else choice.open_and_say(model)
    with ExitStack() as stack:
        stream = sys.stdout if options.resume else stack.enter_context(text_output(options.output))
        progress = stack.enter_context(Progress())
        by_study, ignore = options.by == "study", [options.overlays] if options.overlays else []
        series = find_series(options.paths, as_one=by_study, ignore=ignore, on_file=progress.count_file)
        results: Iterable[AnyResult]
        if classifier and not options.resume:
            results = of_series = classifier.predict_series(series, masks=options.masks)
            if by_study:
                results = judge_studies(of_series)
        else:
            results = _cohort(options, series, classifier, choice, model, progress)
        if options.overlays:
            from bt_runtime.reports.overlays import with_overlays

            threads = classifier.threads if classifier else usable_cores()
            results = with_overlays(results, model.info, options.overlays, threads)
        if options.report:
            from bt_runtime.reports.page import with_report

            results = with_report(results, model.info, stack.enter_context(text_output(options.report)))
        if options.resume:
            deque(progress.counted(results), maxlen=0)
        else:
            FORMATS[form](progress.counted(results), model.info.classes, progress.beside(stream))
    say(progress.summary())
    return int(bool(progress.counts.statuses["error"] or progress.counts.damaged))


def _cohort(
    options: argparse.Namespace,
    series: Iterable[Series],
    classifier: Classifier | None,
    choice: Choice,
    model: Model,
    progress: Progress,
) -> Iterator[AnyResult]:
    """The results of a run that resumes, or that is spread over a cluster."""
    from bt_runtime.cohort import run
    from bt_runtime.cohort.journal import Journal

    by_study = options.by == "study"
    units = run.into_units(series, by_study)
    journal = Journal(options.output, model, by_study, options.masks) if options.resume else None
    left = journal.left_of(units) if journal else enumerate(units)
    if journal and journal.counts:
        progress.counts.statuses += journal.counts
        say(f"resuming after {journal.counts.total()} results")
    if classifier:
        answered = run.here(classifier, left, options.masks)
    else:
        answered = run.on_cluster(options.scheduler, choice, model, left, options.masks)
    judged = ((number, [judge_study(results)] if by_study else results) for number, results in answered)
    return journal.extend(judged) if journal else (result for _, results in judged for result in results)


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
    if options.masks:
        model.info.check_has_mask()
