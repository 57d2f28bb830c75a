"""Time a series with and without `--masks`, in CPU time on one thread."""

import statistics
import tempfile
import time
from pathlib import Path

from bt_bench.generated import write_series, write_volume
from bt_runtime import Classifier

_REPEATS = 15


def main() -> None:
    classifier = Classifier(threads=1)

    def milliseconds(path: Path, masks: Path | None) -> float:
        started = time.process_time()
        classifier.predict(path, masks=masks)
        return 1000 * (time.process_time() - started)

    print("| Slices of 256 x 256 | ms | With `--masks` | Added |\n|---|--:|--:|--:|")
    for count in (32, 176):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            scans = {"NIfTI": write_volume(folder / "a.nii.gz", count), "DICOM": write_series(folder / "a", count)}
            for name, path in scans.items():
                rounds = [(milliseconds(path, None), milliseconds(path, folder / "masks")) for _ in range(_REPEATS)]
                plain, masked = map(statistics.median, zip(*rounds, strict=True))
                print(f"| {count}, {name} | {plain:.0f} | {masked:.0f} | {100 * (masked / plain - 1):.0f} % |")


if __name__ == "__main__":
    main()
