"""Decide the rows, measure them, and gather the tables."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

import bt_models
from bt_bench.case import Case, Record, Report, Row, Work
from bt_bench.child import apart
from bt_runtime import Classifier
from bt_runtime.engines import Profile, installed
from bt_runtime.errors import BtError, EngineError, UnavailableError
from bt_runtime.model import ModelInfo, load_model

_LEAST_AGREEMENT = 0.97  # of a row that a profile may take


def choose_models(names: list[str] | None, precisions: list[str] | None, backend: str) -> dict[str, ModelInfo]:
    """With `precisions`, a shipped model stands for its shipped variants, and a file for itself."""
    shipped, models = bt_models.shipped(), dict[str, ModelInfo]()
    for name in names or [bt_models.default(backend)]:
        family = [one for one in shipped if one.partition("-")[0] == name.partition("-")[0]]
        models |= {one: load_model(one).info for one in (family if precisions and name in shipped else [name])}
    present = {info.precision for info in models.values()}
    if missing := set(precisions or ()) - present:
        raise BtError(
            f"no model here is {min(missing)}, only {', '.join(sorted(present))}; export one and give --model"
        )
    return {name: info for name, info in models.items() if not precisions or info.precision in precisions}


class Bench:
    def __init__(self, options: argparse.Namespace, models: dict[str, ModelInfo], folder: Path) -> None:
        self._options, self.models = options, models
        self.base = Case(
            "", "onnxruntime", "files", None, str(folder), options.seconds, mode=options.mode or "throughput"
        )
        self._pairs = [
            replace(self.base, model=name, backend=backend, device=options.device)
            for name in models
            for backend in options.backend or _usable(name, options.device)
        ]
        self._answers: dict[tuple[str, str], Record] = {}

    def measure(self, report: Report) -> None:
        for case in tqdm(list(self._cases()), "measuring", disable=None, leave=False):
            row = Row(
                case.model, self.models[case.model].precision, case.backend, case.work, case.batch_size, case.threads
            )
            row = replace(row, **apart("measure.timing", case))
            report.rows.append(
                row if row.error else replace(row, within_budget=self._within_budget(row), **self._quality(case))
            )
        report.header["engines"] = "; ".join(dict.fromkeys(row.engine for row in report.rows if row.engine))
        stages = ({"model": c.model, "engine": c.backend} | apart("measure.stages", c) for c in self._pairs)
        report.tables["Stages, for a slice on one thread"] = [one for one in stages if "error" not in one]
        gflops = apart("cost.peak", self.base).get("gflops")
        report.header["peak arithmetic"] = f"{gflops:.0f} GFLOPs a second in FP32" if gflops else "unknown"
        report.tables["Models, for a slice"] = [self._cost(name, report.rows, gflops) for name in self.models]

    def sustain(self, report: Report, seconds: float) -> None:
        for case in self._pairs:
            found = apart("measure.sustained", replace(case, seconds=seconds, threads=self._options.threads[0]))
            if "error" in found:
                report.rows.append(
                    Row(case.model, self.models[case.model].precision, case.backend, "files", None, **found)
                )
                continue
            name, windows = f"{case.model} on {case.backend}", found["windows"]
            early, late = (fmean(window["images/s"] for window in part) for part in (windows[:3], windows[-3:]))
            growth = windows[-1]["resident MB"] - windows[0]["resident MB"]
            report.header[name] = f"throughput {late / early - 1:+.1%} and memory {growth:+.1f} MB, from start to end"
            report.tables[f"Sustained: {name}"] = windows

    def best_profile(self, rows: list[Row]) -> Profile | None:
        """The fastest row from files that keeps to the budgets and to FP32's answers."""
        fit = [
            row
            for row in rows
            if row.work == "files" and row.batch_size and row.images_per_second and not row.peer
            if row.within_budget is not False
            and (row.agreement_with_fp32 is None or row.agreement_with_fp32 >= _LEAST_AGREEMENT)
        ]
        if not fit:
            return None
        best = max(fit, key=lambda row: row.images_per_second or 0)
        model = best.model if best.model in bt_models.shipped() else str(Path(best.model).absolute())
        return Profile(model, best.backend, best.batch_size, best.threads, self.base.mode, self._options.device)

    def _cases(self) -> Iterator[Case]:
        works: list[Work] = self._options.work or ["model", "files"]
        loads: list[tuple[Work, int | None]] = [*product(works, self._options.batch_sizes)]
        loads += [("files", None)] if "files" in works else []
        for case, threads, (work, size) in product(self._pairs, self._options.threads, loads):
            yield replace(
                case, work=work, batch_size=size, threads=threads, max_p99_ms=size and self._options.max_p99_ms
            )

    def _within_budget(self, row: Row) -> bool | None:
        budgets = ((self._options.max_p99_ms, row.latency_p99_ms), (self._options.max_memory_mb, row.peak_memory_mb))
        met = [found is not None and found <= most for most, found in budgets if most]
        return all(met) if met and row.batch_size else None

    def _quality(self, case: Case) -> Record:
        info = self.models[case.model]
        if info.untrained or "error" in (ours := self._answered(case)):
            return {}
        right = [label == truth for label, truth in zip(ours["labels"], ours["truths"], strict=True) if truth]
        found: Record = {"accuracy": round(fmean(right), 4) if right else None}
        shipped = {name: load_model(name).info for name in bt_models.shipped() if name == f"{info.name}-fp32"}
        exact = [
            name for name, one in (self.models | shipped).items() if one.precision == "fp32" and is_variant(one, info)
        ]
        if exact and "error" not in (theirs := self._answered(replace(self.base, model=exact[0]))):
            same = [one == other for one, other in zip(ours["labels"], theirs["labels"], strict=True)]
            found["agreement_with_fp32"] = round(fmean(same), 4)
        return found

    def _answered(self, case: Case) -> Record:
        if (key := (case.model, case.backend)) not in self._answers:
            self._answers[key] = apart("measure.answers", replace(case, threads=None))
        return self._answers[key]

    def _cost(self, name: str, rows: list[Row], gflops: float | None) -> Record:
        found: Record = {"model": name} | apart("cost.cost", replace(self.base, model=name))
        rate = max(
            (r.images_per_second or 0 for r in rows if r.model == name and " on CPU" in (r.engine or "")), default=0
        )
        share = found.get("MFLOPs", 0) * rate / 1000 / gflops if gflops else 0
        return found | {"% of FP32 peak": round(100 * share) if share else None}


def is_variant(one: ModelInfo, other: ModelInfo) -> bool:
    """The same trained model, perhaps in another precision."""
    return (one.name, one.head, one.provenance) == (other.name, other.head, other.provenance)


def _usable(model: str, device: str | None) -> list[str]:
    """The installed engines that have the device and the precision. A broken one stays: its rows say why."""
    usable = []
    for backend in installed():
        try:
            Classifier(model, backend, device=device, allow_untrained=True)
        except UnavailableError:
            continue
        except EngineError:
            pass
        usable.append(backend)
    return usable or ["auto"]
