"""Engines are really built, by tensorrt-rtx; they are run only against the stand-in."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import bt_models
from bt_runtime import Classifier, EngineError
from bt_runtime.engines import check_every_size, nvidia, table
from bt_runtime.engines import tensorrt_plans as plans
from bt_runtime.fit import fit
from bt_runtime.model import load_model
from bt_runtime.phantom import head_volume
from tests.helpers import ROOT, head, put, run
from tests.runtime import stand_in
from tests.toy_model import toy_path

trt = pytest.importorskip("tensorrt_rtx")
real_driver = pytest.importorskip("cuda.bindings.driver")
IMAGES = np.array([fit(head(seed % 7, seed % 2 == 0), load_model().info.input_size)[0] for seed in range(70)])
TOY_IMAGES = np.array([fit(head(seed % 7, seed % 2 == 0), 160)[0] for seed in range(33)])


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    driver, builds = stand_in.Driver(), []

    def build(_trt, model, capability):
        builds.append(capability)
        return b"fresh" + model.data

    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    monkeypatch.setattr(trt, "Runtime", lambda _logger: stand_in.Runtime(driver))
    monkeypatch.setattr(plans, "build", build)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return SimpleNamespace(driver=driver, builds=builds, cache=tmp_path / "bt-edge")


def test_the_stand_in_has_nothing_that_the_real_libraries_lack():
    pairs = (
        (stand_in.Context, trt.IExecutionContext),
        (stand_in.Engine, trt.ICudaEngine),
        (stand_in.RuntimeConfig, trt.IRuntimeConfig),
        (stand_in.Runtime, trt.Runtime),
    )
    for ours, theirs in pairs:
        assert {name for name in vars(ours) if not name.startswith("_")} <= set(dir(theirs))
    assert {name[1:] for name in vars(stand_in.Driver) if name.startswith("_cu")} <= set(dir(real_driver))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """The root of a file system that has an NVIDIA card."""
    put(tmp_path / "sys/bus/pci/devices/0000:01:00.0/class", b"0x030000\n")
    put(tmp_path / "sys/bus/pci/devices/0000:01:00.0/vendor", b"0x10de\n")
    monkeypatch.setattr(nvidia, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    table._warn_once.cache_clear()
    return tmp_path


def listed_capabilities():
    rows = re.findall(r"^\|[^|]+\|([\d., ]+)\| `tensorrt-rtx`", (ROOT / "docs/engines.md").read_text(), re.MULTILINE)
    assert rows
    return [int(number.replace(".", "")) for row in rows for number in row.split(",")]


@pytest.mark.parametrize("name", [name for name in bt_models.shipped() if load_model(name).info.precision != "int8"])
@pytest.mark.parametrize("capability", listed_capabilities())
def test_shipped_models_build_for_every_listed_gpu(name, capability):
    nvidia.check_fits(trt, "GPU", capability, 13000)
    assert len(plans.build(trt, load_model(name), capability)) > 10**6


def test_turing_is_refused_because_nothing_builds_for_it():
    with pytest.raises(EngineError, match="FP32 GEMM is not supported"):
        plans.build(trt, load_model("edge-fp16"), 75)


def test_the_command_builds_without_a_gpu(tmp_path):
    done = run("bt", "build-engine", "--cache-dir", tmp_path)
    (path,) = tmp_path.iterdir()
    assert done.stdout.strip() == str(path)
    (plan,) = plans.PlanCache(trt, load_model("edge-fp16"), tmp_path).stored("any GPU")
    assert len(plan) > 10**6


@pytest.mark.parametrize(
    ("model", "state", "said"),
    [
        ("edge", {}, "With --backend tensorrt"),
        ("edge-fp16", {"capability": (7, 5)}, "can't build for the Stand-in GPU (compute capability 7.5)"),
        ("edge-fp16", {"capability": (9, 0)}, "pip install 'bt-edge[tensorrt]'"),
        ("edge-fp16", {"capability": (6, 1)}, "too old"),
        ("edge-fp16", {"version": 12040}, "only CUDA 12.4; install NVIDIA's driver 580"),
        ("edge-fp16", {"failing": {"cuInit"}}, "groups video and render"),
        ("edge-fp16", {"failing": {"cuMemAlloc"}}, "cuMemAlloc failed"),
    ],
)
def test_auto_says_once_why_it_leaves_a_gpu_unused(gpu, machine, caplog, model, state, said):
    vars(gpu.driver).update(state)
    assert [Classifier(model).backend, Classifier(model).backend] == ["onnxruntime"] * 2
    (message,) = caplog.messages
    assert said in message


def test_auto_says_what_to_install_only_where_there_is_a_gpu(machine, monkeypatch, caplog):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    Classifier(backend="onnxruntime")
    Classifier()
    put(machine / "sys/bus/pci/devices/0000:01:00.0/vendor", b"0x8086\n")
    table._warn_once.cache_clear()
    Classifier()
    put(machine / "etc/nv_tegra_release", b"# R36")
    Classifier()
    assert [re.search(r"bt-edge\[(.+?)\]", one)[1] for one in caplog.messages] == ["tensorrt-rtx", "jetson"]


def test_a_series_is_decided_without_onnxruntime(gpu, monkeypatch):
    heads = [head_volume(size=128, lesion_mm=size_mm) for size_mm in (0, 12, 30)]
    cpu = Classifier("edge-fp32", "onnxruntime")
    expected = [cpu.predict_volume(*one) for one in heads]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # the stand-in has imported its own
    classifier = Classifier("edge-fp32", "tensorrt")
    for one, wanted in zip(heads, expected, strict=True):
        assert classifier.predict_volume(*one).probabilities == pytest.approx(wanted.probabilities, abs=1e-4)


def test_no_module_on_the_way_to_tensorrt_loads_onnxruntime():
    modules = "bt_runtime.cli.main, bt_runtime.serve.service, bt_runtime.reports.masks, bt_runtime.engines.tensorrt"
    code = f"import sys, onnx.reference, {modules}; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_cpu_form_of_int8_is_refused_by_name():
    with pytest.raises(EngineError, match="it runs fp16, int8-symmetric, fp32"):
        Classifier("edge", "tensorrt")


def test_without_a_gpu_it_is_one_line(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run("bt", "predict", "a.png", "--backend", "tensorrt")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "needs an NVIDIA GPU" in done.stderr
    assert "onnxruntime" in run("bt", "predict", "a.png", "--model", "edge-fp16").stderr


@pytest.mark.parametrize("can_capture", [True, False])
def test_any_batch_from_any_thread(gpu, can_capture):
    gpu.driver.failing = set() if can_capture else {"capture"}
    classifier, expected = Classifier("edge-fp32", threads=2), Classifier("edge-fp32", "onnxruntime").run(IMAGES)
    assert (classifier.backend, classifier.engine.streams) == ("tensorrt", 2)
    counts = [1, 3, 70, 32, 3, 17, 1, 2]
    with ThreadPoolExecutor(4) as pool:
        for count, found in zip(counts, list(pool.map(lambda n: classifier.run(IMAGES[-n:]), counts)), strict=True):
            assert found.keys() == expected.keys()
            for name, values in found.items():
                assert values == pytest.approx(expected[name][-count:], abs=1e-3)
    assert ("cuGraphLaunch" in gpu.driver.calls) == can_capture


LEFT_OUT = {"all": np.s_[:], "input": np.s_[:1], "a layer": np.s_[1:2], "run": np.s_[1:3], "an output": np.s_[-1:]}


@pytest.mark.parametrize("part", LEFT_OUT)
def test_a_graph_that_does_less_than_the_run_never_gives_the_last_scans_answer(gpu, classifier, caplog, part):
    gpu.driver.left_out = LEFT_OUT[part]
    ours, sizes = Classifier(toy_path(), "tensorrt", mode="latency"), (1, 2, 4, 8, 16, 32)
    for images in (TOY_IMAGES[start : start + size] for size in sizes for start in (0, 1)):
        found = ours.run(images)
        assert all(np.allclose(found[name], values, atol=1e-3) for name, values in classifier.run(images).items())
    assert [record.args for record in caplog.records] == [(size,) for size in sizes]


def test_the_self_test_of_every_size_notices_a_graph_that_goes_stale_later(gpu):
    classifier = Classifier("edge-fp32", "tensorrt", mode="latency")
    classifier.run(IMAGES[:2])
    last_graph = [work for kind, work in gpu.driver.live.values() if kind == "launchable"][-1]
    last_graph.clear()
    with pytest.raises(EngineError, match="self-test at batch size 2"):
        check_every_size(classifier.engine, classifier.info.self_test)


def test_a_warm_call_is_one_launch_and_everything_is_freed(gpu):
    classifier = Classifier(backend="tensorrt", mode="latency")
    assert classifier.info.precision == "fp16"
    classifier.run(IMAGES[:4])
    gpu.driver.calls.clear()
    classifier.run(IMAGES[:3])
    assert gpu.driver.calls == ["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"]
    del classifier
    gc.collect()
    assert not gpu.driver.live


@pytest.mark.parametrize(
    "call",
    [
        *("cuInit", "cuCtxSetCurrent", "cuStreamCreate", "cuMemAlloc", "cuMemHostAlloc", "cuMemcpyHtoDAsync"),
        *("cuMemcpyDtoHAsync", "cuStreamSynchronize", "cuStreamBeginCapture", "cuGraphInstantiate", "cuGraphLaunch"),
        *("deserialize_cuda_engine", "create_execution_context", "set_input_shape", "set_tensor_address"),
        "execute_async_v3",
    ],
)
def test_every_failure_is_reported(gpu, call):
    gpu.driver.failing = {call}
    with pytest.raises(EngineError, match=call if call.startswith("cu") else "TensorRT failed to"):
        Classifier(backend="tensorrt")


def test_the_cache(gpu, monkeypatch):
    def builds_on_start(name="edge-fp16"):
        gpu.builds.clear()
        Classifier(name, "tensorrt")
        return len(gpu.builds)

    assert [builds_on_start(), builds_on_start()] == [1, 0]
    (path,) = gpu.cache.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [builds_on_start(), builds_on_start()] == [1, 0], "a damaged plan"
    plans.PlanCache(trt, load_model("edge-fp16"), None).store("Stand-in GPU", b"stale")
    assert [builds_on_start(), builds_on_start()] == [1, 0], "a plan that TensorRT refuses"
    assert builds_on_start("edge-fp32") == 1
    gpu.driver.name = b"Another GPU"
    assert builds_on_start() == 1
    monkeypatch.setattr(trt, "__version__", "99")
    assert builds_on_start() == 1


def test_a_cache_that_cannot_be_written_costs_only_time(gpu, caplog):
    gpu.cache.write_text("a file in the folder's place")
    assert Classifier(backend="tensorrt").predict(head()).label
    assert "can't be kept" in caplog.text
