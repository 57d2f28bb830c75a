"""How a command ends when the machine or the user stops it."""

import os
import resource
import signal
import subprocess
import sys
import textwrap

import pytest

from bt_runtime.errors import first_line
from tests.helpers import encoded, head, json_lines, put, run

_SCRIPT = """
import os, signal, sys, time
from bt_runtime.cli import new_parser, run_command

def work(options):
{}
    return 0

signal.signal(signal.SIGINT, signal.default_int_handler)
parser = new_parser("bt", "", "")
parser.set_defaults(run=work)
sys.exit(run_command(parser, []))
"""


def ending(code, **environment):
    script = _SCRIPT.format(textwrap.indent(code, "    "))
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
@pytest.mark.parametrize("library", ["pass", "raise ImportError('initialization failed')"])
def test_a_stop_lands_whatever_a_library_makes_of_it(name, status, library):
    done = ending(
        f"try: signal.raise_signal(signal.{name})\nexcept BaseException: {library}\n" + "time.sleep(0.1)\n" * 99
    )
    assert (done.returncode, done.stderr) == (status, "bt: interrupted\n")


@pytest.mark.parametrize("package", ["bt_runtime", "bt_export", "bt_bench"])
def test_a_stop_while_libraries_load_is_quiet(package, tmp_path):
    put(tmp_path / "numpy.py", b"import signal; signal.raise_signal(signal.SIGINT)")
    done = subprocess.run(
        [sys.executable, "-m", package],
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


def test_cleaning_up_is_not_cut_short():
    done = ending("try: signal.raise_signal(signal.SIGINT)\nfinally: time.sleep(0.7); print('clean')")
    assert (done.returncode, done.stdout) == (130, "clean\n")


@pytest.mark.parametrize(("code", "status", "said"), [("bytes(2**62)", 2, "out of memory"), ("None()", 3, "TypeError")])
def test_any_failure_is_one_line_unless_more_is_asked_for(code, status, said):
    done = ending(code, PYTHONWARNINGS="ignore")
    assert (done.returncode, done.stderr.count("\n"), said in done.stderr) == (status, 1, True)
    assert "Traceback" in ending(code, BT_TRACEBACK="1").stderr


def test_a_librarys_preamble_is_passed_over():
    assert first_line(RuntimeError("Exception from core.cpp:117:\n\nCouldn't create directory\nmore")).startswith(
        "Could"
    )


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_disk_that_fills_up_loses_nothing(tmp_path, monkeypatch, resume):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep bytecode that the limit cut off
    for seed in range(20):
        put(tmp_path / f"scans/{seed:02}.png", encoded(head(seed)))
    arguments = ["predict", "scans", "--output", "r.jsonl", *resume]
    done = run(
        "bt", *arguments, cwd=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000,) * 2)
    )
    assert (done.returncode, done.stderr.endswith("File too large\n")) == (2, True)
    assert sorted(os.listdir(tmp_path)) == [".r.jsonl.model", ".r.jsonl.seals", "r.jsonl"] * len(resume) + ["scans"]
    assert run("bt", *arguments, cwd=tmp_path).returncode == 0
    assert [row["source"] for row in json_lines((tmp_path / "r.jsonl").read_text())] == [
        f"scans/{seed:02}.png" for seed in range(20)
    ]
