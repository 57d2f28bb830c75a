"""Measure what `bt-export adapt` gains at sites that a run never saw, and what it loses on other data.

The run must have held the sites out with `--validation-site`. Export would fit its series head and thresholds on
them, so it is exported here without them. Every other patient of each site adapts it, and the rest score it.
Options that it does not know go to `adapt`.
"""

import argparse
import os
import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bt_export.data.listing import TEST_FOLD, Entry, list_entries
from bt_export.evaluation.manifest import write_manifest
from bt_export.graph.export import export
from bt_export.training.run import Data, Run


class _ExportedWithoutItsSites(Run):
    def export(self, output: Path) -> None:
        self._whole = data = self.load_data()
        sites = self.plan.validation_sites
        slices = data.validation[~np.isin(data.validation.sites.astype(str), sites)]
        series = tuple(one for one in data.validation_series if one.entry.site not in sites)
        export(self, output, data=data._replace(validation=slices, validation_series=series))

    def finished_state(self, data: Data) -> dict[str, Any]:
        return super().finished_state(self._whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("manifest", type=Path, help="of series, with sites, groups and folds")
    parser.add_argument("--sites", nargs="+", required=True, help="taken together as one site")
    parser.add_argument("--others", nargs="*", type=Path, default=[], help="manifests of what the site lacks")
    parser.add_argument("--output", type=Path, required=True)
    options, for_adapt = parser.parse_known_args()
    run, folder = _ExportedWithoutItsSites.open(options.run), options.output
    assert isinstance(run, _ExportedWithoutItsSites)
    if trained_on := set(options.sites) - set(run.plan.validation_sites):
        parser.error(f"the run trained on {', '.join(sorted(trained_on))}")
    before, after = options.run / "unseen-fp32.onnx", folder / "adapted.onnx"
    if not before.exists():
        run.export(before)

    folder.mkdir(parents=True, exist_ok=True)
    entries = [one for one in list_entries(options.manifest) if one.site in options.sites and one.fold != TEST_FOLD]
    for name, half in zip(("adapting.csv", "scoring.csv"), _halves(entries), strict=True):
        write_manifest(folder / name, half)
    _command("adapt", before, "--data", folder / "adapting.csv", "--output", after, *for_adapt)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"adapt took {used.ru_utime + used.ru_stime:.0f} s of CPU time and {used.ru_maxrss / 1024:.0f} MB")
    for data, fold in [(folder / "scoring.csv", "all"), *((other, "1") for other in options.others)]:
        _command("evaluate", before, after, "--data", data, "--fold", fold, "--quick", "--output", folder / data.stem)


def _halves(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    first = {group for _, group in sorted({(str(one.site), str(one.group)) for one in entries})[::2]}
    return [one for one in entries if one.group in first], [one for one in entries if one.group not in first]


def _command(*arguments: str | os.PathLike[str]) -> None:
    subprocess.run([sys.executable, "-m", "bt_export", *arguments], check=True)


if __name__ == "__main__":
    main()
