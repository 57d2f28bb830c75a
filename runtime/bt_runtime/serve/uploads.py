"""POST /classify: take a request's files, within limits that slow or large ones can't get round."""

import asyncio
import contextlib
import io
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from aiohttp import BodyPartReader, web

from bt_runtime.reports.tables import json_line
from bt_runtime.scans import File, files_in_stream
from bt_runtime.serve import metrics
from bt_runtime.serve.batcher import Batcher
from bt_runtime.serve.config import Config

_IN_MEMORY_BYTES = 2**20  # a larger request goes to files without names
_CHUNK_BYTES = 2**18
_PATIENCE_SECONDS = 30
_MAX_PARTS = 512
# When the queue is full, an upload that is this slow after this long gives up its place.
_SLOW_BYTES_PER_SECOND, _GRACE_SECONDS = 100_000, 3


def refusal(status: int, reason: str, **headers: str) -> web.Response:
    """An answer that says what is wrong, as JSON."""
    return web.json_response({"error": reason}, status=status, headers=headers)


class _Refused(Exception):
    """With the arguments of `refusal`."""


@dataclass(eq=False)
class _Upload:
    """One request's files."""

    most_bytes: float
    folder: Path | None
    stack: contextlib.ExitStack
    is_small: bool
    size: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def is_slow(self) -> bool:
        seconds = time.monotonic() - self.started
        return seconds > _GRACE_SECONDS and self.size < _SLOW_BYTES_PER_SECOND * seconds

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
                # All in one folder, where a damaged file casts doubt on a series.
                name = part.filename.replace("/", "_")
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


class Uploads:
    def __init__(self, config: Config, batcher: Batcher) -> None:
        self._config, self._batcher = config, batcher
        self._admitted: dict[_Upload, asyncio.Task[list[File]]] = {}  # each with the task that reads it
        metrics.QUEUED.set_function(lambda: len(self._admitted))

    async def classify(self, request: web.Request) -> web.Response:
        started = time.monotonic()
        try:
            response = await self._classify(request)
        except _Refused as refused:
            response = refusal(*refused.args)
        metrics.REQUESTS.labels(response.status).observe(time.monotonic() - started)
        return response

    async def _classify(self, request: web.Request) -> web.Response:
        config = self._config
        if len(self._admitted) >= config.queue_size and not self._make_room():
            return refusal(503, f"{config.queue_size} requests are waiting already", **{"Retry-After": "1"})
        with contextlib.ExitStack() as stack:
            is_small = 0 < (request.content_length or 0) <= _IN_MEMORY_BYTES
            upload = _Upload(config.max_upload_mb * 1e6, config.spool, stack, is_small)
            self._admitted[upload] = asyncio.create_task(upload.files(request))
            stack.callback(self._admitted.pop, upload, None)
            results = await self._batcher.classify(await self._read(upload))
        for result in results:
            metrics.RESULTS.labels("http", result.status).inc()
        status = 422 if all(result.status == "error" for result in results) else 200
        kind = "application/json" if len(results) == 1 else "application/x-ndjson"
        return web.Response(text="".join(map(json_line, results)), status=status, content_type=kind)

    async def _read(self, upload: _Upload) -> list[File]:
        try:
            return await self._admitted[upload]
        except asyncio.CancelledError:
            if upload in self._admitted:  # it is the request that was cancelled
                raise
            raise _Refused(408, "the upload is too slow, and others are waiting") from None
        except asyncio.TimeoutError as error:
            raise _Refused(408, f"the upload stalled for {_PATIENCE_SECONDS} s") from error
        except (ValueError, AssertionError, ConnectionError, web.RequestPayloadError) as error:
            raise _Refused(400, "the upload is cut off, or is not a valid form") from error
        except OSError as error:
            raise _Refused(507, f"the upload can't be stored: {error.strerror}") from error

    def _make_room(self) -> bool:
        slow = [upload for upload, reading in self._admitted.items() if upload.is_slow and not reading.done()]
        if slow:
            self._admitted.pop(min(slow, key=lambda upload: upload.size)).cancel()
        return bool(slow)
