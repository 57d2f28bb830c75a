"""Nothing connects anywhere, or leaves a file at home.

The engines go quiet by themselves under CI=true, and onnxruntime sends from native code. So each command runs with a
bare environment and an empty home, in a network namespace with no route out, with its system calls traced.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.export.toys import TINY, write_classes
from tests.helpers import command, encoded, head, put

ISOLATE = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def traced(tmp_path):
    tools = shutil.which("strace") and shutil.which("unshare")
    if not (tools and subprocess.run([*ISOLATE, "true"]).returncode == 0):
        assert not os.environ.get("CI"), "CI must be able to run strace and unshare"
        pytest.skip("needs strace, unshare and network namespaces")

    def traced(arguments):
        home, log = tmp_path / "home", tmp_path / "calls"
        home.mkdir(exist_ok=True)
        trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", log]
        environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
        done = subprocess.run([*ISOLATE, *trace, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return re.findall(r".*AF_INET.*", log.read_text()) + [str(path) for path in home.rglob("*")]

    return traced


def test_the_trace_can_fail(traced):
    script = (
        "import socket, pathlib; socket.socket().connect_ex(('127.0.0.1', 9)); (pathlib.Path.home() / 'id').touch()"
    )
    connection, file = traced([sys.executable, "-c", script])
    assert "127.0.0.1" in connection
    assert file.endswith("id")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_runtime_is_silent(traced, tmp_path, backend):
    image = put(tmp_path / "a.png", encoded(head()))
    assert traced(command("bt", "predict", image, "--backend", backend)) == []


def test_training_and_export_are_silent(traced, tmp_path):
    settings = [word for setting in TINY for word in ("--set", setting)]
    data, folder = write_classes(tmp_path / "data"), tmp_path / "run"
    assert (
        traced(command("bt-export", "train", "edge", "--data", data, "--output", folder, *settings, "--epochs", 9))
        == []
    )
    assert traced(command("bt-export", "export", folder, "--precision", "int8")) == []
