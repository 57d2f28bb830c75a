"""A spool whose files are damaged or lost: the service starts, goes on, and clears nothing that it shouldn't."""

import os
import random
import shutil

import pytest

from bt_runtime.serve.config import Config, Peer
from bt_runtime.serve.pacs import Pacs
from bt_runtime.serve.sender import Sender
from tests.serve.box import Box, exam
from tests.serve.test_exams import CLEAR, ILL, reports

ROUNDS = int(os.environ.get("ROUNDS", 6))


def damaged(data, rng):
    """Cut off, with a blank stretch, or with a few changed bytes."""
    at, changed = rng.randrange(len(data)), bytearray(data)
    for _ in range(rng.choice([1, 20])):
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return rng.choice([data[:at], data[:at] + bytes(512) + data[at + 512 :], changed])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """An exam with a tumour, whose images are gone."""
    box = Box(tmp_path_factory.mktemp("stored"))
    box.answer(exam(lesion_mm=30))
    box.deliver()
    box.wait(2)
    box.spool.close()
    return box.spool.root


@pytest.mark.parametrize("pattern", ["catalogue.db", "results/*.json"])
def test_a_later_series_is_answered_and_never_clears_the_exam(stored, tmp_path, pattern):
    later = exam(series="1.3")
    for seed in range(ROUNDS):
        (path,) = shutil.copytree(stored, tmp_path / f"{seed}/spool").glob(pattern)
        path.write_bytes(damaged(path.read_bytes(), random.Random(seed)))
        box = Box(tmp_path / str(seed))
        box.answer(later)
        assert (len(reports(box.deliver())), CLEAR in box.said()) == (1, False), seed
        box.wait(31)
        box.spool.close()


def test_a_lost_catalogue_is_made_anew(tmp_path):
    box = Box(tmp_path)
    box.answer(exam(lesion_mm=30))
    box.deliver()
    box.store(exam("waiting", study="1.2.2"))
    box.spool.close()
    (box.spool.root / "catalogue.db").write_bytes(b"no database" * 99)
    box.start()
    box.answer()
    assert (box.said(), reports(box.deliver())) == ([ILL, ("uncertain", "notumor")], [("waiting", "notumor")])
    assert box.spool.used_bytes == sum(path.stat().st_size for path in box.files())

    box.answer(exam("B", 30), exam("waiting", study="1.2.2"))
    assert sorted(reports(box.deliver())) == [("A", "WITHDRAWN"), ("B", "meningioma"), ("waiting", "notumor")]
    assert box.said() == [ILL, ("withdrawn", None), CLEAR]
    box.wait(31)
    assert box.files() == []


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_result_holds_up_no_other_and_a_cut_one_is_not_sent(tmp_path, pacs):
    box, archive = Box(tmp_path), pacs()
    box.answer(exam(lesion_mm=30), exam("B", 30, study="1.2.2"))
    first, second, third, *others = box.files("outbox/*")
    first.write_bytes(first.read_bytes()[:-200])
    second.write_bytes(bytes(300))
    third.write_bytes(third.read_bytes()[:400])
    peer = Peer("PACS", *archive.server.server_address)
    list(Sender(Pacs(Config(http_port=0), peer), box.spool).step())
    assert (len(archive.stored), box.files("outbox/*")) == (len(others), [first, second, third])


def test_a_shortfall_that_a_full_disk_could_not_take_still_counts(tmp_path):
    box = Box(tmp_path)
    box.store(exam())
    database, (key,) = box.spool.catalogue._database, box.spool.quiet(0)
    database.execute("pragma query_only = on")
    with pytest.raises(OSError, match="the catalogue"):
        box.spool.add_shortfall(key, "any", "it was cut off")
    database.execute("pragma query_only = off")
    box.answer()
    assert box.said() == [("uncertain", "notumor")]
