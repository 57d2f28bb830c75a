"""What the watched folder puts into the spool."""

import pytest

from bt_runtime.scans import find_series
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.watch import Watcher
from tests.helpers import save, stack, volume, write_series
from tests.runtime.test_formats import PAIRS, assert_is_the_volume, written


def spooled(tmp_path):
    """The series that the worker will find, and the reasons for what was set aside."""
    spool = Spool(tmp_path / "spool", 1e9)
    watcher = Watcher(tmp_path / "share", spool, quiet_seconds=0)
    for _ in range(2):  # a file is taken when it is seen again
        list(watcher.step())
    spool.close()
    found = [series for key in spool.quiet(0) for series in find_series(spool.images(key))]
    return found, [path.read_text() for path in spool.failed.glob("*/reason.txt")]


@pytest.mark.parametrize("name", [*PAIRS, "a.mgz"])
def test_a_volume_is_taken_once(tmp_path, name):
    written(tmp_path / "share", name)
    (series,), reasons = spooled(tmp_path)
    assert_is_the_volume(series)
    assert not reasons


def test_slices_without_a_series_uid_stay_together(tmp_path):
    write_series(tmp_path / "share", stack(), SeriesInstanceUID="")
    (series,), _ = spooled(tmp_path)
    assert len(series.frames) == 6


def test_a_volume_that_its_name_rejects_is_set_aside(tmp_path):
    save(volume(stack()), tmp_path / "share/sub-01_dwi.nii")
    found, (reason,) = spooled(tmp_path)
    assert (found, "diffusion" in reason) == ([], True)
