"""The service's spool and worker in this process, under a clock that the test sets."""

import json
import time

import pydicom

from bt_runtime import Classifier
from bt_runtime.model import load_model
from bt_runtime.scans import find_files
from bt_runtime.serve import worklist
from bt_runtime.serve.adoption import adopt
from bt_runtime.serve.config import Config, Peer
from bt_runtime.serve.intake import dicom_arrival
from bt_runtime.serve.lifetimes import tidy
from bt_runtime.serve.live import LiveModel
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.worker import Worker
from tests.helpers import as_datasets, dicom_bytes, put, whole_head
from tests.toy_model import toy_path

NOWHERE = Peer("PACS", "127.0.0.1", 1)  # nothing is sent: the tests read the outbox


def exam(patient="A", lesion_mm=0, study="1.2.1", series=None, **tags):
    uids = {"StudyInstanceUID": study, "SeriesInstanceUID": series or f"{study}.1"}
    return as_datasets(whole_head(lesion_mm), PatientID=patient, **uids | tags)


class Box:
    def __init__(self, folder, **settings):
        self.folder, self.days, self.spool = folder, 0, None
        self.start(**settings)

    def start(self, model=None, **settings):
        """Again, if it is running."""
        if self.spool:
            self.spool.close()
        usual = {"dicom_port": 0, "spool": self.folder / "spool", "quiet_seconds": 0, "send_to": NOWHERE}
        self.config = config = Config(**usual | settings)
        self.spool = Spool(config.spool, config.max_spool_gb * 1e9, config.keep_days is not None, self._now)
        adopt(self.spool)
        self.worker = Worker(config, self.spool, LiveModel(load_model(model or toy_path()), Classifier))

    def _now(self):
        return time.time() + 86400 * self.days

    def store(self, datasets):
        for dataset in datasets:
            data = dataset if isinstance(dataset, bytes) else dicom_bytes(dataset)
            self.spool.store(dicom_arrival(*find_files(str(put(self.folder / "arriving", data)))))

    def answer(self, *exams):
        for datasets in exams:
            self.store(datasets)
        list(self.worker.step())
        assert not self.spool.quiet(0)

    def deliver(self):
        """What the PACS would get."""
        sent = []
        for name, _ in self.spool.outbox.due(".dcm", 10**6):
            assert self.spool.offer(name)
            sent.append(pydicom.dcmread(self.spool.outbox.folder / name))
            self.spool.mark_sent(name)
        return sent

    def wait(self, days):
        self.days += days
        list(tidy(self.spool, self.config))

    def exams(self, search=""):
        return worklist.listing(self.spool, search, True, 0)["exams"]

    def said(self):
        return [(one.get("status"), one.get("label")) for one in self.exams()]

    def files(self, pattern="*/**/*"):
        return sorted(path for path in self.spool.root.glob(pattern) if path.is_file())

    def record(self):
        (path,) = self.files("results/*.json")
        return json.loads(path.read_text())
