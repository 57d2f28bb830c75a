import subprocess

import pytest

from tests.serve.peers import Pacs, Service
from tests.toy_model import toy_path


@pytest.fixture
def serve():
    started = []
    yield lambda *arguments: started.append(Service("--model", toy_path(), *arguments)) or started[-1]
    for service in started:
        service.kill()
        assert "secret" not in service.log.lower()
        assert "Traceback" not in service.log


@pytest.fixture
def pacs():
    started = []
    yield lambda **options: started.append(Pacs(**options)) or started[-1]
    for one in started:
        one.server.shutdown()


@pytest.fixture
def background():
    started = []

    def start(*arguments, **options):
        started.append(subprocess.Popen(list(map(str, arguments)), **{"stderr": subprocess.DEVNULL} | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
