"""The protocol that every engine follows."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Outputs = dict[str, NDArray[np.float32]]
Mode = Literal["throughput", "latency"]


@dataclass(frozen=True)
class Settings:
    """How an engine is to run a model."""

    threads: int
    mode: Mode = "throughput"  # one call on each core, or all cores on each call
    device: str | None = None
    cache_dir: Path | None = None  # for compiled models
    batch_size: int | None = None  # for benchmarks: run this many as one batch, even where fewer would be faster


class Engine(Protocol):
    """A model's slice part, loaded on one library and device."""

    description: str  # the library, its version and the device
    streams: int  # how many calls it works on at once
    batch_size: int  # the most that one call should hold
    fixed_batch: int | None  # the one size that it was compiled for, if any: it runs a call in batches of that size

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        """Safe to call from several threads. `images` are checked and contiguous; the outputs are the caller's."""
        ...


def default_cache_dir() -> Path:
    """Where files that can be made again are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bt-edge")
