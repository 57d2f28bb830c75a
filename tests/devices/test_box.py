import json
import os
import platform
import subprocess
import sys
import tarfile

import pytest

from bt_runtime.engines import ENGINES, load_profile
from bt_runtime.model import load_model
from tests.helpers import ROOT, command, encoded, head, put, run
from tests.serve.peers import Service, tool
from tests.toy_model import toy_path


def bundle(folder, *arguments):
    building = [sys.executable, ROOT / "devices/bundle/build.py", "--output", folder / "b.tar", *arguments]
    subprocess.run(building, check=True)
    with tarfile.open(folder / "b.tar") as archive:
        archive.extractall(folder, filter="data")
    return folder / "bt-edge"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="installs the x86-64 bundle")
def test_the_bundle_installs_and_runs_with_no_network(tmp_path):
    def offline(*arguments):
        isolated = [tool("unshare"), "--map-root-user", "--net", *arguments]
        return subprocess.run(
            isolated, env={"PATH": os.environ["PATH"], "PYTHON": sys.executable}, capture_output=True, text=True
        )

    folder, prefix = bundle(tmp_path, "--extras", "serve", "--model", "edge-fp16"), tmp_path / "installed"
    done = offline("sh", folder / "install.sh", prefix)
    assert (done.returncode, "pass" in done.stdout) == (0, True), done.stderr
    assert offline(prefix / "bin/bt", "predict", put(tmp_path / "a.png", encoded(head()))).returncode == 0
    assert offline(prefix / "bin/python", "-c", "import bt_runtime.serve.service").returncode == 0
    assert "\nEnvironment=BT_SERVE_MODEL=/opt/bt-edge/model.onnx\n" in (prefix / "bt-serve.service").read_text()
    put(folder / "model.onnx", b"changed")
    assert "model.onnx: FAILED" in offline("sh", folder / "install.sh", prefix).stdout


def test_a_model_that_could_not_be_installed_is_not_bundled(tmp_path):
    building = [sys.executable, ROOT / "devices/bundle/build.py", "--model", toy_path(), "--output", tmp_path / "a.tar"]
    done = subprocess.run(building, capture_output=True, text=True)
    assert (done.returncode, "no stored answers" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_the_service_takes_a_bundles_own_model_before_that_of_a_profile(monkeypatch):
    monkeypatch.setenv("BT_SERVE_MODEL", str(toy_path()))
    service = Service("--http-port", 0, "--profile", ROOT / "devices/profiles/x86.json")
    try:
        assert service.health()["model"] == "toy"
    finally:
        service.kill()


def test_the_unit_is_valid_and_hardened(tmp_path):
    text = (ROOT / "devices/systemd/bt-serve.service").read_text().replace("/opt/bt-edge/bin/bt", command("bt")[0])
    unit = put(tmp_path / "bt-serve.service", text.encode())
    verified = subprocess.run([tool("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, "bt-serve" in verified.stderr) == (0, False), verified.stderr
    scoring = [tool("systemd-analyze"), "security", "--offline=true", "--threshold=20", unit]  # 2.0 of 10
    assert subprocess.run(scoring, capture_output=True).returncode == 0


def test_the_drop_in_opens_the_devices_that_the_unit_closes(tmp_path):
    def closing_devices():
        scoring = [tool("systemd-analyze"), "security", "--offline=true", "--json=short", unit]
        done = subprocess.run(scoring, capture_output=True, text=True)
        assert "gpu.conf" not in done.stderr
        holding = {row["json_field"] for row in json.loads(done.stdout) if row["set"]}
        return holding & {"PrivateDevices", "PrivateUsers", "ProtectClock", "SupplementaryGroups"}

    unit = put(tmp_path / "bt-serve.service", (ROOT / "devices/systemd/bt-serve.service").read_bytes())
    assert len(closing_devices()) == 4
    put(tmp_path / "bt-serve.service.d/gpu.conf", (ROOT / "devices/systemd/gpu.conf").read_bytes())
    assert closing_devices() == set()


@pytest.mark.parametrize("path", sorted(ROOT.glob("devices/profiles/*.json")), ids=lambda path: path.stem)
def test_a_shipped_profile_names_a_model_that_its_engine_runs(path):
    profile = load_profile(path)
    assert load_model(profile.model).info.precision in ENGINES[profile.backend].precisions


def test_the_saved_profile_is_used_unless_options_say_otherwise(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    path = put(
        tmp_path / "bt-edge/profile.json",
        json.dumps({"model": "edge-fp32", "backend": "openvino", "batch_size": 2}).encode(),
    )
    image = put(tmp_path / "a.png", encoded(head()))
    for arguments, said in (
        ((), "(fp32), openvino"),
        (("--profile", "none"), "(int8), onnxruntime"),
        (("--model", "edge-fp16"), "(fp16), onnxruntime"),
        (("--profile", path, "--model", "edge"), "(int8), openvino"),
    ):
        assert said in run("bt", "predict", image, *arguments).stderr
    put(path, b'{"threads": "many"}')
    assert "threads can't be 'many'" in run("bt", "predict", image).stderr
