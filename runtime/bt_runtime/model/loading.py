"""Read a model file, and make the metadata of a new one."""

import hashlib
import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

import bt_models
from bt_runtime.errors import ModelError, first_line
from bt_runtime.model import firmware
from bt_runtime.model.info import FORMAT_VERSION, ModelInfo

INFO_KEY, CHECKSUM_KEY = "bt_edge", "bt_edge.sha256"

_GRAPH_FIELD, _METADATA_FIELD = 7, 14  # of ONNX's ModelProto
_INITIALIZER_FIELD, _DIMS_FIELD, _NAME_FIELD = 5, 1, 8  # of its GraphProto, and of a TensorProto
_MAX_BYTES = 2**31  # protobuf's own limit


@dataclass(frozen=True)
class Model:
    """A model file's content, with its metadata read and checked."""

    source: str
    info: ModelInfo
    checksum: str
    data: bytes = field(repr=False)


def load_model(name_or_path: str | os.PathLike[str] | None = None, backend: str = "auto") -> Model:
    """A shipped model by name, any by path, or the default one for `backend`."""
    wanted = bt_models.default(backend) if name_or_path is None else name_or_path
    shipped = bt_models.shipped()
    path = shipped.get(wanted, Path(wanted)) if isinstance(wanted, str) else Path(wanted)
    try:
        if not path.is_file():
            raise ModelError(f"no model {str(wanted)!r}; give an .onnx file or one of: {', '.join(shipped)}")
        if path.stat().st_size >= _MAX_BYTES:
            raise ModelError(f"{path} is over 2 GiB, which no ONNX file is")
        return parse_model(path.read_bytes(), str(path))
    except OSError as error:
        raise ModelError(f"can't read the model {path}: {error.strerror}") from error


def metadata_for(info: ModelInfo, graph: bytes) -> dict[str, str]:
    """The ONNX metadata for a model with this serialised graph."""
    text = json.dumps(asdict(info), allow_nan=False)
    return {INFO_KEY: text, CHECKSUM_KEY: _checksum(graph, text.encode())}


def parse_model(data: bytes, source: str) -> Model:
    """The model that these bytes hold. `source` names it in errors."""
    try:
        parts = _fields(data)
        graph = parts[_GRAPH_FIELD][0]
        metadata = {entry[1][0]: entry.get(2, [b""])[0] for entry in map(_fields, parts.get(_METADATA_FIELD, ()))}
    except (DecodeError, KeyError) as error:
        raise ModelError(f"{source} is damaged or is not an ONNX file; copy or export it again") from error
    if firmware.SOURCE_KEY.encode() in metadata and INFO_KEY.encode() not in metadata:
        raise firmware.refusal(data, metadata, source)
    if (text := metadata.get(INFO_KEY.encode())) is None:
        raise ModelError(f"{source} is an ONNX file without bt-edge's metadata; make one with `bt-export export`")
    try:
        info = json.loads(text)
        if info["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{source} has model format {info['format_version']}, but this release reads up to {FORMAT_VERSION}; "
                "upgrade bt-edge"
            )
        checksum = _checksum(graph, text)
        if metadata.get(CHECKSUM_KEY.encode()) != checksum.encode():
            raise ModelError(f"{source} is damaged or was edited: its checksum is wrong; copy or export it again")
        return Model(source, ModelInfo.from_json(info), checksum, data)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{source} has damaged metadata ({first_line(error)}); copy or export it again") from error


class StoredTensor(NamedTuple):
    name: str
    numbers: int
    size_bytes: int


def stored_tensors(model: Model) -> list[StoredTensor]:
    """The weights and constants of the slice part."""
    found = []
    for message in _fields(_fields(model.data)[_GRAPH_FIELD][0]).get(_INITIALIZER_FIELD, ()):
        items: Any = UnknownFieldSet(Empty.FromString(message))
        sides = [item.data for item in items if item.field_number == _DIMS_FIELD]
        found.append(StoredTensor(_fields(message)[_NAME_FIELD][0].decode(), math.prod(sides), len(message)))
    return found


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """A protobuf message's byte-valued fields by number, which spares the runtime the onnx package."""
    found: dict[int, list[bytes]] = {}
    items: Any = UnknownFieldSet(Empty.FromString(message))
    for item in items:
        if isinstance(data := item.data, bytes):
            found.setdefault(item.field_number, []).append(data)
    return found


def _checksum(graph: bytes, info: bytes) -> str:
    digest = hashlib.sha256(graph)
    digest.update(info)
    return digest.hexdigest()
