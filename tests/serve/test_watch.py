"""What the watched folder puts into the spool."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from bt_runtime import BtError
from bt_runtime.scans import find_series
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.taken import FORGOTTEN_AFTER_DAYS
from bt_runtime.serve.watch import Watcher
from tests.helpers import save, stack, volume, write_datasets, write_series
from tests.runtime.test_formats import PAIRS, assert_is_the_volume, written
from tests.serve.box import Box, exam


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


def look(box, watcher):
    for _ in range(2):
        list(watcher.step())
    box.answer()
    return box.said()


@pytest.mark.parametrize("kept_bytes", [0, 300, 5000])
def test_an_exam_is_uncertain_only_while_files_beside_it_are_half_written(tmp_path, kept_bytes):
    share = write_datasets(tmp_path / "share", exam() + exam(series="1.3"))
    whole = {path: path.read_bytes() for path in sorted(share.iterdir())[32:]}
    for path, data in whole.items():
        path.write_bytes(data[:kept_bytes])
    box = Box(tmp_path)
    watcher = Watcher(share, box.spool, quiet_seconds=0)
    assert [one for one in look(box, watcher) if one[1]] == [("uncertain", "notumor")]
    for path, data in whole.items():
        path.write_bytes(data)
    assert (look(box, watcher), len(box.record()["results"])) == ([("ok", "notumor")], 2)


def test_linked_folders_are_followed_once_and_a_broken_link_is_a_fault(tmp_path):
    share, far = tmp_path / "share", write_datasets(tmp_path / "far", exam(lesion_mm=30))
    share.mkdir()
    for name, target in {"a": far, "b": far, "loop": share, "up": tmp_path}.items():
        (share / name).symlink_to(target)
    box = Box(tmp_path)
    watcher = Watcher(share, box.spool, quiet_seconds=0)
    assert look(box, watcher) == [("ok", "meningioma")]
    far.rename(tmp_path / "gone")
    with pytest.raises(BtError, match="No such file"):
        list(watcher.step())


def test_a_file_is_forgotten_a_month_after_it_left_the_folder_but_not_after_a_pause(tmp_path):
    share, box = tmp_path / "share", Box(tmp_path)
    write_series(share / "stays", stack())
    write_series(share / "goes", stack("..."), SeriesInstanceUID="1.3")
    with closing(sqlite3.connect(box.spool.root / "watched.db", isolation_level=None)) as stored:
        stored.executescript("create table taken (version primary key); insert into taken values ('from format 1')")
        watcher = Watcher(share, box.spool, quiet_seconds=0)
        look(box, watcher)
        shutil.rmtree(share / "goes")
        counts = []
        for days in [100] + [1] * FORGOTTEN_AFTER_DAYS:
            box.days += days
            list(watcher.step())
            counts += stored.execute("select count(*) from taken").fetchone()
    assert (counts[0], counts[-3:], box.spool.quiet(0)) == (10, [10, 9, 6], {})
