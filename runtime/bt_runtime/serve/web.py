"""HTTP: POST /classify, and GET /healthz and /metrics."""

import asyncio
import contextlib
import hmac
import io
import ipaddress
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from aiohttp import BodyPartReader, web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bt_runtime.reports.tables import json_line
from bt_runtime.scans.files import File, files_in_stream
from bt_runtime.serve import metrics
from bt_runtime.serve.batcher import Batcher
from bt_runtime.serve.config import Config

log = logging.getLogger(__name__)

_IN_MEMORY_BYTES = 2**20  # a larger request goes to files without names
_CHUNK_BYTES = 2**18
_PATIENCE_SECONDS = 30
_MAX_PARTS = 512


def _refusal(status: int, reason: str, **headers: str) -> web.Response:
    return web.json_response({"error": reason}, status=status, headers=headers)


class _Refused(Exception):
    pass


@dataclass
class _Upload:
    """One request's files."""

    most_bytes: float
    folder: Path | None
    stack: contextlib.ExitStack
    is_small: bool
    size: int = 0

    async def files(self, request: web.Request) -> list[File]:
        if (request.content_length or 0) > self.most_bytes:
            raise self._too_large()
        if not request.content_type.startswith("multipart/"):
            return list(files_in_stream("upload", await self._saved(request.content.read)))
        found: list[File] = []
        parts = 0
        async for part in await request.multipart():
            if (parts := parts + 1) > _MAX_PARTS:
                raise _Refused(413, f"the request has over {_MAX_PARTS} parts; send a zip")
            if isinstance(part, BodyPartReader) and part.filename is not None:
                name = part.filename.replace(
                    "/", "_"
                )  # all in one folder, where a damaged file casts doubt on a series
                found += files_in_stream(f"upload/{parts}-{name}", await self._saved(part.read_chunk))
        if not found:
            raise _Refused(400, "the form holds no file")
        return found

    async def _saved(self, read: Callable[[int], Awaitable[bytes]]) -> IO[bytes]:
        # Not a spooled file, which zipfile can't read before Python 3.11.
        stream = io.BytesIO() if self.is_small else self.stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
        while chunk := await asyncio.wait_for(read(_CHUNK_BYTES), _PATIENCE_SECONDS):
            self.size += len(chunk)
            if self.size > self.most_bytes:
                raise self._too_large()
            stream.write(chunk)
        return stream

    def _too_large(self) -> _Refused:
        return _Refused(413, f"the upload is over the limit of {self.most_bytes / 1e6:g} MB")


class _Routes:
    def __init__(self, config: Config, batcher: Batcher, health: Callable[[], dict[str, Any]]) -> None:
        self._config, self._batcher, self._health, self._token = config, batcher, health, config.token()
        self._admitted = 0
        metrics.QUEUED.set_function(lambda: self._admitted)

    def may_enter(self, request: web.Request) -> bool:
        if self._token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            return hmac.compare_digest(given, b"Bearer " + self._token)
        # Without a token only this machine can call, but so could a web page in its browser.
        try:
            is_local = request.url.host == "localhost" or ipaddress.ip_address(request.url.host or "").is_loopback
        except ValueError:
            return False
        return is_local and "Origin" not in request.headers

    async def classify(self, request: web.Request) -> web.Response:
        started, response = time.monotonic(), await self._classify(request)
        metrics.REQUESTS.labels(response.status).observe(time.monotonic() - started)
        return response

    async def _classify(self, request: web.Request) -> web.Response:
        config = self._config
        if self._admitted >= config.queue_size:
            return _refusal(503, f"{config.queue_size} requests are waiting already", **{"Retry-After": "1"})
        self._admitted += 1
        try:
            with contextlib.ExitStack() as stack:
                is_small = 0 < (request.content_length or 0) <= _IN_MEMORY_BYTES
                upload = _Upload(config.max_upload_mb * 1e6, config.spool, stack, is_small)
                try:
                    files = await upload.files(request)
                except _Refused as refusal:
                    return _refusal(*refusal.args)
                except asyncio.TimeoutError:
                    return _refusal(408, f"the upload stalled for {_PATIENCE_SECONDS} s")
                except (ValueError, AssertionError, ConnectionError, web.RequestPayloadError):
                    return _refusal(400, "the upload is cut off, or is not a valid form")
                except OSError as error:
                    return _refusal(507, f"the upload can't be stored: {error.strerror}")
                results = await self._batcher.classify(files)
        finally:
            self._admitted -= 1
        for result in results:
            metrics.RESULTS.labels("http", result.status).inc()
        lines = "".join(map(json_line, results))
        status = 422 if all(result.status == "error" for result in results) else 200
        return web.Response(
            text=lines, status=status, content_type="application/json" if len(results) == 1 else "application/x-ndjson"
        )

    async def healthz(self, request: web.Request) -> web.Response:
        health = self._health()
        shown = health if self.may_enter(request) else {"status": health["status"]}
        return web.json_response(shown, status=200 if health["status"] == "ok" else 503)

    async def metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})


@contextlib.asynccontextmanager
async def listening(config: Config, batcher: Batcher, health: Callable[[], dict[str, Any]]) -> AsyncIterator[int]:
    """Serves while it is open, and gives the port."""
    routes = _Routes(config, batcher, health)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/healthz" and not routes.may_enter(request):
            if config.token_file:
                return _refusal(
                    401, "expected the header `Authorization: Bearer TOKEN`", **{"WWW-Authenticate": "Bearer"}
                )
            return _refusal(403, "without a token, only programs on this machine may call")
        try:
            return await handler(request)
        except web.HTTPException:
            raise
        except Exception as error:
            log.error("a request failed with %s", type(error).__name__)
            return _refusal(500, f"the service failed with {type(error).__name__}")

    application = web.Application(middlewares=[guard])
    application.router.add_post("/classify", routes.classify)
    application.add_routes([web.get("/healthz", routes.healthz), web.get("/metrics", routes.metrics)])
    runner, batching = (
        web.AppRunner(application, access_log=None, auto_decompress=False),
        asyncio.create_task(batcher.run()),
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, config.bind, config.http_port, ssl_context=config.tls(listening=True)).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
        batching.cancel()
