import sys
from itertools import islice

import numpy as np
import onnx
import pytest

from bt_export.errors import ExportError
from bt_export.graph import compose, finish
from bt_export.graph.export import export
from bt_export.graph.verify import run_exactly
from bt_export.heads.calibration import calibrated, choose_thresholds
from bt_export.heads.families import HEADS
from bt_export.heads.fitting import softmax_head, usable_heads
from bt_export.heads.lowering import Head, lower
from bt_export.quantise import gate, precision
from bt_export.quantise.equalise import equalised
from bt_export.quantise.rewrites import with_gathered_doubling, with_packed_stem
from bt_export.recipes.tables import Abstaining
from bt_runtime import Classifier
from bt_runtime.fit import fit
from bt_runtime.model import load_model
from tests.export.toys import CLASSES, toy
from tests.helpers import head, json_lines, put, run


def test_from_the_command_line_to_predictions(trained, classes_folder, tmp_path):
    done = run(
        "bt-export",
        "export",
        trained.folder,
        "--output",
        tmp_path / "m.onnx",
        "--head",
        "knn,softmax,svm",
        "--name",
        "mine",
    )
    assert done.returncode == 0, done.stderr
    info = load_model(tmp_path / "m.onnx").info
    assert info.scores["heads"][info.head] == max(info.scores["heads"].values())
    assert (info.classes, list(info.scores["heads"])) == (CLASSES, ["knn", "softmax", "svm"])
    assert info.name == "mine"
    assert str(tmp_path.parent).encode() not in (tmp_path / "m.onnx").read_bytes()
    done = run("bt", "predict", classes_folder / "light", "--model", tmp_path / "m.onnx", "--format", "jsonl")
    assert np.mean([row["label"] == "light" for row in json_lines(done.stdout)]) > 0.9


@pytest.mark.parametrize("name", ["softmax", "knn"])
def test_int8_on_unseen_images(trained, tmp_path, name):
    info = export(trained, tmp_path / "m.onnx", [name], "int8")
    record = info.scores["precision_gate"]
    assert set(record["engines"]) == {"onnxruntime", "openvino"}
    assert ("refitted" in record["accuracy_by_head"]) == (name == "knn")
    classifier, hits = Classifier(tmp_path / "m.onnx"), []
    for seed in range(100, 120):
        image, box = toy("light", seed)
        result = classifier.predict(image)
        peak = np.array(result.lesion.peak if result.lesion else (0, 0)) / 96
        hits.append(result.label == "light" and (box[:2] < peak).all() and (peak < box[2:]).all())
    assert np.mean(hits) >= 0.8


@pytest.mark.parametrize("part", ["body", "head"])
def test_a_graph_that_disagrees_is_not_written(trained, tmp_path, monkeypatch, part):
    def spoiled(model):
        tensor = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(0.7), tensor.name))
        return model

    if part == "body":
        monkeypatch.setattr("bt_export.graph.body.from_torch", lambda *given: spoiled(compose.from_torch(*given)))
    else:
        monkeypatch.setattr(finish, "lower", lambda *given: spoiled(lower(*given)))
    output = put(tmp_path / "m.onnx", b"the good one")
    with pytest.raises(ExportError, match="nothing was written"):
        export(trained, output)
    assert output.read_bytes() == b"the good one"


def test_heads_whose_library_is_missing(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    assert set(HEADS) - set(usable_heads(trained.plan.recipe, ["all"])) == {"xgboost", "stack"}
    with pytest.raises(ExportError, match=r"xgboost is not installed.*boosting"):
        usable_heads(trained.plan.recipe, ["stack"])


def test_an_output_that_is_no_model_is_kept(trained, tmp_path):
    done = run("bt-export", "export", trained.folder, "--output", put(tmp_path / "labels.csv", b"mine"))
    assert (done.returncode, (tmp_path / "labels.csv").read_bytes()) == (2, b"mine")


def test_an_unknown_head_or_run_is_named(trained, tmp_path):
    with pytest.raises(ExportError, match="no head 'nn'"):
        export(trained, tmp_path / "m.onnx", ["nn"])
    done = run("bt-export", "export", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("accuracy", "recall", "faults"), [(0.895, 0.79, 0), (0.894, 0.8, 1), (0.9, 0.789, 1), (0.95, 0.9, 0)]
)
def test_the_gates_limits(accuracy, recall, faults):
    found = {"engine": {"accuracy": accuracy, "recall": {"a": recall}}}
    assert len(gate.losses({"accuracy": 0.9, "recall": {"a": 0.8}}, found)) == faults


@pytest.fixture(scope="module")
def edge():
    model = load_model("edge-fp32")
    images = np.array([fit(head(seed), model.info.input_size)[0] for seed in range(4)])
    return onnx.load_from_string(model.data), images


def test_rewrites_for_int8_change_nothing_in_float(edge):
    graph, images = edge
    packed = with_packed_stem(graph, precision.convolutions(graph)[0])
    for rewritten in (packed, with_gathered_doubling(graph), equalised(graph, images[:2])):
        assert rewritten.graph.initializer != graph.graph.initializer
        assert run_exactly(rewritten, images)["features"] == pytest.approx(
            run_exactly(graph, images)["features"], abs=1e-3
        )


@pytest.mark.parametrize("name", ["fp16", "int8", "int8-symmetric"])
def test_only_the_convolutions_lose_precision(edge, name):
    graph = onnx.shape_inference.infer_shapes(precision.convert(edge[0], name, edge[1])).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    rounding = [
        n for n in graph.node if n.op_type == "QuantizeLinear" or types.get(n.output[0]) == onnx.TensorProto.FLOAT16
    ]
    after_pooling = set()
    for node in graph.node:
        if node.op_type in ("ReduceMean", "MatMul", "Softmax") or after_pooling.intersection(node.input):
            after_pooling.update(node.output)
    assert len(rounding) > 50
    assert not [node.name for node in rounding if node.output[0] in after_pooling]


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (4000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    fitted = calibrated(softmax_head(np.eye(3) * 2, np.zeros(3)), logits, np.eye(3, dtype=bool)[labels])
    assert isinstance(fitted, Head)
    assert fitted.temperature == pytest.approx(2, rel=0.1)


def test_thresholds_meet_their_aims():
    right = [[0.99, 0.01]] * 95 + [[0.02, 0.98]] * 95
    probabilities = np.array(right + [[0.8, 0.2]] * 5 + [[0.1, 0.9]] * 5)
    allowed = np.eye(2, dtype=bool)[[0] * 95 + [1] * 95 + [1] * 5 + [0] * 5]
    found = choose_thresholds(probabilities, np.ones(200), allowed, 1, Abstaining())
    assert found.confidence == pytest.approx(0.803, abs=0.004)
    assert found.background_confidence == pytest.approx(0.903, abs=0.004)
    assert choose_thresholds(probabilities, np.ones(200), allowed, None, Abstaining(min_ok_share=1)).confidence <= 0.8


def test_other_ranges_are_tried_before_any_layer_stays_in_float():
    images = np.arange(200, dtype=np.uint8)[:, None, None]
    attempts = list(islice(gate._attempts(onnx.ModelProto(), "int8", images), 9))
    assert [in_float for _, in_float in attempts] == [()] * 9
    assert len({drawn.tobytes() for drawn, _ in attempts}) == 9
