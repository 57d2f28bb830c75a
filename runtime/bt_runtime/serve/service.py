"""Start the parts that the settings ask for, and run them until a signal."""

import asyncio
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from bt_runtime.errors import BtError
from bt_runtime.serve import metrics, web
from bt_runtime.serve.adoption import adopt
from bt_runtime.serve.batcher import Batcher
from bt_runtime.serve.config import Config
from bt_runtime.serve.lifetimes import tidy
from bt_runtime.serve.live import LiveModel
from bt_runtime.serve.node import Node
from bt_runtime.serve.pacs import Pacs
from bt_runtime.serve.sender import Destination, Sender
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.watch import Watcher
from bt_runtime.serve.webhook import Webhook
from bt_runtime.serve.worker import Worker

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_TIDY_SECONDS = 60
_FAULT_SECONDS = 5


def serve(config: Config, model: LiveModel, batch_size: int) -> None:
    os.umask(0o077)
    # The libraries quote tag values, patients' names among them, in their warnings and logs.
    warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    ours = logging.getLogger("bt_runtime")
    ours.addHandler(handler := logging.StreamHandler(sys.stderr))
    handler.setFormatter(logging.Formatter("%(asctime)s bt: %(levelname)s: %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    ours.setLevel(logging.INFO)
    threading.excepthook = _log_crash
    asyncio.run(_Service(config, model, batch_size).run())


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    """Such as that of a connection's thread, when the disk fills up while an image arrives."""
    cause = getattr(crash.exc_value, "strerror", None) or crash.exc_type.__name__
    log.error("a connection or a task ended early: %s", cause)


class _Service:
    def __init__(self, config: Config, model: LiveModel, batch_size: int) -> None:
        self._config, self._model, self._batch_size = config, model, batch_size
        has_lifetime = config.keep_days is not None
        self._spool = Spool(config.spool, config.max_spool_gb * 1e9, has_lifetime) if config.spool else None
        self._stopping, self._senders = threading.Event(), list[Sender]()
        self._faults: dict[str, str] = {}  # by the part that has one

    async def run(self) -> None:
        config, spool, stop = self._config, self._spool, asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with AsyncExitStack() as stack:
            if spool:
                adopt(spool)
            places = await self._listen(stack)
            self._repeat(stack, "model", self._model.check, 1)
            if spool:
                self._start_parts(stack, spool)
            if config.watch:
                places.append("the watched folder")
            log.info("ready: %s", ", ".join(places))
            await stop.wait()
        log.info("stopped")

    def _start_parts(self, stack: AsyncExitStack, spool: Spool) -> None:
        config = self._config
        metrics.SPOOL_BYTES.set_function(lambda: spool.used_bytes)
        metrics.OUTBOX.set_function(lambda: len(spool.outbox))
        metrics.SET_ASIDE.set_function(lambda: _count_set_aside(spool))
        self._repeat(stack, "classifying", Worker(config, spool, self._model).step, _TICK_SECONDS)
        tidy_seconds = min(max(3600 * config.keep_hours, _TICK_SECONDS), _TIDY_SECONDS)
        self._repeat(stack, "deleting", partial(tidy, spool, config), tidy_seconds)
        if config.send_to:
            self._send(stack, spool, pacs := Pacs(config, config.send_to))
            stack.callback(pacs.close)
        if config.webhook:
            self._send(stack, spool, Webhook(config.webhook))
        if config.watch:
            watcher = Watcher(config.watch, spool, config.quiet_seconds)
            self._repeat(stack, "watching", watcher.step, min(max(config.quiet_seconds / 3, _TICK_SECONDS), 10))

    def _send(self, stack: AsyncExitStack, spool: Spool, destination: Destination) -> None:
        self._senders.append(sender := Sender(destination, spool))
        self._repeat(stack, f"sending to {destination.name}", sender.step, _TICK_SECONDS)

    async def _listen(self, stack: AsyncExitStack) -> list[str]:
        config, places = self._config, []
        try:
            if self._spool and config.dicom_port is not None:
                node = Node(config, self._spool)
                stack.callback(node.close)
                self._repeat(stack, "receiving", node.step, 1)
                places.append(f"DICOM on {config.bind}:{node.port}")
            if config.http_port is not None:
                listener = web.listening(config, Batcher(self._model, self._batch_size), self._spool, self._health)
                places.append(f"HTTP on {config.bind}:{await stack.enter_async_context(listener)}")
        except OSError as error:
            raise BtError(f"can't listen on {config.bind}: {error}") from error
        return places

    def _repeat(
        self, stack: AsyncExitStack, name: str, step: Callable[[], Iterable[None] | None], seconds: float
    ) -> None:
        def loop() -> None:
            while not self._stopping.wait(_FAULT_SECONDS if name in self._faults else seconds):
                try:
                    for _ in step() or ():
                        if self._stopping.is_set():
                            return
                    self._faults.pop(name, None)
                except Exception as error:  # nobody is there to restart a thread
                    # A library's message may quote a tag.
                    fault = str(error) if isinstance(error, BtError) else f"{name} fails with {type(error).__name__}"
                    if self._faults.get(name) != fault:
                        log.error("%s; it will be tried again", fault)
                    self._faults[name] = fault

        thread = threading.Thread(target=loop, name=f"bt-{name}", daemon=True)
        thread.start()
        stack.callback(thread.join, _FAULT_SECONDS)  # what is cut off resumes at the next start
        stack.callback(self._stopping.set)

    def _health(self) -> dict[str, Any]:
        loaded, spool = self._model.current, self._spool
        faults = [*self._faults.copy().values(), *filter(None, [self._model.fault])]
        faults += [one.trouble for one in self._senders if one.trouble and one.is_alarming]
        warnings = [one.trouble for one in self._senders if one.trouble and not one.is_alarming]
        facts: dict[str, Any] = {"model": loaded.classifier.info.name, "checksum": loaded.checksum}
        if spool:
            faults += ["the spool or its disk is full"] * (not spool.has_room(2**20))
            facts |= {"unsent": len(spool.outbox), "set_aside": _count_set_aside(spool)}
        return {"status": "failing" if faults else "ok", "faults": faults, "warnings": warnings} | facts


def _count_set_aside(spool: Spool) -> int:
    return spool.catalogue.total("1", "failed is not null")
