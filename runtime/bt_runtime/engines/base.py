"""The protocol that every engine follows."""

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


class Engine(Protocol):
    """A model's slice part, loaded on one library and device."""

    description: str  # the library, its version and the device
    streams: int  # how many calls it works on at once
    batch_size: int  # the most that one call should hold

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        """Safe to call from several threads. `images` are checked and contiguous; the outputs are the caller's."""
        ...
