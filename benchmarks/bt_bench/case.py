"""What one row of the table measures, and what comes of it."""

from dataclasses import dataclass
from typing import Literal

Work = Literal["model", "files"]


@dataclass(frozen=True)
class Case:
    model: str
    backend: str
    work: Work
    batch_size: int | None  # None is all the files in one call, as `bt predict` has it
    folder: str
    seconds: float
    threads: int | None = None
    mode: Literal["throughput", "latency"] = "throughput"
    device: str | None = None
    peer: bool = False


@dataclass(frozen=True)
class Row:
    model: str
    precision: str | None
    backend: str
    work: Work
    batch_size: int | None
    calls: int | None = None
    latency_p50_ms: float | None = None  # of a call
    latency_p90_ms: float | None = None
    latency_p99_ms: float | None = None
    images_per_second: float | None = None
    peak_memory_mb: float | None = None
    load_ms: float | None = None
    error: str | None = None
