"""The C library, built as its users build it, and once more under the sanitizers."""

import csv
import json
import os
import re
import shlex
import subprocess
import tarfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from benchmarks.firmware import Line, compare
from bt_export.cli.main import main
from bt_export.graph.firmware import as_raw_file, inputs_for
from bt_export.graph.firmware.answers import REASONS, STATUSES
from bt_runtime import Classifier, ModelError
from bt_runtime.cli.main import main as bt
from bt_runtime.model import firmware
from bt_runtime.phantom import head_volume
from bt_runtime.scans import RAS_TO_LPS
from tests.helpers import ROOT, deep, head, put
from tests.toy_model import toy_path

SOURCE = ROOT / "devices/c"
STRICT = "-Wall -Wextra -Wpedantic -Werror"
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
SANITIZERS += " -Wl,--disable-new-dtags"  # so that they load onnxruntime's libstdc++, and not the system's older one


def run(*command, status=0, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment["LSAN_OPTIONS"] = f"suppressions={ROOT}/tests/devices/leaks.supp:print_suppressions=0"
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=inherited | environment)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def ort():
    if not os.environ.get("BT_ORT"):
        assert not os.environ.get("CI"), "CI must build the C library"
        pytest.skip("set BT_ORT to a prefix that holds onnxruntime's headers and library")
    return os.environ["BT_ORT"]


@pytest.fixture(scope="module")
def program(ort, tmp_path_factory):
    output = tmp_path_factory.mktemp("c") / "classify"
    run("make", "-C", SOURCE, f"ORT={ort}", f"OUTPUT={output}")
    return output


def installed(ort, folder, *options):
    run("cmake", "-S", SOURCE, "-B", folder / "build", f"-DORT={ort}", "-DCMAKE_INSTALL_LIBDIR=lib", *options)
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def sanitized(ort, tmp_path_factory):
    return installed(ort, tmp_path_factory.mktemp("sanitized"), f"-DCMAKE_C_FLAGS={STRICT} {SANITIZERS}")


@pytest.fixture
def released(tmp_path):
    """A file for frames of 48 x 64, which release 0.1 made of tests/runtime/format-2.onnx."""
    with tarfile.open(ROOT / "tests/devices/frame-1.tar.xz") as archive:
        for member in archive:
            put(tmp_path / member.name, archive.extractfile(member).read())
    return tmp_path / "frame-1.onnx"


def test_a_cpp_program_finds_it_with_pkg_config_and_is_clean_under_the_sanitizers(sanitized, firmware_of, released):
    flags = run("pkg-config", "--cflags", "--libs", "bt_edge", PKG_CONFIG_PATH=str(sanitized / "lib/pkgconfig")).stdout
    options = shlex.split(f"-std=c++17 -pthread {STRICT} {SANITIZERS} {flags}")
    run("g++", ROOT / "tests/devices/embedder.cpp", *options, "-o", sanitized / "embedder")
    done = run(sanitized / "embedder", firmware_of(), released)
    assert done.stdout + done.stderr == ""


def test_the_guides_program_runs(sanitized, firmware_of, tmp_path, monkeypatch):
    code = re.search(r"```c\n(.*?)```", (ROOT / "docs/firmware.md").read_text(), re.DOTALL)[1]
    flags = run("pkg-config", "--cflags", "--libs", "bt_edge", PKG_CONFIG_PATH=str(sanitized / "lib/pkgconfig")).stdout
    monkeypatch.chdir(firmware_of().parent)
    options = shlex.split(f"{STRICT} {SANITIZERS} {flags}")
    run("cc", put(tmp_path / "main.c", code.encode()), *options, "-o", tmp_path / "main")
    assert run(tmp_path / "main").stdout == "rejected -\n"


def test_a_cpp_program_finds_the_static_library_with_cmake_and_its_memory_is_flat(ort, firmware_of, released, tmp_path):
    prefix = installed(ort, tmp_path / "prefix", "-DBUILD_SHARED_LIBS=OFF")
    project = f"""
        cmake_minimum_required(VERSION 3.16)
        project(embedder CXX)
        find_package(bt_edge 1 REQUIRED)
        add_executable(embedder {ROOT}/tests/devices/embedder.cpp)
        target_compile_features(embedder PRIVATE cxx_std_17)
        target_link_libraries(embedder PRIVATE bt_edge::bt_edge -pthread)
    """
    put(tmp_path / "CMakeLists.txt", project.encode())
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build/embedder", firmware_of(), released)

    symbols = [line.split()[-2:] for line in run("nm", prefix / "lib/libbt_edge.a").stdout.splitlines()[2:]]
    assert [name for kind, name in symbols if kind in "bBCdD" or name in ("exit", "abort", "stderr", "stdout")] == []
    assert all(name.startswith("bt_edge_") for kind, name in symbols if kind == "T")


def test_the_example_prints_pythons_answers_for_each_type(sanitized, firmware_of, classifier, tmp_path):
    voxels, affine = head_volume(1, 80, 8, lesion_mm=36)
    clear = deep(head_volume(1, 80, 8)[0])
    scans = [voxels, clear, clear[:, 4:, 9:].astype(np.int16) - 99, voxels[..., 12:13] / np.float32(3), voxels * 0]
    paths = [put(tmp_path / f"{n}", as_raw_file(inputs_for(one, RAS_TO_LPS @ affine))) for n, one in enumerate(scans)]
    done = run(sanitized / "build/classify", firmware_of(), *paths, f"{firmware_of()}.raw", toy_path(), status=2)
    *lines, generated = map(Line.parse, done.stdout.splitlines())
    results = [classifier.predict_volume(one, affine) for one in scans]
    assert [line.agrees(result) for line, result in zip(lines, results, strict=True)] == [True] * len(scans)
    assert (generated.fields["lesions"], "starts with its geometry" in done.stderr) == ("1", True)

    fields, lesion = lines[0].fields, results[0].lesions[0]
    assert lines[0].probabilities == pytest.approx(list(results[0].probabilities.values()), abs=1e-4)
    assert (fields["sequence"], int(fields["slice"])) == (results[0].sequence, lesion.slice_index)
    assert tuple(map(float, fields["centre_mm"].split(","))) == pytest.approx(lesion.centre_mm, abs=0.11)
    for name in ("probability", "volume_ml", "diameter_mm"):
        assert float(fields[name]) == pytest.approx(getattr(lesion, name), rel=0.005)


def test_the_header_names_the_graphs_numbers():
    header, source = ((SOURCE / name).read_text() for name in ("bt_edge.h", "bt_edge.c"))
    reasons = [(code.value.upper(), str(bit)) for bit, code in enumerate(REASONS)]
    assert re.findall(r"BT_EDGE_REASON_(\w+) = 1 << (\d+)", header) == reasons
    assert re.findall(r"BT_EDGE_STATUS_(\w+) = (\d)", header) == [(s.upper(), str(n)) for n, s in enumerate(STATUSES)]
    assert re.findall(r'"(\w+)"', source.partition("*bt_edge_status_name")[2]) == [*STATUSES, *REASONS]
    manual = (ROOT / "docs/c-library.md").read_text()
    assert [name for name in re.findall(r"(bt_edge_\w+)\(", header) if name not in manual] == []


def test_a_file_that_is_damaged_too_new_or_something_else_is_refused(sanitized, firmware_of, tmp_path):
    data = firmware_of().read_bytes()
    flipped = bytearray(data)
    flipped[len(data) // 2] ^= 1
    newer = onnx.load_from_string(data)
    next(one for one in newer.metadata_props if one.key == firmware.FIRMWARE_KEY).value = "2"
    for path, said in {
        put(tmp_path / "flipped", flipped): "its checksum is wrong",
        put(tmp_path / "short", data[:-20]): "is damaged",
        put(tmp_path / "empty", b""): "is empty",
        put(tmp_path / "newer", firmware.sealed(newer.SerializeToString())): "has firmware format 2",
        toy_path(): "bt-export firmware",
        tmp_path: "not a plain file",
        tmp_path / "absent": "No such file",
    }.items():
        assert said in run(sanitized / "build/classify", path, status=2).stderr
    with pytest.raises(ModelError, match="checksum is wrong"):
        Classifier(tmp_path / "flipped")


def test_wrong_arithmetic_fails_the_self_test(program, firmware_of, tmp_path):
    model = onnx.load(firmware_of())
    stored = next(one for one in model.metadata_props if one.key == "self_test")
    _, step, *features = stored.value.split()
    for factor, status in ((1, 0), (1.02, 2)):
        stored.value = " ".join(["0.01", step, *(str(factor * float(one)) for one in features)])
        done = run(program, put(tmp_path / "m", firmware.sealed(model.SerializeToString())), status=status)
    assert "the self-test failed" in done.stderr


def test_a_released_file_for_frames_gives_its_answer(sanitized, released):
    classify, frame = sanitized / "build/classify", Path(f"{released}.raw")
    line = Line.parse(run(classify, released, frame).stdout)
    assert line == ("ok", "notumor", pytest.approx([0.7176, 0.2824], abs=1e-5), set(), {})
    assert "not one frame" in run(classify, released, released, status=2).stderr
    frame.unlink()
    assert "frame-1.onnx.raw can't be opened" in run(classify, released, status=2).stderr


@pytest.fixture(scope="module")
def frames():
    found = [deep(head(seed, seed % 2 == 0, 512)) for seed in range(4)]
    if data := os.environ.get("BT_DATA"):
        with open(f"{data}/nickparvar.csv") as stream:
            paths = [row["path"] for row in csv.DictReader(stream) if row["fold"] == "1"][::12]
        found += [deep(image) for path in paths if (image := cv2.imread(f"{data}/{path}", 0)).shape == (512, 512)]
    noise = np.random.default_rng(0).integers(4096, size=(512, 512), dtype=np.uint16)
    return [*found, np.zeros((512, 512), np.uint16), noise]


@pytest.mark.parametrize(("model", "tolerance"), [("edge-fp32", 0.001), ("edge", 0.02)])
def test_a_file_for_frames_gives_pythons_answers(program, frames, tmp_path, model, tolerance):
    assert main(["firmware", model, "--matrix", "512x512", "--output", str(tmp_path / "m.onnx")]) == 0
    paths = [put(tmp_path / f"{number}.raw", frame.tobytes()) for number, frame in enumerate(frames)]
    lines = list(map(Line.parse, run(program, tmp_path / "m.onnx", *paths).stdout.splitlines()))
    results = list(Classifier(model, "onnxruntime").predict_many(frames))
    assert [line[:2] for line in lines] == [(one.status, one.label) for one in results]
    for line, result in zip(lines, results, strict=True):
        assert line.probabilities == pytest.approx(list((result.probabilities or {}).values()), abs=tolerance)

    paths[1].replace(tmp_path / "m.onnx.raw")
    assert "the self-test failed" in run(program, tmp_path / "m.onnx", status=2).stderr


@pytest.mark.parametrize(("model", "least_share"), [("edge-fp32", 1), ("edge", 0.99)])
def test_real_series_get_pythons_answers(program, tmp_path, model, least_share):
    if not os.environ.get("BT_SERIES"):
        pytest.skip("set BT_SERIES to the folder with series.csv")
    found = compare(model, program, Path(os.environ["BT_SERIES"], "series.csv"), "1", tmp_path)
    for path in found.paths:
        path.unlink()
    pairs = list(zip(found.lines, found.results, strict=True))
    assert len(pairs) > 100
    assert np.mean([line.agrees(result) for line, result in pairs]) >= least_share
    assert not any(line.clears_beyond(result) for line, result in pairs)


def test_bt_info_describes_a_firmware_file_and_no_other_command_takes_it(firmware_of, released, capsys):
    for path, kind, label in ((firmware_of(), "whole series", "tumor"), (released, "single frames", "notumor")):
        capsys.readouterr()
        assert bt(["info", str(path), "--format", "json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert (facts["kind"], label in facts["labels"]) == (f"firmware for {kind}", True)
        with pytest.raises(ModelError, match="is a firmware file, for the C library"):
            Classifier(path)


def test_export_refuses_a_frames_options_without_a_matrix_and_to_overwrite_its_model(tmp_path, capsys):
    model = put(tmp_path / "m.raw", toy_path().read_bytes())
    for options, said in (
        (["--dtype", "uint8", "--output", tmp_path / "other"], "need --matrix"),
        (["--output", model], "would be lost"),
        (["--output", tmp_path / "m"], "would be lost"),
    ):
        assert main(["firmware", str(model), *map(str, options)]) == 2
        assert said in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), model.read_bytes()) == ([model], toy_path().read_bytes())
