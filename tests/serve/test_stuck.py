"""Senders and destinations that stall, abort or send too much."""

import io
import json
import signal
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydicom import uid
from pynetdicom import AE
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.sop_class import Verification

from bt_runtime.scans import limits
from tests.helpers import deep, dicom_bytes, encoded, head, mr_slice, put, write_datasets
from tests.serve.box import exam
from tests.serve.peers import fetch, node, tool, until
from tests.toy_model import toy_path


def associate(service, kind=uid.MRImageStorage):
    entity = AE()
    entity.add_requested_context(kind, uid.ExplicitVRLittleEndian)
    association = entity.associate("127.0.0.1", service.port)
    assert association.is_established
    return association


def said(service):
    return [(one.get("status"), one.get("label")) for one in service.exams() if not one["is_arriving"]]


def test_an_open_association_holds_its_exam_and_an_aborted_one_leaves_it_uncertain(serve, tmp_path):
    service = serve(*node(tmp_path / "spool", quiet=0.1))
    stalling = associate(service)
    for dataset in exam():
        stalling.send_c_store(dataset)
    service.store(write_datasets(tmp_path / "other", exam("B", 30, study="1.2.2")))
    assert until(lambda: said(service)) == [("ok", "meningioma")]
    stalling.abort()
    until(lambda: len(said(service)) == 2)
    assert (said(service)[1], "cut off" in service.exams()[1]["reason"]) == (("uncertain", "notumor"), True)
    service.store(write_datasets(tmp_path / "again", exam()))
    until(lambda: ("ok", "notumor") in said(service))
    assert "revision 2: ok notumor, from 1 series in 32 files" in until(
        lambda: "revision 2" in service.log and service.log
    )


def test_a_whole_exam_arrives_with_dcmtks_default_flags(serve, tmp_path):
    service, pixels = serve(*node(tmp_path / "spool")), deep(head(size=32))
    kinds = (uid.SecondaryCaptureImageStorage, uid.BasicTextSRStorage, uid.GrayscaleSoftcopyPresentationStateStorage)
    others = [mr_slice(pixels, 50 + number, SOPClassUID=kind) for number, kind in enumerate(kinds)]
    paths = sorted(write_datasets(tmp_path / "exam", others + exam()).iterdir())
    assert subprocess.run([tool("storescu"), "127.0.0.1", str(service.port), *paths]).returncode == 0
    for kind in (uid.SegmentationStorage, "1.3.12.2.1107.5.9.1"):  # DCMTK offers these only if it is told to
        association = associate(service, kind)
        assert association.send_c_store(mr_slice(pixels, SOPClassUID=kind)).Status == 0
        association.release()
    assert until(lambda: said(service)) == [("ok", "notumor")]
    assert (len(list(tmp_path.glob("spool/series/*/images/*"))), list(tmp_path.glob("spool/incoming/*"))) == (32, [])


@pytest.mark.parametrize("has_tls", [False, True])
def test_idle_connections_block_neither_dicom_nor_stopping(serve, tmp_path, has_tls):
    cert, key, secure = tmp_path / "cert.pem", tmp_path / "key.pem", []
    if has_tls:
        making = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=box", "-keyout", key, "-out", cert]
        subprocess.run([tool("openssl"), *making], check=True, capture_output=True)
        secure = ["--tls-cert", cert, "--tls-key", key]
    service = serve(*node(tmp_path / "spool", *secure))
    with ExitStack() as stack:
        for number in range(40):
            stack.enter_context(socket.create_connection(("127.0.0.1", service.port))).sendall(b"\1" * (number % 2))
        for _ in range(0 if has_tls else 33):
            stack.callback(associate(service, Verification).abort)
        scan = write_datasets(tmp_path / "scan", exam()[:1])
        assert "Success" in service.store(scan, options=["+tla", "+cf", cert] * has_tls).stdout
        service.process.send_signal(signal.SIGTERM)
        assert service.process.wait(20) == 0


def test_slow_uploads_give_way(serve):
    service = serve("--http-port", 0, "--queue-size", 2)
    with ExitStack() as stack:
        for _ in range(2):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2]))))
            slow.sendall(b"POST /classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nx")
        until(lambda: b"bt_http_queued 2.0" in fetch(f"{service.url}/metrics")[1])
        until(lambda: fetch(f"{service.url}/classify", encoded(head()))[0] == 200, seconds=20)  # before they time out
        assert b'bt_http_request_seconds_count{code="408"} 1.0' in fetch(f"{service.url}/metrics")[1]


def test_an_instance_over_the_limit_is_refused_without_being_held_in_memory(serve, tmp_path):
    service, path = serve(*node(tmp_path / "spool")), tmp_path / "large.dcm"
    data, size = dicom_bytes(mr_slice(deep(head(size=16)))), limits.MAX_FILE_BYTES + 2**20
    with path.open("wb") as stream:
        stream.write(data[: -4 - 512] + size.to_bytes(4, "little"))
        stream.truncate(stream.tell() + size)
    assert "CannotUnderstand" in service.store(path, options=["-pdu", 131072]).stdout
    with open(f"/proc/{service.process.pid}/status") as status:
        peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert 1024 * peak_kb < size
    until(lambda: not list(tmp_path.glob("spool/incoming/*")))


def test_a_report_that_makes_the_pacs_abort_holds_up_no_other(serve, pacs, tmp_path):
    archive = pacs(aborts=lambda dataset: dataset.PatientID == "A" and dataset.Modality == "SR")
    service = serve(*node(tmp_path / "spool", "--send-to", archive.address))
    service.store(write_datasets(tmp_path / "a", exam()))
    until(lambda: archive.offered)
    service.store(write_datasets(tmp_path / "b", exam("B", 30, study="1.2.2")))
    until(lambda: [one["delivery"] for one in service.exams()] == ["delivered", "waiting"])
    assert ([one.PatientID for one in archive.reports()], service.health()["unsent"]) == (["B"], 1)


def test_the_webhook_gets_each_finding_and_is_tried_again(serve, tmp_path):
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(503 if len(posts) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        service = serve(*node(tmp_path / "spool", "--webhook", f"http://127.0.0.1:{server.server_port}/in?a=1"))
        exams = exam() + exam("secret", 30, study="1.2.2", AccessionNumber="A17")
        service.store(write_datasets(tmp_path / "exams", exams))
        until(lambda: [one["delivery"] for one in service.exams()] == ["delivered", "none"])
        server.shutdown()
    (first, (path, body)), message = posts, json.loads(posts[1][1])
    assert (first, path, b"ecret" in body) == (posts[1], "/in?a=1", False)
    assert (message["accession_number"], message["label"], message["volume_ml"] > 10) == ("A17", "meningioma", True)


def test_health_fails_without_the_watched_folder_or_with_a_bad_model_file(serve, tmp_path):
    share, model = tmp_path / "share", put(tmp_path / "m.onnx", toy_path().read_bytes())
    share.mkdir()
    service = serve(*node(tmp_path / "spool", "--watch", share, "--model", model))
    assert service.health()["status"] == "ok"
    share.rmdir()
    model.write_bytes(b"no model")
    until(lambda: len(service.health()["faults"]) == 2)
    assert fetch(f"{service.url}/healthz")[0] == 503
    share.mkdir()
    model.write_bytes(toy_path().read_bytes())
    until(lambda: service.health()["status"] == "ok")


def test_neither_a_huge_pdu_nor_an_endless_command_is_held_in_memory(serve, tmp_path):
    service = serve(*node(tmp_path / "spool"))
    with socket.create_connection(("127.0.0.1", service.port), timeout=20) as caller:
        caller.sendall(struct.pack(">BBL", 1, 0, 2**31))
        assert caller.recv(1) == b""
    association = associate(service)
    fragment = struct.pack(">BBLLBB", 4, 0, 2**19 + 6, 2**19 + 2, 1, 1) + bytes(2**19)  # of a command; never the last
    sending = association.dul.socket.socket.dup()
    with sending, pytest.raises(OSError):
        for _ in range(200):
            sending.sendall(fragment)
    until(lambda: "a PDU of 2147483648 bytes" in service.log and "its message is over the limit" in service.log)
    assert "Success" in service.store(write_datasets(tmp_path / "scan", exam()[:1])).stdout


def test_an_exam_is_uncertain_until_an_image_that_was_lost_just_after_it_has_come(serve, tmp_path):
    """As on a full disk, the next association ends before the node can tell whose its first image is."""
    service, lost = serve(*node(tmp_path / "spool", quiet=1)), exam("B", study="1.2.2")[0]
    holding, failing = associate(service), associate(service)
    for dataset in exam():
        holding.send_c_store(dataset)
    request = C_STORE()
    request.MessageID, request.AffectedSOPClassUID, request.AffectedSOPInstanceUID = 1, lost.SOPClassUID, "1.7"
    request.DataSet, message = io.BytesIO(bytes(100)), C_STORE_RQ()
    message.primitive_to_message(request)
    failing.dul.send_pdu(next(message.encode_msg(failing.accepted_contexts[0].context_id, 16384)))
    until(lambda: list(tmp_path.glob("spool/incoming/*")))
    failing.abort()
    holding.release()
    assert until(lambda: said(service)) == [("uncertain", "notumor")]
    lost.SOPInstanceUID = lost.file_meta.MediaStorageSOPInstanceUID = "1.7"
    service.store(write_datasets(tmp_path / "again", [lost]))
    until(lambda: ("ok", "notumor") in said(service))
