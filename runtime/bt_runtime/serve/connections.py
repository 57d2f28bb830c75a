"""A DICOM server that idle connections can't block, and that no message can run out of memory."""

import logging
import socket
import socketserver
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pynetdicom.transport import ThreadedAssociationServer

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
PDU_BYTES = 2**20  # what callers are told
MOST_HELD_BYTES = 4 * PDU_BYTES  # of a PDU or a message in memory; some senders overrun what they are told a little
_GREETING_SECONDS = 30
_LEAST_IDLE_SECONDS = 5  # for a connection that has stored something to lose its place


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    active_at: float = field(default_factory=time.monotonic)
    has_stored: bool = False
    pending_bytes: int = 0  # received since its last instance

    def receive(self, count: int) -> bytearray:
        """Fewer bytes if it is closed. This stands in for pynetdicom's, which takes any count, 4 kB at a time."""
        if count > MOST_HELD_BYTES:
            log.warning("cut off a caller that sent a PDU of %d bytes; set its maximum to %d", count, PDU_BYTES)
            raise ConnectionError
        data = bytearray()
        while len(data) < count and (piece := self.socket.recv(count - len(data))):
            data += piece
        return data

    def cut(self) -> None:
        """Whatever waits on it fails at once, and cleans up."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # beneath any TLS, which its own thread is using


class Server(ThreadedAssociationServer):
    """Each connection says its first word on a thread of its own. When all places are taken, the idlest goes."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._lock = threading.Lock()
        self._connections: dict[tuple[Any, ...], Connection] = {}  # by the caller's address

    def connection(self, address: tuple[Any, ...]) -> Connection | None:
        return self._connections.get(tuple(address[:2]))

    def forget(self, address: tuple[Any, ...]) -> None:
        with self._lock:
            self._connections.pop(tuple(address[:2]), None)

    def get_request(self) -> tuple[socket.socket, Any]:
        assert self.socket
        client, address = self.socket.accept()
        if self.ssl_context:
            client = self.ssl_context.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
        return client, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                address, idlest = min(self._connections.items(), key=lambda one: (one[1].has_stored, one[1].active_at))
                if idlest.has_stored and time.monotonic() - idlest.active_at < _LEAST_IDLE_SECONDS:
                    return False
                idlest.cut()
                del self._connections[address]
            self._connections[tuple(client_address[:2])] = Connection(request)
        return True

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_GREETING_SECONDS)
            if isinstance(request, ssl.SSLSocket):
                request.do_handshake()
            elif not request.recv(1, socket.MSG_PEEK):
                raise ConnectionError
            request.settimeout(self.ae.network_timeout)  # or half a message would keep its thread for ever
        except OSError:
            self.forget(client_address)
            self.shutdown_request(request)
        else:
            super().process_request_thread(request, client_address)

    def stop(self) -> None:
        """Stop listening, and cut every connection."""
        socketserver.BaseServer.shutdown(self)
        self.server_close()
        with self._lock:
            for connection in self._connections.values():
                connection.cut()
