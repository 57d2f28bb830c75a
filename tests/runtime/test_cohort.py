import json
import re
import shutil
import subprocess

import nibabel
import numpy as np
import pytest
from distributed import Client, LocalCluster

from tests.helpers import command, dicom_bytes, encoded, head, mr_slice, predict, put, run, stack, volume, write_series
from tests.serve.peers import until
from tests.toy_model import toy_path


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Every kind of input, under relative paths; and what one plain run answers."""
    root = tmp_path_factory.mktemp("cohort")
    for number in range(900):
        put(root / f"in/images/{number:03}.jpg", encoded(head(number % 7, number % 2 == 0), ".jpg"))
    for series in range(2):  # shuffled together, and spread over two folders
        for index, pixels in enumerate(stack()):
            dataset = mr_slice(pixels, index, SeriesInstanceUID=f"1.2.{series}")
            put(root / f"in/{'az'[index % 2]}/{index}-{series}.dcm", dicom_bytes(dataset))
    put(write_series(root / "in/cut", stack(), SeriesInstanceUID="1.3") / "009.dcm", bytes(100))
    shutil.make_archive(root / "in/b", "zip", write_series(root / "zipped", stack(), SeriesInstanceUID="1.4"))
    nibabel.save(volume(stack()), root / "in/c.nii.gz")
    put(root / "in/notes.txt", b"no scan")
    put(root / "in/bad.zip", b"no zip")
    (root / "empty").mkdir()
    arguments = [
        "predict",
        "in",
        "empty",
        "missing.png",
        "in/images/000.jpg",
        "--format",
        "jsonl",
        "--model",
        toy_path(),
    ]
    return root, arguments, run("bt", *arguments, cwd=root)


def is_same(found, expected):
    """A slice's place in its batch can change the last digit of a probability."""
    ours, theirs = (re.split(r"(?<=: )(\d\.\d+(?:e-\d+)?|\de-\d+)", text) for text in (found, expected))
    return ours[::2] == theirs[::2] and np.allclose(np.array(ours[1::2], float), np.array(theirs[1::2], float), 0, 1e-5)


def test_a_killed_run_resumes_to_the_same_output(cohort, tmp_path):
    (root, arguments, plain), output = cohort, tmp_path / "out.jsonl"
    resuming = [*arguments, "--resume", "--output", output]
    with subprocess.Popen(command("bt", *resuming, "--threads", 1), cwd=root) as process:
        until(lambda: output.exists() and output.read_text().count("\n") > 20)
        process.kill()
    output.write_bytes(output.read_bytes()[:-40])
    kept = output.read_text().count("\n")
    done = run("bt", *resuming, cwd=root)
    assert 20 <= kept < 900
    assert f"resuming after {kept - 3} results" in done.stderr  # what could not be read is tried again
    assert (done.returncode, is_same(output.read_text(), plain.stdout)) == (1, True)
    assert done.stderr.splitlines()[-1] == plain.stderr.splitlines()[-1]
    assert "another model" in run("bt", *resuming, "--model", "edge-fp32", cwd=root).stderr
    assert is_same(output.read_text(), plain.stdout)


def test_a_series_that_has_grown_is_answered_again_and_other_lines_stay(tmp_path):
    arguments = ["--resume", "--output", tmp_path / "out.jsonl"]
    predict(
        put(tmp_path / "a.png", encoded(head())),
        write_series(tmp_path / "s", stack("...")),
        *arguments,
    )
    predict(write_series(tmp_path / "s", stack("...TT")), *arguments)
    assert [len(json.loads(line)["slices"] or "1") for line in arguments[2].read_text().splitlines()] == [1, 5]


def test_a_changed_file_a_damaged_line_and_a_missing_mask_are_answered_again(tmp_path):
    def resumed(*options):
        said = predict(tmp_path / "in", "--resume", "--output", output, *options).stderr
        results = [json.loads(line) for line in output.read_text().splitlines()]
        return re.findall(r"resuming after (\d+)", said), [(one["label"], bool(one["mask"])) for one in results]

    output = tmp_path / "out.jsonl"
    write_series(tmp_path / "in/a", stack("....."))
    shutil.make_archive(tmp_path / "in/b", "zip", write_series(tmp_path / "b", stack("....."), StudyInstanceUID="1.4"))
    put(tmp_path / "in/c.png", encoded(head(lesion=False)))
    put(tmp_path / "in/d.png", encoded(head(2, lesion=True)))
    resumed()
    write_series(tmp_path / "in/a", stack(".TTT."))
    shutil.make_archive(tmp_path / "in/b", "zip", write_series(tmp_path / "b", stack(".TTT."), StudyInstanceUID="1.4"))
    output.write_text(output.read_text().replace('"label": "meningioma"', '"label": "notumor"'))
    labels = ["meningioma", "meningioma", "notumor", "meningioma"]
    assert resumed() == (["1"], [(label, False) for label in labels])
    assert resumed("--masks", tmp_path / "masks") == ([], [(label, True) for label in labels])


@pytest.mark.parametrize(("name", "text"), [("a.csv", b""), ("a.jsonl", b"my notes"), ("a.jsonl", b'{"a": 1}\n')])
def test_resuming_never_harms_another_file(tmp_path, name, text):
    done = predict(tmp_path, "--resume", "--output", put(tmp_path / name, text))
    assert (done.returncode, (tmp_path / name).read_bytes()) == (2, text)


def test_two_workers_give_the_same_results_even_if_one_dies(cohort):
    root, arguments, plain = cohort
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "silence_logs": 50}
    with LocalCluster(dashboard_address=None, **options) as cluster, Client(cluster) as client:
        spread = command("bt", *arguments, "--scheduler", cluster.scheduler_address)
        with subprocess.Popen(spread, cwd=root, stdout=subprocess.PIPE, text=True) as process:
            busy = until(
                lambda: [
                    worker for worker, tasks in client.processing().items() if any("_task" in str(key) for key in tasks)
                ]
            )
            next(
                nanny for nanny in cluster.workers.values() if nanny.worker_address == busy[0]
            ).process.process._process.kill()
            assert is_same(process.stdout.read(), plain.stdout)
        assert is_same(subprocess.run(spread, cwd=root, capture_output=True, text=True).stdout, plain.stdout)
