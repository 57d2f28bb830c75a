"""`bt info`: describe a model, or a firmware file."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from bt_runtime.engines import installed
from bt_runtime.model import load_model
from bt_runtime.model.firmware import FirmwareFileError
from bt_runtime.support import printable


def info(options: argparse.Namespace) -> int:
    try:
        facts = _model_facts(options.model, is_brief=options.format == "table")
    except FirmwareFileError as found:
        facts = found.facts
    if options.format == "json":
        print(json.dumps(facts, indent=2))
        return 0
    rows = list(_flattened(facts))
    for name, value in rows:
        print(printable(f"{name:{max(len(name) for name, _ in rows)}}  {value}"))
    return 0


def _model_facts(name: str | None, is_brief: bool) -> dict[str, Any]:
    model = load_model(name)
    facts: dict[str, Any] = {"file": model.source, "size_bytes": len(model.data), "checksum": model.checksum}
    facts |= asdict(model.info) | {"installed_engines": installed()}
    del facts["self_test"], facts["fingerprints"]
    if is_brief:
        facts["provenance"].pop("recipe", None)
        for key in ("precision_gate", "history"):
            facts["scores"].pop(key, None)
        if facts["series_part"]:
            del facts["series_part"]["graph_base64"]
    return facts


def _flattened(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
