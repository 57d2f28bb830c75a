import json
import platform
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bt_models
from bt_export.graph.verify import stamped
from bt_runtime import Classifier, EngineError, ModelError, engines
from bt_runtime.engines import selftest
from bt_runtime.model import INFO_KEY, load_model
from tests.helpers import head, put, run
from tests.toy_model import toy_path

GOOD = load_model()


def edited(change):
    model = onnx.load_from_string(GOOD.data)
    change(model)
    return model.SerializeToString()


def with_info(**values):
    def change(model):
        entry = next(entry for entry in model.metadata_props if entry.key == INFO_KEY)
        entry.value = json.dumps(json.loads(entry.value) | values)

    return edited(change)


def flipped(at):
    data = bytearray(GOOD.data)
    data[at] ^= 0x10
    return data


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "not an ONNX file"),
        (b"hello, I am text", "not an ONNX file"),
        (GOOD.data[:100_000], "damaged"),
        (flipped(len(GOOD.data) // 2), "damaged"),
        (edited(lambda model: model.ClearField("metadata_props")), "without bt-edge's metadata"),
        (with_info(format_version=4), "format 4.*upgrade"),
        (with_info(classes=["a", "b", "c", "d"]), "checksum"),
    ],
    ids=range(7),
)
def test_a_bad_model_is_one_clear_line(tmp_path, data, said):
    path = put(tmp_path / "m.onnx", data)
    with pytest.raises(ModelError, match=said):
        Classifier(path)
    done = run("bt", "predict", "x.png", "--model", path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_an_unknown_name_lists_the_shipped_models():
    with pytest.raises(ModelError, match="edge-fp32"):
        Classifier("egde")


@pytest.mark.parametrize("name", bt_models.shipped())
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_shipped_models_agree(shipped, name, backend):
    other = Classifier(name, backend)
    assert other.backend == backend
    assert other.predict(head()).probabilities == pytest.approx(shipped.predict(head()).probabilities, abs=0.05)


@pytest.mark.parametrize("name", bt_models.shipped())
def test_shipped_models_are_plain_onnx(name):
    model = onnx.load(bt_models.shipped()[name])
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 20)]
    assert b"site-packages" not in model.SerializeToString()


def test_int8_weights_cannot_saturate_without_vnni():
    """There, two products of a byte and a weight are summed in 16 bits."""
    tensors = [numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(GOOD.data).graph.initializer]
    weights = [tensor for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 4]
    assert len(weights) > 30
    assert 2 * 255 * max(np.abs(tensor.astype(int)).max() for tensor in weights) < 2**15


def test_a_named_engine_is_never_swapped(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(EngineError, match=r"pip install 'bt-edge\[openvino\]'"):
        Classifier(backend="openvino")
    with pytest.raises(EngineError, match="no engine 'cuda'"):
        Classifier(backend="cuda")
    with pytest.raises(EngineError, match="CPU only"):
        Classifier(backend="onnxruntime", device="GPU")


def test_openvino_names_the_devices_that_it_has():
    with pytest.raises(EngineError, match=r"no device NPU\.7.*CPU"):
        Classifier(backend="openvino", device="NPU.7")


@pytest.mark.parametrize(("backend", "fixed_batch"), [("onnxruntime", None), ("openvino", 3)])
def test_an_engine_that_is_set_to_one_batch_size_answers_any_count(backend, fixed_batch, classifier):
    _, engine = engines.choose_engine(backend, load_model(toy_path()), engines.Settings(1, batch_size=3))
    assert (engine.batch_size, engine.fixed_batch) == (3, fixed_batch)
    images = np.array([head(seed, size=160) for seed in range(5)])
    for count in (5, 3, 1):
        expected = classifier.run(images[-count:])["features"]
        assert engine.run(images[-count:])["features"] == pytest.approx(expected, abs=1e-3)


def test_openvino_keeps_compiled_models_when_asked(tmp_path):
    first, second = (Classifier(backend="openvino", cache_dir=tmp_path).predict(head()) for _ in range(2))
    assert first == second
    assert list(tmp_path.glob("*.blob"))


def test_auto_passes_over_an_engine_that_computes_wrongly(monkeypatch):
    from bt_runtime.engines.onnxruntime import OnnxRuntime

    honest = OnnxRuntime.run
    monkeypatch.setattr(OnnxRuntime, "run", lambda self, images: honest(self, np.minimum(images, 100)))
    assert Classifier().backend == "openvino"
    with pytest.raises(EngineError, match="self-test"):
        Classifier(backend="onnxruntime")


def test_the_self_test_notices_wrong_labels(shipped):
    test = GOOD.info.self_test
    with pytest.raises(EngineError, match="wrong labels"):
        selftest.check(shipped.engine, replace(test, probabilities=[row[::-1] for row in test.probabilities]))


def test_the_self_test_notices_lowered_precision():
    """Weights cut to bfloat16, as OpenVINO computes on some CPUs unless it is told not to."""
    model = load_model("edge-fp32")
    graph = onnx.load_from_string(model.data)
    for tensor in graph.graph.initializer:
        if len(tensor.dims) == 4:
            rounded = (numpy_helper.to_array(tensor).view(np.uint32) + 0x8000) & 0xFFFF0000
            tensor.CopyFrom(numpy_helper.from_array(rounded.view(np.float32), tensor.name))
    with pytest.raises(EngineError, match="self-test"):
        Classifier(stamped(graph, model.info))


def test_selftest_command():
    done = run("bt", "selftest")
    verdicts = [line.split()[0] for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert len(verdicts) == len(bt_models.shipped()) * len(engines.installed())
    assert verdicts.count("pass") >= 2 * len(bt_models.shipped())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 saturates")
def test_a_saturating_file_is_caught_and_ours_is_not(tmp_path, monkeypatch):
    """The same numbers in full-range weights, on OpenVINO held to the instructions of a CPU without VNNI."""
    graph = onnx.load_from_string(GOOD.data)
    tensors = {tensor.name: tensor for tensor in graph.graph.initializer}
    for node in graph.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in tensors and len(tensors[node.input[0]].dims) == 4:
            weights, scales = (numpy_helper.to_array(tensors[name]) for name in node.input[:2])
            doubled = (weights.astype(int) * 2).clip(-127, 127).astype(np.int8)
            for name, values in zip(node.input, (doubled, scales / 2), strict=False):
                tensors[name].CopyFrom(numpy_helper.from_array(values, name))
    path = put(tmp_path / "saturating.onnx", stamped(graph, GOOD.info).data)
    image = put(tmp_path / "a.png", b"")

    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert run("bt", "selftest", "edge", "--backend", "openvino").returncode == 0
    failed = run("bt", "selftest", path, "--backend", "openvino")
    assert (failed.returncode, failed.stdout[:4]) == (1, "FAIL")
    refused = run("bt", "predict", image, "--model", path, "--backend", "openvino")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "self-test" in refused.stderr
