"""Try a lowered graph in a process of its own first: an engine's compiler can crash on one, and take Python with it."""

import signal
import subprocess
import sys
from collections.abc import Sequence

import onnx

from bt_export.errors import ExportError
from bt_runtime.model import Model

_SCRIPT = """
import sys
import numpy as np
from bt_runtime import Classifier, EngineError
from bt_runtime.model import parse_model

model = parse_model(sys.stdin.buffer.read(), "the graph")
for engine in sys.argv[1:]:
    print(engine, flush=True)
    try:
        Classifier(model, engine, allow_untrained=True).run(np.zeros((1, *model.info.input_shape), np.uint8))
    except EngineError:
        pass  # the caller will meet it too
"""
_survived: set[int] = set()


def check_survives(model: Model, engines: Sequence[str]) -> None:
    """Raises `ExportError` if an engine crashes on it. Graphs that differ only in their weights are tried once."""
    nodes = onnx.load_from_string(model.data).graph.node
    key = hash((*engines, *(node.SerializeToString() for node in nodes)))
    if key in _survived:
        return
    child = subprocess.run([sys.executable, "-c", _SCRIPT, *engines], input=model.data, capture_output=True)
    if child.returncode < 0:
        tried = [line for line in child.stdout.decode(errors="replace").splitlines() if line in engines]
        raise ExportError(
            f"{tried[-1] if tried else 'Python'} crashed ({signal.strsignal(-child.returncode)}) on "
            f"{model.info.name} in {model.info.precision}, so nothing was written; export another precision, "
            "or install another version of that engine"
        )
    _survived.add(key)
