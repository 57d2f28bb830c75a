"""Decide the rows, measure them, and gather the tables."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tqdm import tqdm

import bt_models
from bt_bench.case import Case, Record, Report, Row, Work
from bt_bench.child import apart
from bt_bench.models import Entry, is_variant
from bt_runtime import Classifier
from bt_runtime.engines import ENGINES, Profile
from bt_runtime.errors import EngineError, UnavailableError
from bt_runtime.model import load_model

_LEAST_AGREEMENT = 0.97  # of a row that a profile may take


class _Pair(NamedTuple):
    name: str  # of the model, as a row has it
    case: Case


class Bench:
    def __init__(self, options: argparse.Namespace, models: dict[str, Entry], base: Case) -> None:
        self._options, self.models, self._base = options, models, base
        self._pairs: list[_Pair] = []
        self._skipped: list[Row] = []
        self._answers: dict[tuple[str, str], Record] = {}
        for name, entry in models.items():
            for backend in self._engines(name):
                self._pairs.append(_Pair(name, replace(base, model=entry.file, backend=backend, device=options.device)))

    def measure(self, report: Report) -> None:
        for name, case in tqdm(list(self._cases()), "measuring", disable=None, leave=False):
            row = replace(self._row(name, case), **apart("measure.timing", case))
            report.rows.append(
                row if row.error else replace(row, within_budget=self._within_budget(row), **self._quality(name, case))
            )
        report.rows += self._skipped
        report.header["engines"] = "; ".join(dict.fromkeys(row.engine for row in report.rows if row.engine))
        if self._options.work == ["exam"]:  # the other tables are about slices
            return
        stages = ({"model": name, "engine": c.backend} | apart("measure.stages", c) for name, c in self._pairs)
        report.tables["Stages, for a slice on one thread"] = [one for one in stages if "error" not in one]
        gflops = apart("cost.peak", self._base).get("gflops")
        report.header["peak arithmetic"] = f"{gflops:.0f} GFLOPs a second in FP32" if gflops else "unknown"
        report.tables["Models, for a slice"] = [self._cost(name, report.rows, gflops) for name in self.models]

    def sustain(self, report: Report, seconds: float) -> None:
        work: Work = "exam" if self._options.work == ["exam"] else "files"
        for name, case in self._pairs:
            case = replace(case, work=work, seconds=seconds, threads=self._options.threads[0])
            found = apart("measure.sustained", case)
            if "error" in found:
                report.rows.append(replace(self._row(name, case), **found))
                continue
            title, windows = f"{name} on {case.backend}", found["windows"]
            early, late = (fmean(window["images/s"] for window in part) for part in (windows[:3], windows[-3:]))
            growth = windows[-1]["resident MB"] - windows[0]["resident MB"]
            report.header[title] = f"throughput {late / early - 1:+.1%} and memory {growth:+.1f} MB, from start to end"
            report.tables[f"Sustained: {title}"] = windows
        report.rows += self._skipped

    def best_profile(self, rows: list[Row]) -> Profile | None:
        """The fastest row that keeps to the budgets and to FP32's answers: of exams if those were timed, or files."""
        work = "exam" if "exam" in self._options.work else "files"
        fit = [
            row
            for row in rows
            if row.work == work and _has_budgets(work, row.batch_size) and row.images_per_second and not row.peer
            if row.within_budget is not False
            and (row.agreement_with_fp32 is None or row.agreement_with_fp32 >= _LEAST_AGREEMENT)
        ]
        if not fit:
            return None
        best = max(fit, key=lambda row: row.images_per_second or 0)
        model = best.model if best.model in bt_models.shipped() else str(Path(best.model).absolute())
        return Profile(model, best.backend, best.batch_size, best.threads, self._base.mode, self._options.device)

    def _engines(self, name: str) -> list[str]:
        """Those that the model is timed on. With --all, each of the others gets a row that says what is lacking."""
        options, entry = self._options, self.models[name]
        if options.backend and not options.all:
            return list(options.backend)
        usable = []
        for backend in options.backend or ENGINES:
            if (lacking := _lacking(entry.file, backend, options.device)) is None:
                usable.append(backend)
            elif options.all:
                row = self._row(name, replace(self._base, backend=backend, work=options.work[0]))
                self._skipped.append(replace(row, skipped=lacking))
        return usable if usable or options.all else ["auto"]  # whose rows will say why

    def _cases(self) -> Iterator[_Pair]:
        sizes = self._options.batch_sizes
        sizes_of = {"model": sizes, "files": [*sizes, None], "exam": [None]}
        loads = [(work, size) for work in self._options.work for size in sizes_of[work]]
        for (name, case), threads, (work, size) in product(self._pairs, self._options.threads, loads):
            max_p99_ms = self._options.max_p99_ms if _has_budgets(work, size) else None
            yield _Pair(name, replace(case, work=work, batch_size=size, threads=threads, max_p99_ms=max_p99_ms))

    def _row(self, name: str, case: Case) -> Row:
        info = self.models[name].info
        return Row(
            name, info.precision, case.backend, case.work, case.batch_size, case.threads, untrained=info.untrained
        )

    def _within_budget(self, row: Row) -> bool | None:
        budgets = ((self._options.max_p99_ms, row.latency_p99_ms), (self._options.max_memory_mb, row.peak_memory_mb))
        met = [found is not None and found <= most for most, found in budgets if most]
        return all(met) if met and _has_budgets(row.work, row.batch_size) else None

    def _quality(self, name: str, case: Case) -> Record:
        info = self.models[name].info
        is_wanted = case.work != "exam" or self._options.save_profile
        if info.untrained or not is_wanted or "error" in (ours := self._answered(case)):
            return {}
        right = [label == truth for label, truth in zip(ours["labels"], ours["truths"], strict=True) if truth]
        found: Record = {"accuracy": round(fmean(right), 4) if right else None}
        shipped = [Entry(one, load_model(one).info) for one in bt_models.shipped() if one == f"{info.name}-fp32"]
        exact = [
            file for file, one in (*self.models.values(), *shipped) if one.precision == "fp32" and is_variant(one, info)
        ]
        if exact and "error" not in (theirs := self._answered(replace(self._base, model=exact[0]))):
            same = [one == other for one, other in zip(ours["labels"], theirs["labels"], strict=True)]
            found["agreement_with_fp32"] = round(fmean(same), 4)
        return found

    def _answered(self, case: Case) -> Record:
        if (key := (case.model, case.backend)) not in self._answers:
            self._answers[key] = apart("measure.answers", replace(case, threads=None))
        return self._answers[key]

    def _cost(self, name: str, rows: list[Row], gflops: float | None) -> Record:
        found: Record = {"model": name} | apart("cost.cost", replace(self._base, model=self.models[name].file))
        rate = max(
            (r.images_per_second or 0 for r in rows if r.model == name and " on CPU" in (r.engine or "")), default=0
        )
        share = found.get("MFLOPs", 0) * rate / 1000 / gflops if gflops else 0
        return found | {"% of FP32 peak": round(100 * share) if share else None}


def _has_budgets(work: Work, batch_size: int | None) -> bool:
    """A call with as many files as the time allows has no latency to speak of."""
    return work == "exam" or batch_size is not None


def _lacking(model: str, backend: str, device: str | None) -> str | None:
    """Which extra, device or precision the engine lacks, if any. A broken engine lacks nothing: its rows say why."""
    try:
        Classifier(model, backend, device=device, allow_untrained=True).close()
    except UnavailableError as error:
        return str(error)
    except EngineError:
        pass
    return None
