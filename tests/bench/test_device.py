import re
from dataclasses import replace

import onnx

from bt_bench import device
from bt_export.graph.verify import stamped
from bt_runtime.model import load_model
from tests.helpers import put, run


def results(path):
    return dict(re.findall(r"\| (\w+) \| (pass|skip|FAIL) \|", path.read_text()))


def test_one_file_holds_the_checks_and_the_papers_table(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run("bt-bench", "device", "--model", "mica", "--device", "CPU", "--seconds", 0.01, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert results(tmp_path / "device.md") == {"tensorrt": "skip", "onnxruntime": "pass", "openvino": "pass"}
    for text in (done.stdout, (tmp_path / "device.md").read_text()):
        assert all(part in text for part in ("1 to 8", "probabilities off", "GPU throughput at batch 32", "Python 3."))


def test_a_failed_self_test_is_saved_too(tmp_path):
    model = load_model("edge")
    test = replace(model.info.self_test, features=model.info.self_test.features[::-1])
    path = put(
        tmp_path / "a.onnx", stamped(onnx.load_from_string(model.data), replace(model.info, self_test=test)).data
    )
    assert device.main(["--model", str(path), "--output", str(tmp_path / "a.md")]) == 1
    assert results(tmp_path / "a.md") == {"tensorrt": "skip", "onnxruntime": "FAIL", "openvino": "FAIL"}
    assert "fails the model's self-test" in (tmp_path / "a.md").read_text()


def test_a_gpu_that_runs_nothing_fails(tmp_path, monkeypatch):
    answer = {"on": " on CPU", "sizes": 1, "features_off": 0, "probabilities": [[1, 0]], "warnings": []}
    monkeypatch.setattr(device, "apart", lambda _, case: {"skipped": "old"} if case.backend == "tensorrt" else answer)
    for has_gpu in (False, True):
        monkeypatch.setattr(device, "has_nvidia_gpu", has_gpu.__bool__)
        assert device.main(["--model", "edge", "--output", str(tmp_path / "a.md")]) == has_gpu


def test_a_gpu_that_disagrees_with_the_cpu_fails(tmp_path, monkeypatch):
    def apart(_task, case):
        on, answer = (" on a GPU", [0.9, 0.1]) if case.backend == "tensorrt" else (" on CPU", [0.1, 0.9])
        return {"on": on, "sizes": 1, "features_off": 0, "probabilities": [answer], "warnings": []}

    monkeypatch.setattr(device, "apart", apart)
    assert device.main(["--model", "edge", "--output", str(tmp_path / "a.md")]) == 1
    assert results(tmp_path / "a.md") == {"tensorrt": "FAIL", "onnxruntime": "pass", "openvino": "pass"}
