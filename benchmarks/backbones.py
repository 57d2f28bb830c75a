"""Export every option that changes a recipe's graph, untrained, in three precisions, and run it on both CPU engines."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bt_export.graph.selftest import phantoms
from bt_export.graph.untrained import Untrained, untrained
from bt_export.graph.verify import run_exactly
from bt_export.recipes.tables import Recipe, built_in, load_recipe
from bt_runtime import BtError, Classifier

_PRECISIONS = ("fp32", "fp16", "int8")
_ENGINES = ("onnxruntime", "openvino")
_GRAPH_TABLES = {"network", "enhancement", "features"}
_DEFAULT = "default"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=built_in(), metavar="RECIPE", help="default: all")
    parser.add_argument("--options", nargs="+", help=f"only these; the recipe by itself is called `{_DEFAULT}`")
    options, has_failed = parser.parse_args(), False
    print(f"How far the features are from exact FP32, on {' and on '.join(_ENGINES)}:\n")
    print(f"| Recipe | Option | {' | '.join(_PRECISIONS)} |\n|---|---|--:|--:|--:|")
    for name in options.recipes:
        for option, recipe in _variants(load_recipe(name)):
            if option in (options.options or [option]):
                graph = untrained(recipe, ["softmax" if recipe.has_softmax else "logistic"])
                cells = [_tried(graph, precision) for precision in _PRECISIONS]
                has_failed |= any(cell.startswith("FAIL") for cell in cells)
                print(f"| {name} | {option} | {' | '.join(cells)} |", flush=True)
    return int(has_failed)


def _variants(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    yield _DEFAULT, recipe
    for option in recipe.options:
        if option != "short" and _GRAPH_TABLES & {table for table, _, _ in recipe.changes([option], ())}:
            # The full denoiser takes longer than any backbone, and the first row has tried it.
            yield option, recipe.changed([*["slim"] * ("slim" in recipe.options), option])


def _tried(graph: Untrained, precision: str) -> str:
    images = phantoms(graph.info, 2)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        try:
            graph.write(path, precision)
            found = [Classifier(path, engine, allow_untrained=True).run(images)["features"] for engine in _ENGINES]
        except BtError as error:
            return f"FAIL: {error}"
    exact = run_exactly(graph.body, images)["features"]
    distances = [np.linalg.norm(features - exact) / np.linalg.norm(exact) for features in found]
    return ", ".join(f"{one:.1%}" for one in distances) if np.isfinite(distances).all() else "FAIL: not finite"


if __name__ == "__main__":
    sys.exit(main())
