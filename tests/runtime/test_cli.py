import csv
import fcntl
import io
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import time
import zipfile
from functools import partial
from html.parser import HTMLParser
from importlib.metadata import version

import cv2
import pytest

from bt_runtime.model import load_model
from bt_runtime.support import atomic_write
from tests.helpers import command, encoded, head, json_lines, predict, put, run, stack, write_series

NASTY = "=<img src=x onerror=1>\x1b[2J\n.png"


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    put(folder / "1 healthy.jpg", encoded(head(lesion=False), ".jpg"))
    put(folder / "2 broken.jpg", b"")
    write_series(folder / "3 series", stack())
    put(folder / NASTY, encoded(head(2)))
    put(folder / "Thumbs.db", b"junk")
    return folder


def test_json_lines(scans):
    done = predict(".", "--format", "jsonl", cwd=scans)
    rows = json_lines(done.stdout)
    assert [row["source"] for row in rows] == ["./1 healthy.jpg", "./2 broken.jpg", "./3 series", f"./{NASTY}"]
    assert (rows[0]["label"], rows[1]["status"], rows[1]["probabilities"]) == ("notumor", "error", None)
    assert all(one.keys() == rows[0].keys() for one in rows[2]["slices"])
    assert done.returncode == 1
    assert "onnxruntime" in done.stderr
    assert "chosen by auto" in done.stderr
    assert "skipped 1 files" in done.stderr


def test_names_stay_text(scans):
    table = predict(NASTY, cwd=scans)
    assert (table.returncode, table.stdout.count("\n"), "\x1b" in table.stdout) == (0, 2, False)
    (row,) = csv.DictReader(io.StringIO(predict(NASTY, "--format", "csv", cwd=scans).stdout))
    assert row["source"] == f"'{NASTY}"
    assert float(row[f"p_{row['label']}"]) > 0.5


def test_output_takes_its_format_from_its_ending(scans, tmp_path):
    done = predict(scans / "3 series", "--output", tmp_path / "r.csv")
    assert (done.returncode, done.stdout) == (0, "")
    assert next(csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text())))["slices"] == "6"
    assert os.listdir(tmp_path) == ["r.csv"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_the_old_output(scans, tmp_path, stop):
    output = put(tmp_path / "r.jsonl", b"old")
    arguments = command("bt", "predict", *["1 healthy.jpg"] * 30_000, "--output", output)
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # pytest may be a background job, which ignores it
    with subprocess.Popen(arguments, cwd=scans, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while not any(path.stat().st_size for path in tmp_path.glob(".*.part")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert output.read_bytes() == b"old"
    assert stop == signal.SIGKILL or os.listdir(tmp_path) == ["r.jsonl"]


def test_replacing_keeps_the_mode_and_the_link(tmp_path):
    private = put(tmp_path / "private", b"old")
    private.chmod(0o600)
    (tmp_path / "link").symlink_to(private)
    with atomic_write(tmp_path / "link") as stream:
        stream.write(b"new")
    assert (private.read_bytes(), private.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("output", ["1 healthy.jpg", "3 series", "no/such/folder.csv", "r.json", "/dev/full"])
def test_an_impossible_output_is_one_line(scans, output):
    before = (scans / "1 healthy.jpg").read_bytes()
    done = predict("1 healthy.jpg", "--output", output, cwd=scans)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("bt: error:")
    assert (scans / "1 healthy.jpg").read_bytes() == before


def test_a_closed_pipe_is_quiet(scans):
    arguments = command("bt", "predict", *["1 healthy.jpg"] * 3000)
    with subprocess.Popen(arguments, cwd=scans, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert len(process.stderr.readlines()) == 1


def test_a_terminal_gets_a_progress_bar(scans):
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    arguments = command("bt", "predict", *["1 healthy.jpg"] * 20_000, "--output", os.devnull)
    with subprocess.Popen(arguments, cwd=scans, stderr=follower) as process:
        os.close(follower)
        seen = b""
        while b"files/s" not in seen:
            seen += os.read(leader, 1000)  # raises if the run ends without one
        process.terminate()
    os.close(leader)


@pytest.mark.parametrize("arguments", [[], ["predict"], ["predict", "a", "--threads", "0"], ["info", "nothing"]])
def test_a_wrong_call_exits_with_2(arguments):
    assert run("bt", *arguments).returncode == 2


def test_version():
    assert run("bt", "--version").stdout == f"bt-edge {version('bt-edge')}\n"


def test_info():
    facts = json.loads(run("bt", "info", "--format", "json").stdout)
    assert (facts["classes"], facts["format_version"]) == (
        ["glioma", "meningioma", "notumor", "pituitary"],
        load_model().info.format_version,
    )
    assert "series_rule.min_slices" in run("bt", "info", "edge-fp32").stdout


def test_a_jpeg_run_imports_little(scans):
    script = "import sys; from bt_runtime.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "predict", scans / "1 healthy.jpg"], capture_output=True, text=True
    )
    loaded = set(done.stdout.split())
    assert "onnxruntime" in loaded
    assert not loaded & {"pydicom", "nibabel", "torch", "sklearn", "onnx", "openvino", "tqdm"}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_report(scans, tmp_path):
    predict(".", "--report", tmp_path / "r.html", cwd=scans)
    page = Page((tmp_path / "r.html").read_text())
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 1 + 3 + 1
    assert all(source.startswith("data:image/jpeg") for source in images)
    assert [tag for tag, _ in page.tags].count("rect") == 6
    assert "<img src=x onerror=1>" in page.text
    assert page.text.index("3 series") < page.text.index("2 broken") < page.text.index("1 healthy")
    assert "Secret" not in page.text


def test_the_report_counts_as_the_terminal_does_and_keeps_pictures_for_the_uncertain(tmp_path):
    for number in range(210):
        put(tmp_path / f"in/{number}.png", encoded(head(size=64 + number % 2)))
    path = write_series(tmp_path / "in/全角\u3000space", stack("....")) / "001.dcm"
    path.write_bytes(path.read_bytes()[:-50])
    said = predict(tmp_path / "in", "--report", tmp_path / "r.html").stderr.splitlines()[-1].removeprefix("bt: ")
    text = (tmp_path / "r.html").read_text()
    assert said == "210 ok, 1 uncertain; 1 of them had slices that could not be read"
    assert said in text
    uncertain = text[text.index('<article data-rank="uncertain"') :]
    assert ("<img" in uncertain, "全角\u3000space" in uncertain) == (True, True)


def test_overlays(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in write_series(tmp_path / "elsewhere", stack(".TT")).iterdir():
            archive.writestr(path.name, path.read_bytes())
            path.unlink()
    put(tmp_path / "b.png", encoded(head()))
    folder = tmp_path / "overlays"  # inside what is searched
    assert len(json_lines(predict(tmp_path, "--overlays", folder, "--format", "jsonl").stdout)) == 2
    pictures = {path.name: cv2.imread(str(path)).astype(int) for path in sorted(folder.iterdir())}
    assert list(pictures) == [*(f"00001-a.zip-000{n}.overlay.jpg" for n in range(3)), "00002-b.png.overlay.jpg"]
    orange = [(picture[..., 2] - picture[..., 0] > 50).mean() for picture in pictures.values()]
    assert orange[0] == 0
    assert all(0.002 < share < 0.1 for share in orange[1:])
    assert predict(tmp_path / "b.png", "--overlays", folder).returncode == 2
    assert len(json_lines(predict(tmp_path, "--format", "jsonl").stdout)) == 2, "they are no scans"
