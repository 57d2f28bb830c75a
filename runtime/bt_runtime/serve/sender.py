"""Send the outbox to the PACS."""

import logging
import socket
import time
from collections import Counter
from pathlib import Path

from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE
from pynetdicom.association import Association

from bt_runtime.serve import metrics
from bt_runtime.serve.config import Config, Peer
from bt_runtime.serve.reports import RESULT_CLASSES
from bt_runtime.serve.spool import Spool, key_of

log = logging.getLogger(__name__)

MAX_REFUSALS = 5
_LONGEST_WAIT_SECONDS = 300
_TIMEOUT_SECONDS = 30
_FILES_A_CALL = 64


class Sender:
    """A PACS that is away or full is tried for ever. A result that it keeps refusing is set aside with its series."""

    def __init__(self, config: Config, peer: Peer, spool: Spool) -> None:
        self._peer, self._spool, self._tls = peer, spool, config.tls(listening=False)
        self._entity = AE(config.ae_title)
        self._entity.connection_timeout = self._entity.dimse_timeout = _TIMEOUT_SECONDS
        for kind in RESULT_CLASSES:
            self._entity.add_requested_context(kind, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
        self._refusals = Counter[Path]()
        self._wait_seconds = self._not_before = 0.0

    def step(self) -> None:
        if time.monotonic() < self._not_before or not (waiting := self._spool.waiting()[:_FILES_A_CALL]):
            return
        title, host, port = self._peer
        try:
            association = self._entity.associate(
                host, port, ae_title=title, tls_args=(self._tls, host) if self._tls else None
            )
        except OSError:
            outcomes, cause = {"unreachable"}, " (its host name is unknown)"
        else:
            cause = "" if association.is_established else f" ({self._why_not_established(association)})"
            try:
                if association.is_established and association.dul.socket and association.dul.socket.socket:
                    # Or each file's last piece waits 40 ms for an acknowledgement.
                    association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                outcomes = {self._send(association, path) for path in waiting if path.exists()}
            finally:
                association.release()
        if faults := outcomes - {"sent"}:
            self._wait_seconds = min(_LONGEST_WAIT_SECONDS, 1 if "sent" in outcomes else max(1, 2 * self._wait_seconds))
            self._not_before = time.monotonic() + self._wait_seconds
            said = ", ".join(sorted(faults)) + cause
            log.warning("sending to %s: %s; trying again in %.0f s", title, said, self._wait_seconds)
        else:
            log.info("sent %d files to %s", len(waiting), title)
            self._wait_seconds = 0

    def close(self) -> None:
        self._entity.shutdown()

    def _why_not_established(self, association: Association) -> str:
        if association.is_rejected and (answer := association.acceptor.primitive):
            return f"it rejects {self._entity.ae_title} calling {self._peer.title}: {answer.reason_str}"
        if association.rejected_contexts:
            return "it takes neither Comprehensive SR nor Secondary Capture"
        return "no DICOM answer; check its host, its port and whether it uses TLS"

    def _send(self, association: Association, path: Path) -> str:
        try:
            status = association.send_c_store(path).get("Status")
        except RuntimeError:  # the association never began, or has ended
            status = None
        except ValueError:  # the PACS takes no objects of this class
            status = 0x0122
        if status is None or status >> 8 == 0xA7:
            outcome = "unreachable" if status is None else "full"
        elif status in (0x0000, 0x0001, 0x0111) or status >> 12 == 0xB:  # a warning, or it has this one already
            outcome = "sent"
            self._spool.mark_sent(path)
            self._refusals.pop(path, None)
        else:
            outcome = "refused"
            self._refusals[path] += 1
            reason = f"the PACS refused {path.name} with status {status:#06x}"
            if self._refusals[path] >= MAX_REFUSALS and (folder := self._spool.set_aside(key_of(path), reason)):
                log.error("%s; set aside in %s", reason, folder)
                self._refusals = Counter({one: count for one, count in self._refusals.items() if one.exists()})
        metrics.SENDS.labels(outcome).inc()
        return outcome
