"""What marks a file from `bt-export firmware`. Such a file is for the C library, and the runtime only describes it."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from bt_runtime.errors import ModelError

FIRMWARE_KEY = "bt_edge.firmware"  # the format of a file for whole series
FACTS_KEY = "bt_edge.facts"  # JSON for `bt info`
SOURCE_KEY = "source_checksum"  # of the model that it was made from; every firmware file has it
# The last entry, and so the file's last bytes: the CRC-32 of all before them, which C can check without a library.
CRC_KEY, CRC_DIGITS = "bt_edge.crc32", 8


class FirmwareFileError(ModelError):
    """A sound firmware file was found where a model was expected."""

    facts: dict[str, Any]


def sealed(data: bytes) -> bytes:
    """With the CRC in place of the last digits."""
    return data[:-CRC_DIGITS] + b"%08x" % zlib.crc32(data[:-CRC_DIGITS])


def refusal(data: bytes, metadata: Mapping[bytes, bytes], source: str) -> ModelError:
    """For a firmware file that was given as a model. The first files for frames have no CRC, and few facts."""
    texts = {key.decode(errors="replace"): value.decode(errors="replace") for key, value in metadata.items()}
    if {FIRMWARE_KEY, FACTS_KEY, CRC_KEY} & set(texts) and sealed(data) != data:
        return ModelError(f"{source} is damaged or was edited: its checksum is wrong; copy or export it again")
    error = FirmwareFileError(f"{source} is a firmware file, for the C library; give the model that it was made from")
    error.facts = {
        "file": source,
        "size_bytes": len(data),
        "kind": "firmware for whole series" if FIRMWARE_KEY in texts else "firmware for single frames",
        **json.loads(texts.get(FACTS_KEY, "{}")),
        "labels": texts.get("classes", "").split("\n"),
        SOURCE_KEY: texts[SOURCE_KEY],
    }
    return error
