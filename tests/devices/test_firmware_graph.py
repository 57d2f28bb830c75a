"""The firmware's graph repeats the runtime's preparation and decisions. These tests hold the two equal."""

import base64
from dataclasses import replace
from functools import cache

import cv2
import nibabel
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from bt_export.graph.firmware import inputs_for, whole
from bt_export.graph.firmware.answers import REASONS, STATUSES, Seen, labels
from bt_export.graph.firmware.coverage import why_not_whole
from bt_export.graph.firmware.lesions import MainLesion, main_lesion
from bt_export.graph.firmware.runs import strongest_run
from bt_export.graph.firmware.slabs import into_slabs
from bt_export.graph.firmware.slicing import FAULTS, cut, place
from bt_export.graph.firmware.tracing import traced
from bt_export.graph.firmware.voxels import Voxels
from bt_export.graph.firmware.window import fit_slice, survey_places
from bt_runtime import Classifier, ReasonCode
from bt_runtime.decision import coverage, lesions, runs
from bt_runtime.fit import fit
from bt_runtime.model import SeriesRule, SeriesThresholds, load_model, metadata_for
from bt_runtime.model.earlier import unforgotten
from bt_runtime.phantom import head_volume
from bt_runtime.preprocess import prepare, window
from bt_runtime.scans import RAS_TO_LPS, placed_volume
from tests.helpers import as_datasets, deep, head, write_datasets
from tests.toy_model import toy_path


def runner(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )
    names = [one.name for one in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def slabs_of(inputs):
    placed = place(inputs["orientation"], inputs["pixel_spacing_mm"], inputs["positions_mm"])
    return into_slabs(cut(Voxels(inputs), placed))


@cache
def phantom(lesion_mm=0, step_mm=8, size=96):
    """With an affine to DICOM's frame."""
    voxels, affine = head_volume(1, size, step_mm, lesion_mm)
    return deep(voxels), RAS_TO_LPS @ affine


def restored(voxels, affine, seed):
    """The same head with its axes in another order and direction, and a little tilted."""
    rng = np.random.default_rng(seed)
    turn = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    image = nibabel.Nifti1Image(voxels, affine).as_reoriented(turn)
    tilt = np.eye(4)
    tilt[:3, :3] = cv2.Rodrigues(rng.normal(0, 0.1, 3))[0]
    return np.asarray(image.dataobj), tilt @ image.affine


def across(axis, step=3):
    """A head in thick sagittal or coronal slices."""
    voxels, affine = phantom(step_mm=2)
    steps = np.where(np.arange(3) == axis, step, 1)
    return voxels[:: steps[0], :: steps[1]], affine * [*steps, 1]


def changed(where, value, scan=None):
    voxels, affine = scan or phantom()
    voxels = voxels.astype(np.result_type(voxels, np.float32) if isinstance(value, float) else voxels.dtype)
    voxels[where] = value
    return voxels, affine


def part(where, scan=None):
    voxels, affine = scan or phantom()
    return voxels[where], affine


@pytest.fixture(scope="module")
def answer_of(firmware_of):
    return cache(lambda model=None: runner(firmware_of(model)))


def codes_in(found):
    return {code for bit, code in enumerate(REASONS) if found["reasons"] >> bit & 1}


def assert_equal(found, result, info):
    label, sequence = (
        names[found[key]] if found[key] >= 0 else None
        for key, names in (("label", labels(info)), ("sequence", info.sequences))
    )
    assert (STATUSES[found["status"]], label, sequence) == (result.status, result.label, result.sequence)
    assert codes_in(found) == set(result.reason_codes)
    expected = list(result.probabilities.values()) if label else [np.nan] * len(info.classes)
    assert found["probabilities"] == pytest.approx(expected, abs=1e-4, nan_ok=True)
    assert_same_lesion(found, result.lesions or ())


def assert_same_lesion(found, expected):
    assert found["lesion_count"] == len(expected)
    for name, error in {"probability": 2e-4, "volume_ml": 0.02, "diameter_mm": 0.11, "centre_mm": 0.11}.items():
        value = getattr(expected[0], name) if expected else None
        if value is None:
            assert np.isnan(found[f"lesion_{name}"]).all()
        else:
            assert found[f"lesion_{name}"] == pytest.approx(value, abs=error), name


@pytest.mark.parametrize(
    ("shape", "aspect"), [((256, 256), 1), ((192, 320), 1.6), ((320, 200), 0.7), ((64, 48), 1), ((1024, 900), 1)]
)
def test_the_graphs_fit_is_the_hosts(shape, aspect):
    rng = np.random.default_rng(0)
    plain = cv2.resize(deep(head()), shape[::-1])
    spiked = plain.copy()
    spiked.flat[rng.integers(plain.size, size=5)] = 65535
    outputs = {"image": (np.uint8, [160, 160]), "is_shown": (bool, [])}
    fitted = runner(
        traced(
            lambda given: dict(zip(outputs, fit_slice(given["frame"], 160, float(aspect)), strict=True)),
            {"frame": (np.float32, shape)},
            outputs,
        )
    )
    shifted = np.roll(plain, shape[1] // 9, 1)
    for frame in (plain, spiked, plain.astype(np.int16) - 1000, shifted, plain / np.float32(999)):
        found = fitted({"frame": frame.astype(np.float32)})
        error = abs(found["image"].astype(int) - fit(frame, 160, aspect)[0])
        assert (error.max() <= 1, error.mean() < 0.002, bool(found["is_shown"])) == (True, True, True)
    assert not fitted({"frame": np.zeros(shape, np.float32)})["is_shown"]


def test_the_survey_takes_the_same_pixels_of_any_matrix():
    signatures = {"count": (np.int64, [])}, {"places": (np.int64, [window.SURVEY_SIDE])}
    places = runner(traced(lambda given: {"places": survey_places(given["count"])}, *signatures))
    for count in range(16, 2049):
        expected = window.survey(np.arange(count, dtype=np.uint16)[None])[0]
        assert (places({"count": np.array(count)})["places"] == expected).all(), count


def test_any_matrix_type_and_orientation_gives_the_runtimes_slabs(classifier):
    outputs = {"images": (np.uint8, ["parts", 160, 160]), "is_shown": (bool, ["parts"])}
    images_of = runner(
        traced(
            lambda given: dict(zip(outputs, whole.images_of(classifier.info, slabs_of(given)), strict=True)),
            whole.INPUTS,
            outputs,
        )
    )
    thin, thick = phantom(30, step_mm=2), phantom(30)
    scans = [
        thin,
        (thick[0].astype(np.int16) - 900, thick[1]),
        ((thick[0] // 16).astype(np.uint8), thick[1]),
        changed(np.s_[40:44, 50], np.nan, (thin[0] / np.float32(7), thin[1])),
        part(np.s_[:, :, 30:45], thin),  # a slab, which is not cut again
        part(np.s_[:, :, 11:12], thick),
        (thick[0][:, ::2], thick[1] * [1, 2, 1, 1]),
        (np.repeat(np.repeat(thick[0][..., 8:11], 9, 0), 8, 1), thick[1] / [9, 8, 1, 1]),
        across(0),
        across(1),
    ]
    for seed, scan in enumerate(scans * 2):
        voxels, affine = restored(*scan, seed)
        found, prepared = images_of(inputs_for(voxels, affine)), prepare(placed_volume(voxels, affine), classifier.info)
        expected = [prepared.image(number, 160) for number in range(len(prepared.parts))]
        assert found["is_shown"].tolist() == [one is not None for one in expected], seed
        error = abs(found["images"][found["is_shown"]].astype(int) - [one[0] for one in expected if one])
        assert (error.max() <= 1, error.mean() < 0.002) == (True, True), seed


NOISE = np.random.default_rng(0).integers(3000, size=(96, 96, 20), dtype=np.uint16)
# Each with a reason that the toy gives for it, so that no case silently stops testing its rule.
CASES = {
    "clear": (phantom, None),
    "tumour": (lambda: phantom(36), None),
    "thin": (lambda: phantom(30, step_mm=2), None),
    "sagittal": (lambda: across(0), None),
    "coronal": (lambda: across(1), None),
    "lone": (lambda: part(np.s_[:, :, 12:13], phantom(36)), None),
    "short": (lambda: part(np.s_[:, :, 8:]), "short_extent"),
    "sparse": (lambda: phantom(step_mm=9), "unseen_stretch"),
    "no top": (lambda: part(np.s_[:, :, :16]), "cut_off"),
    "no bottom": (lambda: part(np.s_[:, :, 6:]), "cut_off"),
    "no side": (lambda: part(np.s_[32:]), "cut_off"),
    "no back": (lambda: part(np.s_[:, :66]), "cut_off"),
    "blank slice": (lambda: changed(np.s_[:, :, 10], 0), "unseen_stretch"),
    "blank rows": (lambda: changed(np.s_[:, 46:49], 0), "unseen_stretch"),
    "mostly noise": (lambda: changed(np.s_[:, :, :14], NOISE[..., :14]), "little_brain"),
    "nearly all noise": (lambda: changed(np.s_[:, :, :17], NOISE[..., :17]), "not_brain"),
    "noise": (lambda: (NOISE, phantom()[1]), "not_brain"),
    "blank": (lambda: changed(np.s_[:], 7), "blank"),
    "tiny": (lambda: part(np.s_[:15]), "too_small"),
    "dark": (lambda: changed(np.s_[32:64, 32:64], phantom()[0][32:64, 32:64] // 2), "sequence_cannot_clear"),
    "small lesion": (lambda: changed(np.s_[40:46, 40:46, 10], 3600, phantom(step_mm=3)), "low_confidence"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_answers_as_the_runtime_does(case, answer_of, classifier):
    make, code = CASES[case]
    voxels, affine = restored(*make(), list(CASES).index(case))
    result = classifier.predict_volume(voxels, RAS_TO_LPS @ affine)
    assert code in result.reason_codes if code else result.status == "ok", result
    assert_equal(answer_of()(inputs_for(voxels, affine)), result, classifier.info)


@pytest.mark.parametrize("case", ["clear", "tumour", "short", "nearly all noise", "blank"])
def test_a_model_without_a_series_part_goes_by_the_same_rule(case, answer_of, slice_classifier):
    voxels, affine = CASES[case][0]()
    found = answer_of(toy_path(by_series=False))(inputs_for(voxels, affine))
    assert_equal(found, slice_classifier.predict_volume(voxels, RAS_TO_LPS @ affine), slice_classifier.info)


@pytest.mark.parametrize("lesion_mm", [0, 36])
def test_shuffled_slices_with_a_gap_are_answered_as_their_dicom_files_are(lesion_mm, answer_of, classifier, tmp_path):
    voxels, affine = phantom(lesion_mm)
    kept = np.random.default_rng(0).permutation([index for index in range(20) if index not in (5, 6)])
    datasets = as_datasets(nibabel.Nifti1Image(voxels, RAS_TO_LPS @ affine))
    result = classifier.predict(write_datasets(tmp_path, [datasets[index] for index in kept]))
    inputs = inputs_for(voxels[..., kept], affine) | {"positions_mm": inputs_for(voxels, affine)["positions_mm"][kept]}
    found = answer_of()(inputs)
    assert "incomplete" in result.reason_codes
    assert_equal(found, result, classifier.info)
    if lesion_mm:
        assert kept[found["lesion_slice"]] == sorted(kept)[result.lesions[0].slice_index]


def test_in_a_series_that_is_cut_again_the_lesions_slice_is_the_callers(answer_of):
    voxels, affine = phantom(30, step_mm=2)
    voxels, affine = voxels.transpose(1, 2, 0), affine[:, [1, 2, 0, 3]]
    found = answer_of()(inputs_for(voxels, affine))
    assert found["lesion_slice"] == (voxels == 3200).sum(axis=(0, 1)).argmax()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"orientation": [1, 0, np.nan, 0, 1, 0]}, "not finite"),
        ({"positions_mm": np.full((20, 3), np.inf)}, "not finite"),
        ({"orientation": [0] * 6}, "spans no plane"),
        ({"pixel_spacing_mm": [0, 0]}, "spacing is implausible"),
        ({"pixel_spacing_mm": [0.1, 3]}, "spacing is implausible"),
        ({"positions_mm": np.arange(60).reshape(20, 3) // 6}, "at one place"),
        ({"positions_mm": np.arange(57).reshape(19, 3)}, "count of positions"),
    ],
)
def test_a_faulty_geometry_is_named(change, said, answer_of):
    found = answer_of()(inputs_for(*phantom()) | {name: np.array(value, float) for name, value in change.items()})
    assert (STATUSES[found["status"]], found["label"], said in FAULTS[found["fault"]]) == ("error", -1, True)


def toy_with(path, edit=lambda graph, series: None, **changes):
    """`edit` may change the graphs of the slice part and of the series part."""
    toy = load_model(toy_path())
    model, info = onnx.load_from_string(toy.data), replace(toy.info, **changes)
    if info.series_part:
        series = onnx.load_from_string(base64.b64decode(info.series_part.graph_base64))
        edit(model.graph, series.graph)
        packed = base64.b64encode(series.SerializeToString()).decode()
        info = replace(info, series_part=replace(info.series_part, graph_base64=packed))
    helper.set_model_props(model, metadata_for(info, model.graph.SerializeToString()))
    onnx.save(model, path)
    return Classifier(path, "onnxruntime")


def test_a_series_that_python_only_just_clears_is_left_in_doubt(answer_of, classifier, tmp_path):
    voxels, affine = phantom()
    reached = classifier.predict_volume(voxels, RAS_TO_LPS @ affine).confidence
    thresholds = dict.fromkeys(classifier.info.sequences, SeriesThresholds(0.8, reached - 1e-5, None))
    strict = toy_with(tmp_path / "m.onnx", series_part=replace(classifier.info.series_part, thresholds=thresholds))
    assert strict.predict_volume(voxels, RAS_TO_LPS @ affine).status == "ok"
    found = answer_of(tmp_path / "m.onnx")(inputs_for(voxels, affine))
    assert (STATUSES[found["status"]], codes_in(found)) == ("uncertain", {"low_confidence"})


def test_the_series_part_gets_any_output_by_name_and_cannot_clear_strong_evidence(answer_of, tmp_path):
    def blinded(graph, series):
        """Its mask is now a new output of four axes, which is too faint to count."""
        graph.initializer.append(helper.make_tensor("fade", onnx.TensorProto.FLOAT, [], [0.1]))
        graph.node.append(helper.make_node("Mul", ["cell_map", "fade"], ["faint"]))
        faint = helper.make_tensor_value_info("faint", onnx.TensorProto.FLOAT, ["batch", 1, 40, 40])
        graph.output.append(faint)
        series.input[0].CopyFrom(faint)
        next(node for node in series.node if node.op_type == "Round").input[0] = "faint"

    blind, (voxels, affine) = toy_with(tmp_path / "m.onnx", blinded), phantom(36)
    result = blind.predict_volume(voxels, RAS_TO_LPS @ affine)
    assert (result.label, result.reason_codes) == ("notumor", (ReasonCode.TUMOUR_EVIDENCE,))
    assert_equal(answer_of(tmp_path / "m.onnx")(inputs_for(voxels, affine)), result, blind.info)


def test_a_model_that_gives_no_numbers_is_an_error(answer_of, tmp_path):
    def spoiled(graph, series):
        most = next(one for one in graph.initializer if one.name == "most")
        most.CopyFrom(helper.make_tensor("most", onnx.TensorProto.FLOAT, [], [np.nan]))

    broken, (voxels, affine) = toy_with(tmp_path / "m.onnx", spoiled), phantom()
    result = broken.predict_volume(voxels, RAS_TO_LPS @ affine)
    assert result.reason_codes == (ReasonCode.MODEL_FAILURE,)
    assert_equal(answer_of(tmp_path / "m.onnx")(inputs_for(voxels, affine)), result, broken.info)


def test_the_graph_knows_every_reason_that_voxels_can_give():
    of_files_and_studies = {"no_scans", "not_mr", "not_head", "not_anatomical", "single_slice", "series_disagree"}
    assert set(ReasonCode) - set(REASONS) == {*of_files_and_studies, "unknown_extent"}  # it requires a geometry


def test_a_model_without_a_background_averages_its_slices_and_a_leak_leaves_doubt(answer_of, tmp_path):
    facts = {"background": None, "series_part": None, "preparation": "slice", "sequences": ()}
    plain = toy_with(tmp_path / "m.onnx", provenance={"split": "publisher"}, **facts)
    for voxels, affine in (phantom(36), CASES["lone"][0]()):
        found = answer_of(tmp_path / "m.onnx")(inputs_for(voxels, affine))
        assert_equal(found, plain.predict_volume(voxels, RAS_TO_LPS @ affine), plain.info)
        assert "leaking_split" in codes_in(found)


def test_coverage_is_judged_as_by_the_runtime_in_every_plane(classifier):
    judge = runner(
        traced(
            lambda given: {"reasons": why_not_whole(slabs_of(given), given["is_judged"])},
            {**whole.INPUTS, "is_judged": (bool, ["judged"])},
            {"reasons": (np.int64, [])},
        )
    )
    outcomes = set()
    for seed in range(90):
        rng = np.random.default_rng(seed)
        scan = [phantom(step_mm=5), across(0), across(1)][seed % 3]
        axis = rng.integers(3)
        start, stop = (rng.uniform([0, 0.6], [0.4, 1]) * scan[0].shape[axis]).astype(int)
        before, harm = (slice(None),) * axis, seed // 3 % 5
        if harm < 2:
            scan = part((*before, slice(start, None) if harm else slice(stop)), scan)
        elif harm == 2:
            scan = changed((*before, slice(start, start + 2)), 0, scan)
        voxels, affine = restored(*scan, seed)
        slabs = prepare(placed_volume(voxels, affine), classifier.info).slabs
        is_judged = rng.random(len(slabs.stack.slices)) > (0.06 if harm == 3 else 0)
        expected = frozenset(one.code for one in coverage.why_not_whole(slabs, is_judged))
        assert codes_in(judge(inputs_for(voxels, affine) | {"is_judged": is_judged})) == expected, seed
        outcomes.add((slabs.stack.plane, expected))
    for plane in ("axial", "coronal", "sagittal"):
        assert {(plane, frozenset(codes)) for codes in ([], ["cut_off"], ["unseen_stretch"])} <= outcomes


def test_tangled_maps_give_the_runtimes_main_lesion(classifier):
    info = replace(classifier.info, sequences=("t1", "t1c"))

    def graph(given):
        seen = Seen({name: given[name] for name in ("tumour_map", "core_map", "probabilities")}, given["is_judged"])
        return main_lesion(info, slabs_of(given), seen, given["sequence"])._asdict()

    inputs = dict.fromkeys(("tumour_map", "core_map"), (np.float32, ["parts", 40, 40]))
    inputs |= {"probabilities": (np.float32, ["parts", 4]), "is_judged": (bool, ["parts"]), "sequence": (np.int64, [])}
    outputs = {name: (np.float64, [3] if name == "lesion_centre_mm" else []) for name in MainLesion._fields}
    measured, kinds = runner(traced(graph, whole.INPUTS | inputs, outputs)), set()
    for seed in range(16):
        rng, has_contrast = np.random.default_rng(seed), seed % 2
        voxels, affine = restored(*part(np.s_[:, :, 30:43], phantom(step_mm=2)), seed)
        prepared = prepare(placed_volume(voxels, affine), info)
        count, cells = len(prepared.parts), rng.integers(4, 14)
        noise = [cv2.resize(one, (40, 40)) for one in rng.standard_normal((2 * count, cells, cells), np.float32)]
        maps = (1 / (1 + np.exp(-3 * (np.array(noise) - np.float32(rng.uniform(0, 2.5)))))).reshape(2, count, 40, 40)
        maps[1] *= 0.75 if seed % 4 == 3 else 1  # a core that is in doubt
        is_judged = np.arange(count) != rng.integers(count)

        tumour, core = (lesions.blended(one, is_judged, prepared.slabs.step_mm) for one in maps)
        outline = lesions.outline_of(tumour, core if has_contrast else None, info.mask_level, prepared.slabs.crop)
        given = *maps, np.zeros((count, 4), np.float32), is_judged, np.array(has_contrast)
        found = measured(inputs_for(voxels, affine) | dict(zip(inputs, given, strict=True)))
        assert_same_lesion(found, lesions.measure(outline, prepared))
        kinds.add((has_contrast, outline.is_core, outline.level < info.mask_level))
    assert {(0, False, False), (0, False, True), (1, True, False), (1, False, False)} <= kinds


@pytest.mark.parametrize("rule", [SeriesRule(2, 0), SeriesRule(1, 3), SeriesRule(3, 12)])
def test_the_strongest_run_is_the_runtimes(rule):
    inputs = {"tumour": (np.float64, ["n"]), "positions_mm": (np.float64, ["n"]), "step_mm": (np.float64, [])}
    outputs = {"strength": (np.float64, []), "members": (np.int64, ["members"])}
    run = runner(traced(lambda given: strongest_run(**given, rule=rule)._asdict(), inputs, outputs))
    rng = np.random.default_rng(0)
    for _ in range(100):
        count, step_mm = rng.integers(1, 15), rng.choice([1.0, 3.0, 5.5, 9.0])
        given = rng.random(count).round(1), rng.choice([1, 1, 1, 2, 5], count).cumsum() * step_mm, np.array(step_mm)
        found, expected = run(dict(zip(inputs, given, strict=True))), runs.strongest_run(*given[:2], step_mm, rule)
        assert (found["strength"], found["members"].tolist()) == (expected.strength, expected.members.tolist())


def test_an_adapted_model_falls_back_on_the_runtimes_earlier_outline(classifier):
    info, maps = classifier.info, {"tumour_map": ["parts", 40, 40], "earlier_tumour_map": ["parts", 2, 40, 40]}

    def graph(given):
        seen = Seen({name: given[name] for name in (*maps, "probabilities")}, given["is_judged"])
        return main_lesion(info, slabs_of(given), seen, given["is_judged"].argmax())._asdict()

    inputs = {name: (np.float32, shape) for name, shape in maps.items()}
    inputs |= {"probabilities": (np.float32, ["parts", 4]), "is_judged": (bool, ["parts"])}
    outputs = {name: (np.float64, [3] if name == "lesion_centre_mm" else []) for name in MainLesion._fields}
    measured = runner(traced(graph, whole.INPUTS | inputs, outputs))
    prepared = prepare(placed_volume(*phantom()), info)
    is_judged = np.ones(len(prepared.parts), bool)
    for starts, wanted in (((5, 7, 9), 2), ((5, 7, 25), 1), ((5, 25, 26), 0), ((5, 25, 6), 2)):
        rounds = np.zeros((len(is_judged), 3, 40, 40), np.float32)
        for number, start in enumerate(starts):
            rounds[5:9, number, 15:23, start : start + 8] = 0.9
        given = {"tumour_map": rounds[:, 2], "earlier_tumour_map": rounds[:, :2]}
        chosen = unforgotten(given, info.mask_level)["tumour_map"]
        assert np.array_equal(chosen, rounds[:, wanted])
        steadied = lesions.blended(chosen, is_judged, prepared.slabs.step_mm)
        outline = lesions.outline_of(steadied, None, info.mask_level, prepared.slabs.crop)
        given |= {"probabilities": np.zeros((len(rounds), 4), np.float32), "is_judged": is_judged}
        assert_same_lesion(measured(inputs_for(*phantom()) | given), lesions.measure(outline, prepared))
