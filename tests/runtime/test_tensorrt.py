"""Engines are really built, by tensorrt-rtx; they are run only against the stand-in."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import bt_models
from bt_runtime import Classifier, EngineError
from bt_runtime.engines import tensorrt_plans as plans
from bt_runtime.fit import fit
from bt_runtime.model import load_model
from tests.helpers import head, run
from tests.runtime import stand_in

trt = pytest.importorskip("tensorrt_rtx")
real_driver = pytest.importorskip("cuda.bindings.driver")
IMAGES = np.array([fit(head(seed % 7, seed % 2 == 0), load_model().info.input_size)[0] for seed in range(70)])


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    driver, builds = stand_in.Driver(), []

    def build(_trt, model, for_this_gpu):
        builds.append(for_this_gpu)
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


@pytest.mark.parametrize("name", [name for name in bt_models.shipped() if load_model(name).info.precision != "int8"])
def test_shipped_models_build_without_a_gpu(tmp_path, name):
    done = run("bt", "build-engine", name, "--cache-dir", tmp_path)
    (path,) = tmp_path.iterdir()
    assert done.stdout.strip() == str(path)
    (plan,) = plans.PlanCache(trt, load_model(name), tmp_path).stored("any GPU")
    assert len(plan) > 10**6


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


@pytest.mark.parametrize(
    "part", [np.s_[:0], np.s_[1:], np.s_[2:], np.s_[:-1]], ids=["none", "no input", "no run", "cut"]
)
def test_a_graph_that_does_less_than_the_run_never_gives_the_last_scans_answer(gpu, part):
    classifier, cpu = Classifier("edge-fp32", "tensorrt", mode="latency"), Classifier("edge-fp32", "onnxruntime")
    gpu.driver.captured_part = part  # the self-test has passed, at another size
    for images in (IMAGES[:1], IMAGES[1:2], IMAGES[2:10], IMAGES[11:19]):
        found = classifier.run(images)
        assert all(found[name] == pytest.approx(values, abs=1e-3) for name, values in cpu.run(images).items())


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
