"""A run's folder keeps the fingerprints of its slices, so that its model files need not reveal them."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bt_export.errors import RunError
from bt_runtime.model import Model
from bt_runtime.support import atomic_write

log = logging.getLogger(__name__)

_FILE = "fingerprints.json"


def keep_fingerprints(run: Path, data_digest: str, fingerprints: str) -> None:
    """They are filed under the data's digest, which every model of the run carries."""
    try:
        with atomic_write(run / _FILE, "w") as stream:
            json.dump({data_digest: fingerprints}, stream)
    except OSError as error:  # a run that is read-only can still be exported
        log.warning("can't write %s, which `evaluate` needs to notice overlap: %s", run / _FILE, error.strerror)


def with_fingerprints(models: Sequence[Model], runs: Sequence[Path]) -> list[Model]:
    """Each with those of its run, if that is among `runs` or is the folder that holds its file."""
    given = {run: _kept_in(run) for run in runs}
    digests = [model.info.provenance.get("data_digest") for model in models]
    for run, kept in given.items():
        if kept.keys().isdisjoint(digests):
            raise RunError(f"{run} holds no fingerprints for these models; give the folder that one was exported from")
    known = {digest: text for kept in given.values() for digest, text in kept.items()}
    found = []
    for model, digest in zip(models, digests, strict=True):
        fingerprints = model.info.fingerprints or (_kept_in(Path(model.source).parent) | known).get(str(digest), "")
        found.append(replace(model, info=replace(model.info, fingerprints=fingerprints)))
    return found


def _kept_in(run: Path) -> dict[str, str]:
    if not (run / _FILE).is_file():
        return {}
    try:
        return dict(json.loads((run / _FILE).read_bytes()))
    except (TypeError, ValueError) as error:
        raise RunError(f"{run / _FILE} is damaged; export the run again to renew it") from error
