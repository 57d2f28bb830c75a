"""The PACS as a destination."""

import io
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pynetdicom import AE
from pynetdicom.association import Association

from bt_runtime.serve import outbox
from bt_runtime.serve.config import Config, Peer
from bt_runtime.serve.sender import Outcome, Unreachable

_CLASSES = (
    uid.ComprehensiveSRStorage,
    uid.SecondaryCaptureImageStorage,
    uid.SegmentationStorage,
    uid.KeyObjectSelectionDocumentStorage,
)
_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_TIMEOUT_SECONDS = 30
_TAKEN = (0x0000, 0x0001, 0x0111)  # success, a warning, or it has this one already


class Pacs:
    ending = outbox.DICOM

    def __init__(self, config: Config, peer: Peer) -> None:
        self.name, self._peer, self._tls = peer.title, peer, config.tls(listening=False)
        self._entity = AE(config.ae_title)
        self._entity.connection_timeout = self._entity.dimse_timeout = _TIMEOUT_SECONDS
        for kind in _CLASSES:
            self._entity.add_requested_context(kind, list(_SYNTAXES))

    @contextmanager
    def call(self) -> Iterator[Callable[[Path], Outcome]]:
        title, host, port = self._peer
        try:
            tls = (self._tls, host) if self._tls else None
            association = self._entity.associate(host, port, ae_title=title, tls_args=tls)
        except OSError as error:
            raise Unreachable("its host name is unknown") from error
        if not association.is_established:
            raise Unreachable(self._why_not_established(association))
        try:
            if association.dul.socket and association.dul.socket.socket:
                # Or each file's last piece waits 40 ms for an acknowledgement.
                association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield partial(_send, association)
        finally:
            association.release()

    def close(self) -> None:
        self._entity.shutdown()

    def _why_not_established(self, association: Association) -> str:
        if association.is_rejected and (answer := association.acceptor.primitive):
            return f"it rejects {self._entity.ae_title} calling {self._peer.title}: {answer.reason_str}"
        if association.rejected_contexts:
            return "it takes neither Comprehensive SR nor Secondary Capture"
        return "no DICOM answer; check its host, its port and whether it uses TLS"


def _read(path: Path) -> Dataset | None:
    """None if it is damaged, or it would hold up all the results behind it."""
    data = path.read_bytes()
    try:
        dataset = dcmread(io.BytesIO(data))
        last = dataset.get_item("PixelData" if "Rows" in dataset else "ContentSequence")
        is_whole = isinstance(last, RawDataElement) and len(last.value or b"") == last.length
        is_known = dataset.SOPClassUID in _CLASSES and dataset.file_meta.TransferSyntaxUID in _SYNTAXES
        return dataset if is_whole and is_known and dataset.SOPInstanceUID else None
    except Exception:  # pydicom raises many kinds on damaged input
        return None


def _send(association: Association, path: Path) -> Outcome:
    if (dataset := _read(path)) is None:
        return Outcome("refused", "its file in the spool is damaged")
    try:
        status = association.send_c_store(dataset).get("Status")
    except RuntimeError:
        return Outcome("unreachable", "it ended the association")
    except ValueError:
        return Outcome("refused", "it takes no objects of this class")
    if status is None:
        return Outcome("aborted", "the association ended without an answer")
    if status >> 8 == 0xA7:
        return Outcome("full", "it is full")
    return Outcome("sent") if status in _TAKEN or status >> 12 == 0xB else Outcome("refused", f"status {status:#06x}")
