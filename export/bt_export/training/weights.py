"""A trained network's weights as one small file, from which another run can start."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from bt_export.errors import RunError
from bt_export.networks.base import Net
from bt_runtime.support import atomic_write

SUFFIX = ".safetensors"
_CLASS_LAYERS = ("kind.", "last.")  # these have a row for each class


def write_weights(network: Net, classes: Sequence[str], output: Path) -> None:
    """Matrices are stored in FP16, which halves the file. The norms' statistics need their range."""
    state = {name: (v.half() if v.ndim > 1 else v).contiguous() for name, v in network.state_dict().items()}
    with atomic_write(output) as stream:
        stream.write(save(state, {"classes": json.dumps(list(classes))}))


def find_weights(name: str) -> Path:
    """A file, or the weights of a shipped model."""
    for path in (Path(name), Path(str(files("bt_models") / f"{name}{SUFFIX}"))):
        if path.is_file():
            return path
    raise RunError(f"found no weights {name!r}; expected `edge`, or a file from `bt-export export --weights`")


def read_weights(name: str) -> tuple[dict[str, Tensor], list[str]]:
    """The weights, and the classes that they were trained on."""
    try:
        with safe_open(find_weights(name), "pt") as stored:
            state = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118 (it is no dict)
            return state, json.loads((stored.metadata() or {}).get("classes", "[]"))
    except SafetensorError as error:
        raise RunError(f"can't read {name}: {error}; expected a file from `bt-export export --weights`") from error


def load_weights(network: Net, classes: Sequence[str], name: str) -> None:
    """If the file is of other classes, the layer that tells them apart keeps its random start."""
    state, its_classes = read_weights(name)
    own = network.state_dict()
    if its_classes != list(classes):
        state |= {key: values for key, values in own.items() if key.startswith(_CLASS_LAYERS)}
    if {key: values.shape for key, values in state.items()} != {key: values.shape for key, values in own.items()}:
        raise RunError(f"{name} is of another network; give the recipe its network.kind, backbone and width")
    network.load_state_dict(state)
