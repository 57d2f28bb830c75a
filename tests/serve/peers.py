"""The service and its peers, as processes on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request

import pytest
from pynetdicom import AE, AllStoragePresentationContexts, evt

from tests.helpers import command


def tool(name):
    """From the system: pynetdicom installs programs under DCMTK's names."""
    path = shutil.which(name, path="/usr/bin:/usr/sbin:/usr/local/bin")
    assert path or not os.environ.get("CI"), f"CI must have {name}"
    return path or pytest.skip(f"needs {name}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(url, data=None, context=None, method=None, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


class Service:
    def __init__(self, *arguments):
        self.process = subprocess.Popen(command("bt", "serve", *arguments), stderr=subprocess.PIPE, text=True)
        self.log = ""
        for line in self.process.stderr:
            self.log += line
            if "ready:" in line:
                break
        assert "ready:" in self.log, self.log
        ports = dict(re.findall(r"(DICOM|HTTP) on [\d.]+:(\d+)", self.log))
        self.port, self.url = int(ports.get("DICOM", 0)), f"http://127.0.0.1:{ports.get('HTTP')}"
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.log += line

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def health(self):
        return json.loads(fetch(f"{self.url}/healthz")[1])

    def exams(self):
        return json.loads(fetch(f"{self.url}/exams?seen=true")[1])["exams"]

    def store(self, *paths, options=()):
        arguments = [tool("storescu"), "-v", "-R", "-nh", "+sd", "-aec", "BT", *options, "127.0.0.1", self.port, *paths]
        return subprocess.run(list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


class Pacs:
    """Answers with the statuses in `script`, and then with success."""

    def __init__(self, port=0, script=(), context=None, aborts=lambda _: False):
        self._aborts = aborts
        self.offered, self.stored, self.script = [], {}, list(script)
        entity = AE()
        entity.supported_contexts = AllStoragePresentationContexts
        handlers = [(evt.EVT_C_STORE, self._store)]
        self.server = entity.start_server(("127.0.0.1", port), block=False, evt_handlers=handlers, ssl_context=context)
        self.address = f"PACS@127.0.0.1:{self.server.server_address[1]}"

    def _store(self, event):
        self.offered.append(event.dataset.SOPInstanceUID)
        if self._aborts(event.dataset):
            event.assoc.abort()
            return 0xC000
        if self.script:
            return self.script.pop(0)
        self.stored[event.dataset.SOPInstanceUID] = event.dataset
        return 0

    def reports(self):
        return [one for one in list(self.stored.values()) if one.Modality == "SR"]


def node(spool, *more, quiet=0.5):
    return "--dicom-port", 0, "--http-port", 0, "--spool", spool, "--quiet-seconds", quiet, *more


def records(spool):
    return [json.loads(path.read_text()) for path in sorted(spool.glob("results/*.json"))]
