"""A device profile: the model file, engine, batch size and threads that `bt-bench` found best on this device."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from bt_runtime.engines.base import Mode
from bt_runtime.engines.table import ENGINES
from bt_runtime.errors import BtError, first_line
from bt_runtime.support import atomic_write


@dataclass(frozen=True)
class Profile:
    """None is the default."""

    model: str | None = None
    backend: str | None = None
    batch_size: int | None = None
    threads: int | None = None
    mode: Mode | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        is_good = {
            "model": isinstance(self.model, str),
            "backend": self.backend in ("auto", *ENGINES),
            "batch_size": type(self.batch_size) is int and self.batch_size > 0,
            "threads": type(self.threads) is int and self.threads > 0,
            "mode": self.mode in get_args(Mode),
            "device": isinstance(self.device, str),
        }
        for key, value in asdict(self).items():
            if value is not None and not is_good[key]:
                raise ValueError(f"{key} can't be {value!r}")

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, "w") as stream:
            print(json.dumps({key: value for key, value in asdict(self).items() if value}, indent=2), file=stream)


def default_path() -> Path:
    """Where `bt-bench` saves a profile, and `bt` looks for one."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "bt-edge", "profile.json")


def load_profile(path: Path) -> Profile:
    """Raises `BtError` if the file is no profile."""
    try:
        return Profile(**json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise BtError(f"{path} is not a device profile ({first_line(error)}); save one with bt-bench") from error
