"""The fingerprints of the scans that a model was adapted to. They lie beside its file, so that it reveals none."""

import base64
import json
from dataclasses import replace
from pathlib import Path

from bt_export.errors import DataError
from bt_runtime.model import Model
from bt_runtime.support import atomic_write


def path_beside(model_file: Path) -> Path:
    """Where they are kept."""
    return model_file.with_suffix(".fingerprints.json")


def keep(model: Model, fingerprints: str) -> None:
    """They are filed under its checksum, so they never pass for those of another model of the same name."""
    with atomic_write(path_beside(Path(model.source)), "w") as stream:
        json.dump({model.checksum: fingerprints}, stream)


def kept_for(model: Model) -> str:
    """Empty if there are none."""
    path = path_beside(Path(model.source))
    try:
        return joined(json.loads(path.read_bytes()).get(model.checksum, "")) if path.is_file() else ""
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged; delete it, or adapt the model again") from error


def added_to(model: Model) -> Model:
    """The model, knowing these scans beside those that trained it."""
    return replace(model, info=replace(model.info, fingerprints=joined(model.info.fingerprints, kept_for(model))))


def joined(*fingerprints: str) -> str:
    """Those of several sets of scans, as one."""
    return base64.b64encode(b"".join(base64.b64decode(one, validate=True) for one in fingerprints)).decode()
