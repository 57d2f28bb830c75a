import json
import os
import random
import re
import shutil
import signal
import ssl
import subprocess
import tarfile
import time
from pathlib import Path

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE

from bt_runtime.errors import BtError
from bt_runtime.scans import find_files
from bt_runtime.serve.config import Config
from bt_runtime.serve.intake import other_arrival
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.worker import MAX_ATTEMPTS, Worker
from tests.helpers import (
    ROOT,
    SERIES_UID,
    as_datasets,
    deep,
    dicom_bytes,
    encoded,
    head,
    mr_slice,
    put,
    run,
    stack,
    whole_head,
    write_datasets,
    write_series,
)
from tests.runtime.test_dicom import compress
from tests.serve.peers import fetch, free_port, is_open, node, records, tool, until


def test_the_manuals_way_from_storescu_into_orthanc(serve, background, tmp_path):
    """With the manual's own two configuration files, on free ports."""
    page = (ROOT / "docs/edge-box.md").read_text()
    ports = {"4242": free_port(), "8042": free_port(), "11112": free_port(), "8080": free_port()}
    for name, language in (("orthanc.json", "json"), ("box.toml", "toml")):
        text = re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]
        text = re.sub("|".join(ports), lambda match: str(ports[match[0]]), text)
        put(tmp_path / name, text.replace('"spool"', json.dumps(str(tmp_path / "spool"))).encode())
    background(tool("Orthanc"), "orthanc.json", cwd=tmp_path)
    service = serve("--config", tmp_path / "box.toml", "--quiet-seconds", 1)
    real = Path(os.environ.get("BT_DATA", "none"), "dicom/schwannoma")
    series = real if real.is_dir() else write_series(tmp_path / "scan", stack())
    assert subprocess.run([tool("echoscu"), "127.0.0.1", str(service.port)]).returncode == 0
    assert service.store(series).returncode == 0

    def orthanc(path):
        return fetch(f"http://127.0.0.1:{ports['8042']}/{path}")[1]

    until(lambda: is_open(ports["8042"]) and len(json.loads(orthanc("instances"))) == 4)
    files = [put(tmp_path / f"{one}.dcm", orthanc(f"instances/{one}/file")) for one in json.loads(orthanc("instances"))]
    source, found = pydicom.dcmread(min(series.iterdir())), list(map(pydicom.dcmread, files))
    assert sorted(one.Modality for one in found) == ["OT", "OT", "OT", "SR"]
    assert {(one.StudyInstanceUID, one.PatientID) for one in found} == {(source.StudyInstanceUID, source.PatientID)}
    for path in files:
        assert "Error" not in subprocess.run([tool("dciodvfy"), path], capture_output=True, text=True).stderr

    assert service.store(*files).returncode == 0  # routed back
    assert len(list((tmp_path / "spool/series").iterdir())) == 1
    assert b'bt_instances_total{outcome="ours"} 4.0' in fetch(f"{service.url}/metrics")[1]
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "spool", *(tmp_path / "spool").rglob("*"))} == {0}
    service.process.send_signal(signal.SIGTERM)
    assert service.process.wait(20) == 0


def test_a_mask_reaches_a_pacs_that_takes_only_implicit_vr(serve, background, tmp_path):
    (tmp_path / "pacs").mkdir()
    background(tool("storescp"), "+xi", "-od", tmp_path / "pacs", port := free_port())
    service = serve(*node(tmp_path / "spool", "--send-to", f"PACS@127.0.0.1:{port}", "--send-masks", "true"))
    assert service.store(write_series(tmp_path / "scan", stack("..TTT."))).returncode == 0
    until(lambda: [one["delivery"] for one in service.exams()] == ["delivered"])
    (path,) = tmp_path.glob("pacs/SG*")
    assert "Error" not in subprocess.run([tool("dciodvfy"), path], capture_output=True, text=True).stderr
    assert pydicom.dcmread(path).pixel_array.any(axis=(1, 2)).tolist() == [False, False, True, True, True, False]


def test_every_syntax_over_several_associations_and_then_a_late_slice(serve, background, classifier, tmp_path):
    paths, port = sorted(write_series(tmp_path / "scan", stack("..TTT..")).iterdir()), free_port()
    ways = {"-xr": uid.RLELossless, "-xs": uid.JPEGLosslessSV1, "-xt": uid.JPEGLSLossless, "-xv": uid.JPEG2000Lossless}
    for path, syntax in zip(paths, ways.values(), strict=False):
        compress(path, syntax)
    (tmp_path / "pacs").mkdir()
    background(tool("storescp"), "-od", tmp_path / "pacs", port)
    service = serve(*node(tmp_path / "spool", "--send-to", f"PACS@127.0.0.1:{port}", quiet=2))
    for path, option in zip(paths, [*ways, "-xi", "-xd"], strict=False):
        assert "Success" in service.store(path, options=[option]).stdout
    (first,) = until(lambda: records(tmp_path / "spool"))
    assert (first["revision"], len(first["results"][0]["slices"])) == (1, 6)

    assert "Success" in service.store(paths[6], paths[0], options=["-xr"]).stdout
    until(lambda: len(list(tmp_path.glob("pacs/*"))) == 8 and not service.health()["unsent"])
    (result,) = records(tmp_path / "spool")[0]["results"]
    assert result["probabilities"] == pytest.approx(classifier.predict(tmp_path / "scan").probabilities)
    old, new = sorted(map(pydicom.dcmread, tmp_path.glob("pacs/SR*")), key=lambda one: one.InstanceNumber)
    (replaced,) = new.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert replaced.ReferencedSOPInstanceUID == old.SOPInstanceUID


def test_fifty_kills_lose_nothing(serve, pacs, background, tmp_path):
    rng, archive, pixels = random.Random(0), pacs(), deep(head(size=64))
    for series in range(50):  # two to an exam
        uids = {"SeriesInstanceUID": f"1.2.3.{series}", "StudyInstanceUID": f"1.2.4.{series // 2}"}
        write_series(tmp_path / f"in/{series:02}", [pixels + n for n in range(8)], **uids)
    arguments = node(tmp_path / "spool", "--send-to", archive.address, quiet=0.05)
    acknowledged, cut_off = set(), 0
    for kill in range(50):
        service = serve(*arguments)
        files = [path for path in sorted(tmp_path.glob("in/*/*"))[: 8 * (kill + 1)] if str(path) not in acknowledged]
        sender = background(
            tool("storescu"),
            "-v",
            "127.0.0.1",
            service.port,
            *files,
            stdout=subprocess.PIPE,
            text=True,
            stderr=subprocess.STDOUT,
        )
        said = ""
        while said.count("Sending file") < min(len(files), 1 + kill % 8) and (line := sender.stdout.readline()):
            said += line
        time.sleep(rng.choice([0.01, 0.05, 0.6]) * rng.random())
        service.kill()
        sent = re.findall(
            r"Sending file: (\S+)(?:(?!Sending file).)*Response \(Success\)", said + sender.stdout.read(), re.DOTALL
        )
        acknowledged.update(sent)
        cut_off += len(sent) < len(files)
    assert cut_off >= 10
    assert len(acknowledged) > 100

    service, wanted = serve(*arguments), {pydicom.dcmread(path).SOPInstanceUID for path in acknowledged}

    def reported():
        lists = ("CurrentRequestedProcedureEvidenceSequence", "PertinentOtherEvidenceSequence")
        studies = [study for report in archive.reports() for name in lists for study in report.get(name, ())]
        series = [one for study in studies for one in study.ReferencedSeriesSequence]
        return {image.ReferencedSOPInstanceUID for one in series for image in one.ReferencedSOPSequence}

    until(lambda: wanted <= reported() and not service.health()["unsent"], 120)
    assert service.health()["set_aside"] == 0


def test_sending_waits_for_the_pacs_under_the_same_uids_and_only_then_deletes(serve, pacs, tmp_path):
    port, spool = free_port(), tmp_path / "spool"
    service = serve(*node(spool, "--send-to", f"PACS@127.0.0.1:{port}", "--keep-hours", 0))
    service.store(write_series(tmp_path / "scan", stack()))
    until(lambda: "uses TLS); trying again in 2 s" in service.log)
    assert len(list(spool.glob("series/*/images/*"))) == 6
    archive = pacs(port=port, script=[0xA700])
    until(lambda: not any(spool.glob("series/*")))
    assert (len(archive.offered), len(archive.stored), set(archive.offered)) == (5, 4, set(archive.stored))

    service.store(put(tmp_path / "late.dcm", dicom_bytes(mr_slice(stack(".")[0], 6))))
    until(lambda: len(archive.reports()) == 2)
    (record,) = records(spool)
    late, earlier = record["results"]
    assert (late["status"], "6 earlier files are gone" in late["reason"]) == ("uncertain", True)
    assert record["study"]["label"] == earlier["label"] == "meningioma"


def test_two_patients_under_one_series_uid_get_their_own_reports_and_one_slice_clears_nobody(serve, pacs, tmp_path):
    archive = pacs()
    exams = {
        "A": as_datasets(whole_head(seed=1), PatientID="A", StudyInstanceUID="1.2.1"),
        "B": as_datasets(whole_head(30, seed=2), PatientID="B", StudyInstanceUID="1.2.2"),
        "C": as_datasets(whole_head(seed=3), PatientID="C", StudyInstanceUID="1.2.3")[16:17],
    }
    service = serve(*node(tmp_path / "spool", "--send-to", archive.address, quiet=2))
    service.store(*(write_datasets(tmp_path / name, datasets) for name, datasets in exams.items()))
    until(lambda: len(archive.reports()) == 3)
    results = [record["study"] for record in records(tmp_path / "spool")]
    assert {one["study_uid"]: (one["status"], one["label"]) for one in results} == {
        "1.2.1": ("ok", "notumor"),
        "1.2.2": ("ok", "meningioma"),
        "1.2.3": ("uncertain", "notumor"),
    }
    filed = {(one.PatientID, one.StudyInstanceUID, "SCOORD" in str(one)) for one in archive.reports()}
    assert filed == {("A", "1.2.1", False), ("B", "1.2.2", True), ("C", "1.2.3", False)}
    assert len({one.SeriesInstanceUID for one in archive.reports()}) == 3


def test_the_log_says_why_the_pacs_takes_nothing(serve, pacs, tmp_path):
    archive = pacs()
    archive.server.ae.require_called_aet = True
    service = serve(*node(tmp_path / "spool", "--send-to", archive.address))
    service.store(write_series(tmp_path / "scan", stack("T")))
    until(lambda: "it rejects BT calling PACS: Called AE title not recognised" in service.log)
    archive.server.ae.require_called_aet = False
    until(lambda: "sent 2 files to PACS" in service.log)


def test_what_keeps_failing_is_set_aside_and_the_rest_goes_on(serve, pacs, tmp_path):
    archive, spool = pacs(script=[0xC000] * 10), tmp_path / "spool"
    service = serve(*node(spool, "--send-to", archive.address))
    broken = mr_slice(stack(".")[0], StudyInstanceUID="1.2.4", SeriesInstanceUID="1.2.5", Rows=999)
    service.store(put(tmp_path / "broken.dcm", dicom_bytes(broken)), write_series(tmp_path / "refused", stack("T")))
    until(lambda: service.health()["set_aside"] == 2)
    reasons = sorted((path.read_text() for path in spool.glob("failed/*/reason.txt")), key=str.lower)
    assert ("none of it can be read" in reasons[0], "status 0xc000" in reasons[1]) == (True, True)
    until(lambda: len(list(spool.glob("failed/*/*.dcm"))) == 2)
    assert len(list(spool.glob("failed/*/*/images/*"))) == 1
    service.store(tmp_path / "refused")  # sent again, once the PACS has been mended
    until(archive.reports)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_refusals_and_strange_identifiers(serve, tmp_path):
    service = serve(*node(tmp_path / "box/spool", "--allow-ae", "MR1,MR2", "--max-spool-gb", 0.0003))
    entity = AE("OTHER")
    for kind in (uid.MRImageStorage, uid.SecondaryCaptureImageStorage, uid.CTImageStorage):
        entity.add_requested_context(kind, uid.ExplicitVRLittleEndian)
    entity.add_requested_context(uid.MRImageStorage, uid.MPEG2MPML)
    assert entity.associate("127.0.0.1", service.port).is_rejected
    entity.ae_title, pixels = "MR2", stack(".")[0]
    association = entity.associate("127.0.0.1", service.port)
    assert [context.transfer_syntax for context in association.rejected_contexts] == [[uid.MPEG2MPML]]
    datasets = [
        mr_slice(pixels, SeriesInstanceUID=None, StudyInstanceUID=None),
        mr_slice(pixels, SOPClassUID=uid.SecondaryCaptureImageStorage),
        *(mr_slice(pixels, index, SeriesInstanceUID="../../outside") for index in range(3)),
    ]
    assert [association.send_c_store(one).Status for one in datasets] == [0xC000, 0, 0, 0, 0xA700]
    association.release()
    assert not list(tmp_path.rglob("*outside*"))
    assert fetch(f"{service.url}/healthz")[0] == 503


def arrival(tmp_path, data):
    return other_arrival(*find_files(str(put(tmp_path / "file", data))), "sub-01_T1w.nii" + data.decode())


def test_a_full_disk_refuses_and_leaves_no_half_file(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    spool = Spool(tmp_path / "spool", 1e9)
    spool.store(arrival(tmp_path, b"first"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        spool.store(arrival(tmp_path, b"second"))
    assert ([path.read_bytes() for path in tmp_path.glob("spool/series/*/images/*")], spool.used_bytes) == (
        [b"first"],
        5,
    )
    with pytest.raises(BtError, match="another bt serve"):
        Spool(tmp_path / "spool", 1e9)
    with pytest.raises(BtError, match="holds other files"):
        Spool(tmp_path, 1e9)


def test_a_stored_spool_of_format_1_opens_whole(serve, pacs, tmp_path):
    """It holds one series with unsent results, and one that was never classified. Never make it anew."""
    with tarfile.open(Path(__file__).with_name("spool-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    archive = pacs()
    serve(*node(tmp_path / "spool", "--send-to", archive.address))
    until(lambda: len(archive.reports()) == 2 and len(records(tmp_path / "spool")) == 2)
    assert [record["revision"] for record in records(tmp_path / "spool")] == [1, 1]


def test_a_watched_folder(serve, pacs, classifier, tmp_path):
    share, spool, archive = tmp_path / "share", tmp_path / "spool", pacs()
    write_series(share / "Secret Person", stack())
    put(share / "notes.txt", b"no scan")
    arguments = (
        "--watch",
        share,
        "--spool",
        spool,
        "--quiet-seconds",
        0.5,
        "--send-to",
        archive.address,
        "--http-port",
        0,
    )
    service = serve(*arguments, "--keep-hours", 0)
    put(share / "a.png", encoded(head()))
    put(share / "secret.jpg", b"broken")
    write_series(tmp_path / "zipped", stack("..."), StudyInstanceUID="1.2.6", SeriesInstanceUID="1.2.7")
    shutil.make_archive(share / "more", "zip", tmp_path / "zipped")
    until(lambda: len(records(spool)) == 3 and len(archive.reports()) == 2 and not any(spool.glob("series/*")))
    by_origin = {Path(record["origin"]).relative_to(share).parts[0]: record["results"][0] for record in records(spool)}
    assert by_origin["a.png"]["probabilities"] == pytest.approx(classifier.predict(head()).probabilities)
    assert (by_origin["Secret Person"]["series_uid"], len(by_origin["more.zip"]["slices"])) == (SERIES_UID, 3)
    assert (service.health()["set_aside"], len(list(share.rglob("*")))) == (1, 11)

    service.kill()
    service = serve(*arguments)
    put(share / "b.png", encoded(head(2)))
    until(lambda: len(records(spool)) == 4)
    assert b'bt_instances_total{outcome="stored"} 1.0' in fetch(f"{service.url}/metrics")[1]


def test_tls_for_both_and_a_token(serve, pacs, tmp_path):
    cert, key, token = tmp_path / "cert.pem", tmp_path / "key.pem", put(tmp_path / "token", b"0123456789abcdef\n")
    names = ["-subj", "/CN=box", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(
        [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names], check=True, capture_output=True
    )
    listening, calling = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context(cafile=cert)
    listening.load_cert_chain(cert, key)
    archive = pacs(context=listening)
    secure = ("--tls-cert", cert, "--tls-key", key, "--tls-ca", cert, "--send-tls", "true", "--token-file", token)
    service = serve(*node(tmp_path / "spool", "--send-to", archive.address, *secure))
    scan = write_series(tmp_path / "scan", stack("T"))
    for options in (["-ta", 3], ["+tla", "+cf", cert]):  # plain, and without a certificate
        assert "Success" not in service.store(scan, options=options).stdout
    assert "Success" in service.store(scan, options=["+tls", key, cert, "+cf", cert]).stdout
    until(archive.reports)

    url = service.url.replace("http", "https")
    for path, data in (("classify", encoded(head())), ("metrics", None)):
        given = ("", "Bearer 0123456789abcdeX", "Bearer 0123456789abcdef")
        assert [fetch(f"{url}/{path}", data, calling, Authorization=one)[0] for one in given] == [401, 401, 200]
    assert json.loads(fetch(f"{url}/healthz", None, calling)[1]) == {"status": "ok"}


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        ("", "nothing to serve"),
        ("dicom_port = 0", "need --spool"),
        ('dicom_port = 0\nspool = "s"\nbind = "0.0.0.0"', "needs --allow-ae"),
        ('http_port = 0\nbind = "0.0.0.0"', "needs --token-file"),
        ("http_prot = 0", "unknown key 'http-prot'"),
        ('send_to = "pacs:104"', "AE@HOST:PORT"),
        ('http_port = 0\ntoken_file = "c.toml"\ntls_cert = "c.toml"', "can't load the TLS files"),
    ],
)
def test_unsafe_and_wrong_settings_are_refused(tmp_path, toml, said):
    done = run("bt", "serve", "--config", put(tmp_path / "c.toml", toml.encode()), cwd=tmp_path, timeout=60)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


def test_a_series_that_keeps_stopping_the_service_waits_longer_and_is_then_set_aside(tmp_path, monkeypatch):
    spool, now = Spool(tmp_path / "spool", 1e9), time.monotonic()
    spool.store(stored := arrival(tmp_path, b"any"))
    for _ in range(MAX_ATTEMPTS):
        spool.count_attempt(stored.exam)
    worker = Worker(Config(dicom_port=0, spool=spool.root, quiet_seconds=0), spool, None)
    assert list(worker.step()) == []
    monkeypatch.setattr(time, "monotonic", lambda: now + 99)
    list(worker.step())
    assert "stopped while classifying" in next(spool.failed.glob("*/reason.txt")).read_text()
