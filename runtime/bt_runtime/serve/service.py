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
from typing import Any

from bt_runtime.errors import BtError
from bt_runtime.serve import metrics, node, web
from bt_runtime.serve.batcher import Batcher
from bt_runtime.serve.config import Config
from bt_runtime.serve.live import LiveModel
from bt_runtime.serve.sender import Sender
from bt_runtime.serve.spool import Spool
from bt_runtime.serve.watch import Watcher
from bt_runtime.serve.worker import Worker

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_FAULT_SECONDS = 5


def serve(config: Config, model: LiveModel, batch_size: int) -> None:
    os.umask(0o077)
    # The libraries quote tag values, patients' names among them, in their warnings and logs.
    warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    ours = logging.getLogger("bt_runtime")
    ours.addHandler(handler := logging.StreamHandler(sys.stderr))
    handler.setFormatter(logging.Formatter("bt: %(levelname)s: %(message)s"))
    ours.setLevel(logging.INFO)
    asyncio.run(_Service(config, model, batch_size).run())


class _Service:
    def __init__(self, config: Config, model: LiveModel, batch_size: int) -> None:
        self._config, self._model, self._batch_size = config, model, batch_size
        self._spool = config.spool and Spool(config.spool, config.max_spool_gb * 1e9)
        self._stopping, self._failing = threading.Event(), set[str]()

    async def run(self) -> None:
        config, spool, stop = self._config, self._spool, asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with AsyncExitStack() as stack:
            places = await self._listen(stack)
            self._repeat(stack, "model", self._model.check, 1)
            if spool:
                metrics.SPOOL_BYTES.set_function(lambda: spool.used_bytes)
                metrics.OUTBOX.set_function(lambda: len(spool.waiting()))
                metrics.SET_ASIDE.set_function(lambda: len(os.listdir(spool.failed)))
                self._repeat(stack, "classifying", Worker(config, spool, self._model).step, _TICK_SECONDS)
                if config.send_to:
                    self._repeat(
                        stack, "sending", (sender := Sender(config, config.send_to, spool)).step, _TICK_SECONDS
                    )
                    stack.callback(sender.close)
                if config.watch:
                    watcher = Watcher(config.watch, spool, config.quiet_seconds)
                    self._repeat(stack, "watching", watcher.step, min(max(config.quiet_seconds / 3, _TICK_SECONDS), 10))
                    places.append("the watched folder")
            log.info("ready: %s", ", ".join(places))
            await stop.wait()
        log.info("stopped")

    async def _listen(self, stack: AsyncExitStack) -> list[str]:
        config, places = self._config, []
        try:
            if self._spool and config.dicom_port is not None:
                server = node.listen(config, self._spool)
                stack.callback(server.ae.shutdown)
                places.append(f"DICOM on {config.bind}:{server.server_address[1]}")
            if config.http_port is not None:
                listener = web.listening(config, Batcher(self._model, self._batch_size), self._health)
                places.append(f"HTTP on {config.bind}:{await stack.enter_async_context(listener)}")
        except OSError as error:
            raise BtError(f"can't listen on {config.bind}: {error}") from error
        return places

    def _repeat(
        self, stack: AsyncExitStack, name: str, step: Callable[[], Iterable[None] | None], seconds: float
    ) -> None:
        def loop() -> None:
            while not self._stopping.wait(_FAULT_SECONDS if name in self._failing else seconds):
                try:
                    for _ in step() or ():
                        if self._stopping.is_set():
                            return
                    self._failing.discard(name)
                except Exception as error:  # nobody is there to restart a thread
                    self._failing.add(name)
                    log.error("%s failed with %s, and will be tried again", name, type(error).__name__)

        thread = threading.Thread(target=loop, name=f"bt-{name}", daemon=True)
        thread.start()
        stack.callback(thread.join, _FAULT_SECONDS)  # what is cut off resumes at the next start
        stack.callback(self._stopping.set)

    def _health(self) -> dict[str, Any]:
        loaded, spool, faults = self._model.current, self._spool, [f"{name} fails" for name in self._failing.copy()]
        facts: dict[str, Any] = {"model": loaded.classifier.info.name, "checksum": loaded.checksum}
        if spool:
            faults += ["the spool or its disk is full"] * (not spool.has_room(2**20))
            facts |= {"unsent": len(spool.waiting()), "set_aside": len(os.listdir(spool.failed))}
        return {"status": "failing" if faults else "ok", "faults": faults} | facts
