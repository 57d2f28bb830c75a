"""What one row measures, what comes of it, and the whole of a run's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bt_runtime.engines import Mode

Work = Literal["model", "files", "exam"]


@dataclass(frozen=True)
class Case:
    model: str
    backend: str
    work: Work
    batch_size: int | None  # None is many inputs in one call, as `bt predict` has it
    folder: str
    seconds: float
    threads: int | None = None
    mode: Mode = "throughput"
    device: str | None = None
    max_p99_ms: float | None = None
    peer: str | None = None  # then `model` is what was prepared for it
    exams: Sequence[Sequence[str]] = ()  # the files of each
    repeats: int = 1  # of a turn against the peers


@dataclass(frozen=True)
class Row:
    """Its fields are the columns of the CSV, so a new one goes last."""

    model: str
    precision: str | None
    backend: str
    work: Work
    batch_size: int | None
    threads: int | None = None
    peer: str | None = None
    engine: str | None = None  # with its version, device and effective precision
    calls: int | None = None
    latency_min_ms: float | None = None  # of a call
    latency_p50_ms: float | None = None
    latency_p90_ms: float | None = None
    latency_p99_ms: float | None = None
    image_min_ms: float | None = None  # a call's, divided by its images
    image_p50_ms: float | None = None
    image_p90_ms: float | None = None
    image_p99_ms: float | None = None
    images_per_second: float | None = None
    peak_memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    power_w: float | None = None
    load_ms: float | None = None
    first_call_ms: float | None = None
    agreement_with_fp32: float | None = None
    accuracy: float | None = None
    within_budget: bool | None = None
    error: str | None = None
    skipped: str | None = None  # what this machine lacks, for a row of --all
    untrained: bool | None = None
    engine_batch: int | None = None  # the most slices that the engine really ran as one batch
    seconds_per_exam: float | None = None  # the mean
    exams_per_hour: float | None = None


Record = dict[str, Any]


@dataclass
class Report:
    header: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    tables: dict[str, list[Record]] = field(default_factory=dict)  # the others, by title
