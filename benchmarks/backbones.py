"""Export every option that changes a recipe's graph, untrained, in three precisions, and run it on both CPU engines."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bt_export.graph.selftest import phantoms
from bt_export.graph.untrained import export_untrained
from bt_export.recipes.tables import Recipe, built_in, load_recipe
from bt_runtime import BtError, Classifier

_PRECISIONS = ("fp32", "fp16", "int8")
_GRAPH_TABLES = {"network", "enhancement", "features"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=built_in(), metavar="RECIPE", help="default: all")
    has_failed = False
    print("How far OpenVINO's features are from onnxruntime's:\n")
    print(f"| Recipe | Option | {' | '.join(_PRECISIONS)} |\n|---|---|--:|--:|--:|")
    for name in parser.parse_args().recipes:
        for option, recipe in _variants(load_recipe(name)):
            cells = [_tried(recipe, precision) for precision in _PRECISIONS]
            has_failed |= any(cell.startswith("FAIL") for cell in cells)
            print(f"| {name} | {option} | {' | '.join(cells)} |", flush=True)
    return int(has_failed)


def _variants(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    yield "", recipe
    for option in recipe.options:
        if option != "short" and _GRAPH_TABLES & {table for table, _, _ in recipe.changes([option], ())}:
            # The full denoiser takes longer than any backbone, and the first row has tried it.
            yield option, recipe.changed([*["slim"] * ("slim" in recipe.options), option])


def _tried(recipe: Recipe, precision: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        try:
            info = export_untrained(recipe, path, ["softmax" if recipe.has_softmax else "logistic"], precision)
            classifiers = [Classifier(path, engine, allow_untrained=True) for engine in ("onnxruntime", "openvino")]
        except BtError as error:
            return f"FAIL: {error}"
    ours, theirs = (classifier.run(phantoms(info, 2))["features"] for classifier in classifiers)
    distance = np.linalg.norm(ours - theirs) / np.linalg.norm(ours)
    return f"{distance:.1%}" if np.isfinite(distance) else "FAIL: not finite"


if __name__ == "__main__":
    sys.exit(main())
