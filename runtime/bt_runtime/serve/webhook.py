"""A URL as a destination: each finding is posted to it as JSON."""

import http.client
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from bt_runtime.serve import outbox
from bt_runtime.serve.sender import Outcome

_TIMEOUT_SECONDS = 30
_BUSY = (408, 429, 502, 503, 504)


class Webhook:
    """It uses no proxy and follows no redirect, so it connects only to the host that was named."""

    name, ending = "the webhook", outbox.WEBHOOK

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)

    def call(self) -> AbstractContextManager[Callable[[Path], Outcome]]:
        return nullcontext(self._post)

    def _post(self, path: Path) -> Outcome:
        url, body = self._url, path.read_bytes()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = {"Content-Type": "application/json", "Idempotency-Key": path.stem}
        try:
            with closing(kind(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request("POST", target, body, headers)
                status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:  # its message could quote a secret in the URL
            return Outcome("unreachable", type(error).__name__)
        if status // 100 == 2:
            return Outcome("sent")
        return Outcome("full" if status in _BUSY else "aborted" if status >= 500 else "refused", f"status {status}")
