"""What /metrics shows. A process runs one service, so these live in Prometheus's own registry."""

from prometheus_client import Counter, Gauge, Histogram

INSTANCES = Counter("bt_instances", "DICOM instances and watched files, by what became of them", ["outcome"])
RESULTS = Counter("bt_results", "Answers", ["interface", "status"])
SENDS = Counter("bt_sends", "Attempts to send a result", ["outcome"])
RELOADS = Counter("bt_model_reloads", "Changes of the model's file", ["outcome"])
REQUESTS = Histogram("bt_http_request_seconds", "Requests to /classify", ["code"])
BATCHES = Histogram("bt_http_batch_size", "Requests that were classified together", buckets=(1, 2, 4, 8, 16, 32, 64))
QUEUED = Gauge("bt_http_queued", "Requests that are being read, waiting or running")
SPOOL_BYTES = Gauge("bt_spool_bytes", "All that counts toward max_spool_gb")
OUTBOX = Gauge("bt_outbox_files", "Results that a destination has not taken yet")
SET_ASIDE = Gauge("bt_series_set_aside", "Exams of which something was set aside")
