"""Time every recipe from files beside its peers, twice, and print the tables of docs/benchmarks.md."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# What is not shipped is exported untrained, on its true backbone.
_UNTRAINED = {
    "gamma-glcm": "gamma-glcm --head svm",
    "gamma-glcm-slim": "gamma-glcm --head svm --option slim",
    "squeezed-eff": "squeezed-eff",
    "xcepfusion": "xcepfusion",
    "xcepfusion-int8": "xcepfusion --precision int8",
    "vbm-cnn": "vbm-cnn",
}
_PEERS = {"stock": "its stock pipeline", "eager": "PyTorch eager"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of JPEG files")
    parser.add_argument("output", type=Path, help="keeps the exported models and each run's results; delete to repeat")
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    files = {name: options.output / f"{name}.onnx" for name in _UNTRAINED}
    for name, path in files.items():
        if not path.exists():
            _run("bt-export", "export", "--untrained", *_UNTRAINED[name].split(), "--output", path)
    peers = ["--peers", "--batch-sizes", "1,8"]
    benches: dict[str, list[object]] = {
        "edge": ["--model", "edge", "--peers", "--batch-sizes", "1,8,16,64"],
        "mica": ["--model", "mica", "--peers", "--batch-sizes", "1,16"],
        "others": [
            "--model",
            files["squeezed-eff"],
            files["xcepfusion"],
            files["vbm-cnn"],
            *peers,
            "--work",
            "files",
            "--backend",
            "auto",
        ],
        "variants": [
            "--model",
            files["gamma-glcm-slim"],
            files["gamma-glcm"],
            files["xcepfusion-int8"],
            "--batch-sizes",
            "2",
            "--work",
            "files",
            "--backend",
            "auto",
        ],
    }
    runs = []
    for number in range(1, options.runs + 1):
        paths = {name: options.output / f"{name}-{number}.json" for name in benches}
        for name, path in paths.items():
            if not path.exists():
                _run("bt-bench", *benches[name], "--data", options.data, "--seconds", 1.5, "--output", path)
        runs.append(dict(_figures([row for path in paths.values() for row in json.loads(path.read_text())["rows"]])))
    print(f"| What | {' | '.join(f'Run {n + 1}' for n in range(len(runs)))} |\n|---|{'--:|' * len(runs)}")
    for title in runs[0] if runs else ():
        values = (f"{run[title]:.3g}" if run[title] < 100 else f"{run[title]:.0f}" for run in runs)
        print(f"| {title} | {' | '.join(values)} |")


def _figures(rows: list[dict[str, Any]]) -> list[tuple[str, float]]:
    def best(model: str, measure: str = "images_per_second", **wanted: object) -> float:
        matching = (row for row in rows if Path(row["model"]).stem == model and wanted.items() <= row.items())
        return float(max(row[measure] for row in matching))

    def ours(model: str, backend: str = "auto") -> float:
        return best(model, backend=backend, peer=None, work="files", batch_size=None)

    found = []
    for model in ("edge", "mica"):
        for backend in ("onnxruntime", "openvino"):
            name, rate = f"`{model}` on {backend}", ours(model, backend)
            found.append((f"{name}: images a second", rate))
            found += [(f"{name} against {title}", rate / best(model, peer=peer)) for peer, title in _PEERS.items()]
            if model == "edge":
                found.append((f"{name} against EfficientNet-B0's pipeline", rate / best("efficientnet_b0")))
            found.append(
                (
                    f"{name}: peak MB at batch 16",
                    best(model, "peak_memory_mb", backend=backend, peer=None, work="files", batch_size=16),
                )
            )
        alone = best(model, backend="openvino", work="model", peer=None)
        found.append(
            (f"`{model}` on openvino, model only, against benchmark_app", alone / best(model, peer="benchmark_app"))
        )
    for model in _UNTRAINED:
        found.append((f"`{model}`: images a second", ours(model)))
        if model == "gamma-glcm-slim":
            found.append((f"`{model}` against the full denoiser", ours(model) / ours("gamma-glcm")))
        elif model != "gamma-glcm":
            found.append(
                (f"`{model}` against its stock pipeline", ours(model) / best(model.removesuffix("-int8"), peer="stock"))
            )
    return found


def _run(name: str, *arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name(name), *map(str, arguments)], stdout=sys.stderr, check=True)


if __name__ == "__main__":
    main()
