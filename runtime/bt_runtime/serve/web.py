"""HTTP: the routes, and who may use them."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib.resources import files
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bt_runtime.serve import adoption, worklist
from bt_runtime.serve.batcher import Batcher
from bt_runtime.serve.catalogue import Exam
from bt_runtime.serve.config import Config
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.uploads import Uploads, refusal

log = logging.getLogger(__name__)

Health = Callable[[], dict[str, Any]]

# These hold no data, so anyone may have them. The page then asks for the token.
_PAGE_FILES = {
    "/": ("bt_runtime.serve", "worklist.html", "text/html"),
    "/worklist.js": ("bt_runtime.serve", "worklist.js", "text/javascript"),
    "/page.css": ("bt_runtime.reports", "page.css", "text/css"),
}
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:"
_HEADERS = {
    "Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Door:
    def __init__(self, token: bytes | None) -> None:
        self._token = token

    def admits(self, request: web.Request) -> bool:
        if self._token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            return hmac.compare_digest(given, b"Bearer " + self._token)
        # Without a token only this machine can call, but so could another site's page in its browser.
        try:
            is_local = request.url.host == "localhost" or ipaddress.ip_address(request.url.host or "").is_loopback
        except ValueError:
            return False
        own_origin = f"{request.scheme}://{request.host}"
        is_own_site = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        return is_local and is_own_site and request.headers.get("Origin", own_origin) == own_origin

    def refusal(self) -> web.Response:
        if self._token:
            return refusal(401, "expected the header `Authorization: Bearer TOKEN`", **{"WWW-Authenticate": "Bearer"})
        return refusal(403, "without a token, only programs on this machine and the box's own page may call")


class _Worklist:
    """The spool can wait for its disk, so it is called on other threads."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/exams", self._list),
            web.get("/exams/{key}", self._record),
            web.get("/exams/{key}/images/{name}", self._image),
            web.put("/exams/{key}/seen", self._seen),
            web.delete("/exams/{key}/seen", self._seen),
            web.post("/exams/{key}/retry", self._retry),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        offset, seen = request.query.get("offset", "0"), request.query.get("seen", "false")
        if not (offset.isdecimal() and len(offset) < 10 and seen in ("true", "false")):
            return refusal(400, "expected `offset` to be a whole number, and `seen` true or false")
        arguments = request.query.get("search", ""), seen == "true", int(offset)
        return web.json_response(await asyncio.to_thread(worklist.listing, self._spool, *arguments))

    async def _record(self, request: web.Request) -> web.Response:
        record = await asyncio.to_thread(self._spool.record, self._exam(request).key)
        return web.json_response({name: record.get(name) for name in ("revision", "model", "study", "results")})

    async def _image(self, request: web.Request) -> web.StreamResponse:
        if not (path := worklist.key_image(self._spool, self._exam(request).key, request.match_info["name"])):
            raise web.HTTPNotFound
        return web.FileResponse(path)

    async def _seen(self, request: web.Request) -> web.Response:
        def mark() -> bool:
            with self._spool.lock:
                exam = self._exam(request)
                if request.query.get("revision", str(exam.revision)) != str(exam.revision):
                    return False
                self._spool.catalogue.update(exam.key, durable=True, is_seen=request.method == "PUT")
                return True

        if not await asyncio.to_thread(mark):
            return refusal(409, "this exam has a newer answer; look at that first")
        return web.Response(status=204)

    async def _retry(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(adoption.retry, self._spool, self._exam(request).key)
        return web.Response(status=204)

    def _exam(self, request: web.Request) -> Exam:
        if not (exam := self._spool.catalogue.get(request.match_info["key"])):
            raise web.HTTPNotFound(text='{"error": "there is no such exam"}', content_type="application/json")
        return exam


async def _page_file(package: str, name: str, kind: str, _request: web.Request) -> web.Response:
    return web.Response(text=files(package).joinpath(name).read_text("utf-8"), content_type=kind)


async def _no_worklist(_request: web.Request) -> web.Response:
    return refusal(404, "there is no worklist, because this box keeps no exams; start it with --spool")


async def _metrics(_request: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})


def _application(config: Config, batcher: Batcher, spool: Spool | None, health: Health) -> web.Application:
    door = _Door(config.token())

    async def healthz(request: web.Request) -> web.Response:
        found = await asyncio.to_thread(health)
        shown = found if door.admits(request) else {"status": found["status"]}
        return web.json_response(shown, status=200 if found["status"] == "ok" else 503)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in (*_PAGE_FILES, "/healthz") and not door.admits(request):
            return door.refusal()
        try:
            return await handler(request)
        except web.HTTPException:
            raise
        except Exception as error:
            log.error("a request failed with %s", type(error).__name__)
            return refusal(500, f"the service failed with {type(error).__name__}")

    async def add_headers(_request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    application = web.Application(middlewares=[guard])
    application.on_response_prepare.append(add_headers)
    application.router.add_post("/classify", Uploads(config, batcher).classify)
    application.add_routes([web.get("/healthz", healthz), web.get("/metrics", _metrics)])
    application.add_routes(web.get(path, partial(_page_file, *source)) for path, source in _PAGE_FILES.items())
    application.add_routes(_Worklist(spool).routes() if spool else [web.get("/exams", _no_worklist)])
    return application


@contextlib.asynccontextmanager
async def listening(config: Config, batcher: Batcher, spool: Spool | None, health: Health) -> AsyncIterator[int]:
    """Serves while it is open, and gives the port."""
    application = _application(config, batcher, spool, health)
    runner = web.AppRunner(application, access_log=None, auto_decompress=False, shutdown_timeout=5)
    batching = asyncio.create_task(batcher.run())
    await runner.setup()
    try:
        await web.TCPSite(runner, config.bind, config.http_port, ssl_context=config.tls(listening=True)).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
        batching.cancel()
