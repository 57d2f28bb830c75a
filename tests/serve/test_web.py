import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import bt_models
from bt_export.graph.verify import stamped
from bt_runtime.model import load_model
from tests.helpers import dicom_bytes, encoded, head, json_lines, mr_slice, put, stack, write_series
from tests.serve.peers import fetch, until


def form(files):
    part = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n%s\r\n'
    return b"".join(part % (name.encode(), data) for name, data in files.items()) + b"--edge--\r\n"


def test_uploads(serve, classifier, tmp_path):
    url = serve("--http-port", 0, "--max-upload-mb", 2).url + "/classify"
    scan = write_series(tmp_path / "scan", stack("..TTT....."))
    series = form({f"../{path.name}": path.read_bytes() for path in scan.iterdir()})
    zipped = Path(shutil.make_archive(tmp_path / "scan", "zip", scan)).read_bytes()
    multipart = {"Content_Type": "multipart/form-data; boundary=edge"}
    for data, headers, same in ((encoded(head()), {}, head()), (zipped, {}, scan), (series, multipart, scan)):
        status, body = fetch(url, data, **headers)
        assert (status, json.loads(body)["probabilities"]) == (
            200,
            pytest.approx(classifier.predict(same).probabilities),
        )
    status, body = fetch(url, form({"a.png": encoded(head()), "b.png": b"text"}), **multipart)
    assert (status, [one["status"] == "error" for one in json_lines(body)]) == (200, [False, True])
    empty_zip = b"PK\5\6" + bytes(18)
    assert [fetch(url, data)[0] for data in (b"", b"text", zipped[:5000], empty_zip, bytes(2_000_001))] == [422] * 4 + [
        413
    ]
    assert [fetch(url, data, **multipart)[0] for data in (form({}), series[:3000])] == [400, 400]
    assert [fetch(url, b"x", **one)[0] for one in ({"Origin": "null"}, {"Host": "box.invalid"})] == [403, 403]


def test_concurrent_requests_are_batched_and_never_mixed(serve, classifier):
    service, slices = serve("--http-port", 0), stack("T.T.T.T") * 12
    with ThreadPoolExecutor(16) as pool:  # all of one series, by their tags
        bodies = [dicom_bytes(mr_slice(pixels, index)) for index, pixels in enumerate(slices)]
        answers = [
            json.loads(body) for _, body in pool.map(lambda data: fetch(f"{service.url}/classify", data), bodies)
        ]
    assert [one["label"] for one in answers] == [one.label for one in classifier.predict_many(slices)]
    batches = dict(re.findall(r"bt_http_batch_size_(count|sum) (\S+)", fetch(f"{service.url}/metrics")[1].decode()))
    assert float(batches["count"]) < float(batches["sum"]) == len(slices)


def test_the_queue_is_bounded(serve):
    service = serve("--http-port", 0, "--queue-size", 1)
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2]))) as slow:
        slow.sendall(b"POST /classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nx")
        until(lambda: b"bt_http_queued 1.0" in fetch(f"{service.url}/metrics")[1])
        assert fetch(f"{service.url}/classify", b"x")[0] == 503
    until(lambda: fetch(f"{service.url}/classify", encoded(head()))[0] == 200)


def test_a_model_is_replaced_only_by_one_that_passes_its_self_test(serve, tmp_path):
    first, second = load_model("edge"), load_model("edge-fp32")
    service = serve("--http-port", 0, "--model", path := put(tmp_path / "m.onnx", first.data))
    test = replace(second.info.self_test, features=second.info.self_test.features[::-1])
    failing = stamped(onnx.load_from_string(second.data), replace(second.info, self_test=test))
    for data, said in ((second.data[:9999], "damaged"), (failing.data, "fails the model's self-test")):
        put(tmp_path / "new", data).replace(path)
        until(lambda said=said: said in service.log)
        assert (service.health()["checksum"], fetch(f"{service.url}/classify", encoded(head()))[0]) == (
            first.checksum,
            200,
        )
    shutil.copy(bt_models.shipped()["edge-fp32"], path)
    until(lambda: service.health()["checksum"] == second.checksum)
