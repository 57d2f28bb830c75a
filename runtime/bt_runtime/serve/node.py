"""The DICOM listener: C-ECHO, and C-STORE into the spool."""

import io
import logging
from typing import Any

from pynetdicom import AE, _config, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from bt_runtime.scans import limits, syntaxes
from bt_runtime.scans.dicom_header import read_header
from bt_runtime.scans.dicom_kinds import MR_IMAGES
from bt_runtime.serve import metrics
from bt_runtime.serve.config import Config
from bt_runtime.serve.reports import RESULT_CLASSES, is_ours
from bt_runtime.serve.spool import Spool

log = logging.getLogger(__name__)

STATUSES = {"stored": 0x0000, "ours": 0x0000, "unsupported": 0x0122, "full": 0xA700, "unreadable": 0xC000}
_MAX_ASSOCIATIONS = 32

_config.LOG_HANDLER_LEVEL = "none"  # its handlers describe every message, which is slow


def listen(config: Config, spool: Spool) -> Any:
    """The running server."""
    entity = AE(config.ae_title)
    entity.require_calling_aet = list(config.allow_ae)
    entity.maximum_associations, entity.maximum_pdu_size = _MAX_ASSOCIATIONS, 2**20
    for kind in (Verification, *sorted(MR_IMAGES), *RESULT_CLASSES):
        entity.add_supported_context(kind, list(syntaxes.DECODED))

    def on_store(event: Event) -> int:
        outcome = _store(spool, event)
        metrics.INSTANCES.labels(outcome).inc()
        if STATUSES[outcome]:
            log.warning("refused an instance from %r: %s", event.assoc.requestor.ae_title, outcome)
        return STATUSES[outcome]

    def on_rejected(event: Event) -> None:
        request = event.assoc.requestor.primitive
        log.warning("refused %r: not an allowed title, or too many calls", request and request.calling_ae_title)

    handlers: Any = [(evt.EVT_C_STORE, on_store), (evt.EVT_REJECTED, on_rejected)]
    address, context = (config.bind, config.dicom_port or 0), config.tls(listening=True, checks_callers=True)
    return entity.start_server(address, block=False, evt_handlers=handlers, ssl_context=context)


def _store(spool: Spool, event: Event) -> str:
    data = event.encoded_dataset()
    try:
        tags = read_header(io.BytesIO(data)).tags
        series = tags.text("SeriesInstanceUID")
    except Exception:  # parsers raise every kind on damaged input
        return "unreadable"
    if event.context.abstract_syntax in RESULT_CLASSES:  # to acknowledge another's report and drop it would lose it
        return "ours" if is_ours(tags) else "unsupported"
    if not series or len(data) > limits.MAX_FILE_BYTES:
        return "unreadable"
    try:
        spool.store(series, data)
    except OSError:
        return "full"
    return "stored"
