"""The DICOM listener: C-ECHO, and C-STORE into the spool."""

import logging
import tempfile
import threading
import time
from typing import Any

from pydicom import Dataset
from pynetdicom import AE, _config, build_context, evt, register_uid
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.events import Event
from pynetdicom.service_class import ServiceClass, StorageServiceClass
from pynetdicom.sop_class import Verification, uid_to_service_class  # type: ignore[attr-defined]

from bt_runtime.reports.heading import is_ours
from bt_runtime.scans import find_files, limits, syntaxes
from bt_runtime.scans.dicom_header import read_header
from bt_runtime.scans.dicom_kinds import MR_IMAGES
from bt_runtime.serve import metrics
from bt_runtime.serve.config import Config
from bt_runtime.serve.connections import MAX_CONNECTIONS, MOST_HELD_BYTES, PDU_BYTES, Connection, Server
from bt_runtime.serve.intake import dicom_arrival
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.transfers import Callers, Transfer

log = logging.getLogger(__name__)

STATUSES = {"stored": 0x0000, "ours": 0x0000, "passed over": 0x0000, "full": 0xA700, "unreadable": 0xC000}
_MOST_PRIVATE_CLASSES = 256
_MOST_PENDING_BYTES = limits.MAX_FILE_BYTES + 64 * limits.MIB  # a little over the limit still gets an answer

_config.LOG_HANDLER_LEVEL = "none"  # its handlers describe every message, which is slow


class Node:
    """Listens from when it is made until `close`."""

    def __init__(self, config: Config, spool: Spool) -> None:
        self._spool, self._lock = spool, threading.Lock()
        self._transfers: dict[Association, Transfer] = {}
        self._callers = Callers()
        self._private_classes: set[str] = set()
        # An instance goes to a file as it arrives, and that file stays within the spool.
        _config.STORE_RECV_CHUNKED_DATASET, tempfile.tempdir = True, str(spool.incoming)
        entity = AE(config.ae_title)
        entity.require_calling_aet = list(config.allow_ae)
        entity.maximum_pdu_size = PDU_BYTES
        entity.maximum_associations = 8 * MAX_CONNECTIONS  # the server does the limiting; this counts dying ones too
        entity.add_supported_context(Verification)
        for kind in sorted(MR_IMAGES):
            entity.add_supported_context(kind, list(syntaxes.DECODED))
        handlers: Any = [
            (evt.EVT_CONN_OPEN, self._on_open),
            (evt.EVT_REQUESTED, self._on_requested),
            (evt.EVT_REJECTED, _on_rejected),
            (evt.EVT_DATA_RECV, self._on_data),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_RELEASED, self._on_end),
            (evt.EVT_ABORTED, self._on_end),
            (evt.EVT_CONN_CLOSE, self._on_close),
        ]
        address, context = (config.bind, config.dicom_port or 0), config.tls(listening=True, checks_callers=True)
        server = entity.make_server(address, ssl_context=context, evt_handlers=handlers, server_class=Server)
        assert isinstance(server, Server)
        self._server, self.port = server, server.server_address[1]
        threading.Thread(target=server.serve_forever, name="bt-listening", daemon=True).start()

    def close(self) -> None:
        self._server.stop()

    def step(self) -> None:
        """End the transfers of associations that died without a word."""
        with self._lock:
            dead = [one for one in self._transfers if not one.is_alive()]
        for association in dead:
            self._end(association, is_whole=False)

    def _on_open(self, event: Event) -> None:
        transport: Any = event.assoc.dul.socket
        connection = self._server.connection(_address(event)) or Connection(transport.socket)  # it lost its place
        transport.recv = connection.receive

    def _on_requested(self, event: Event) -> None:
        """Take any other kind of object too, in any syntax: a sender that is refused one stops sending the exam."""
        with self._lock:
            self._transfers[event.assoc] = Transfer(self._spool, self._callers, _address(event)[0])
        others: dict[str, list[str]] = {}
        for context in event.assoc.requestor.requested_contexts:
            kind = context.abstract_syntax
            if kind and kind not in MR_IMAGES and self._is_storage(kind):
                others.setdefault(kind, []).extend(context.transfer_syntax)
        added = [build_context(kind, list(dict.fromkeys(its_syntaxes))) for kind, its_syntaxes in others.items()]
        event.assoc.acceptor.supported_contexts = [*event.assoc.acceptor.supported_contexts, *added]

    def _is_storage(self, kind: Any) -> bool:
        with self._lock:
            is_unknown = uid_to_service_class(kind) is ServiceClass and (kind.is_private or "Storage" in kind.name)
            if is_unknown and kind.is_valid and len(self._private_classes) < _MOST_PRIVATE_CLASSES:
                self._private_classes.add(kind)
                register_uid(kind, f"Private{len(self._private_classes)}", StorageServiceClass)
        return uid_to_service_class(kind) is StorageServiceClass

    def _on_data(self, event: Event) -> None:
        if connection := self._server.connection(_address(event)):
            connection.active_at = time.monotonic()
            connection.pending_bytes += len(event.data)
            if connection.pending_bytes > _MOST_PENDING_BYTES or _held_bytes(event) > MOST_HELD_BYTES:
                log.warning("cut off %r: its message is over the limit", event.assoc.requestor.ae_title)
                connection.cut()

    def _on_store(self, event: Event) -> int:
        if connection := self._server.connection(_address(event)):
            connection.has_stored, connection.pending_bytes = True, 0
        with self._lock:
            transfer = self._transfers[event.assoc]
        outcome = self._store(event, transfer)
        metrics.INSTANCES.labels(outcome).inc()
        if STATUSES[outcome]:
            log.warning("refused an instance from %r: %s", event.assoc.requestor.ae_title, outcome)
        return STATUSES[outcome]

    def _store(self, event: Event, transfer: Transfer) -> str:
        (file,) = find_files(str(event.dataset_path))
        assert isinstance(event.request, C_STORE)
        is_mr, instance_uid = event.context.abstract_syntax in MR_IMAGES, str(event.request.AffectedSOPInstanceUID)
        try:
            if not is_mr:
                with file.open()[0] as stream:
                    return "ours" if is_ours(read_header(stream).tags) else "passed over"
            arrival = dicom_arrival(file)
        except Exception:  # parsers raise every kind on damaged input
            if not is_mr:
                return "passed over"
            transfer.lose(instance_uid)
            return "unreadable"
        if arrival is None:
            return "passed over"
        try:
            transfer.store(arrival, instance_uid)
        except OSError:
            return "full"
        return "stored"

    def _on_end(self, event: Event) -> None:
        self._end(event.assoc, is_whole=event.event == evt.EVT_RELEASED)

    def _end(self, association: Association, is_whole: bool) -> None:
        with self._lock:
            transfer = self._transfers.pop(association, None)
        if transfer is None:
            return
        half_received = association.dimse.message.command_set if association.dimse.message else Dataset()
        try:
            if half_received.get("AffectedSOPClassUID") in MR_IMAGES:
                transfer.lose(str(half_received.get("AffectedSOPInstanceUID")))
        finally:
            transfer.end(is_whole)

    def _on_close(self, event: Event) -> None:
        self._server.forget(_address(event))


def _address(event: Event) -> tuple[str, int | None]:
    return event.assoc.requestor.address or "", event.assoc.requestor.port


def _held_bytes(event: Event) -> int:
    """Of the message that is arriving. Only an instance goes to a file; any other data stays in memory."""
    message = event.assoc.dimse.message
    if message is None:
        return 0
    return sum(part.tell() for part in (message.encoded_command_set, message.data_set) if part)


def _on_rejected(event: Event) -> None:
    request = event.assoc.requestor.primitive
    log.warning("refused %r: not an allowed title", request and request.calling_ae_title)
