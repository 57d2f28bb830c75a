"""The service's settings. One table gives both the options and the keys of the TOML file."""

# argparse and tomllib do the parsing. Every `bt` command reads this table, and pydantic would add 0.1 s to each.

import argparse
import ipaddress
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bt_runtime.cli.command import positive
from bt_runtime.errors import BtError

if TYPE_CHECKING:
    import ssl

DEFAULT_KEEP_DAYS = 30
_LEAST_TOKEN = 16


class Peer(NamedTuple):
    """Another DICOM node."""

    title: str
    host: str
    port: int


def _checked(convert: Callable[[str], Any], is_good: Callable[[Any], object], expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_good(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"found {text!r}; expected {expected}")

    return parse


_port = _checked(int, lambda value: 0 <= value < 65536, "a port from 0 to 65535")
_amount = _checked(float, lambda value: 0 <= value < math.inf, "a number from 0")
_title = _checked(str.strip, re.compile(r"[ -\[\]-~]{1,16}").fullmatch, "an AE title of 1 to 16 ASCII characters")
_address = _checked(lambda text: str(ipaddress.ip_address(text)), bool, "an IP address")
_yes = _checked({"true": True, "false": False}.get, lambda value: value is not None, "true or false")


def _url(text: str) -> str:
    """The error doesn't repeat it, as it may hold a secret."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", text, re.ASCII):
        raise argparse.ArgumentTypeError("expected http:// or https://, a host, and no spaces or user name")
    return text


def _peer(text: str) -> Peer:
    if not (match := re.fullmatch(r"(.+)@\[?([^\[\]]+)\]?:(\d+)", text)):
        raise argparse.ArgumentTypeError(f"found {text!r}; expected AE@HOST:PORT")
    return Peer(_title(match[1]), match[2], _port(match[3]))


def _titles(text: str) -> tuple[str, ...]:
    return tuple(map(_title, text.split(",")))


def _setting(default: Any, parse: Callable[[str], Any], metavar: str, meaning: str) -> Any:
    return field(default=default, metadata={"type": parse, "metavar": metavar, "help": meaning})


@dataclass(frozen=True)
class Config:
    """Raises if the settings contradict each other, or would be unsafe."""

    dicom_port: int | None = _setting(None, _port, "N", "receive DICOM on this port")
    ae_title: str = _setting("BT", _title, "AE", "this node's title")
    spool: Path | None = _setting(None, Path, "DIR", "where images and results are kept")
    send_to: Peer | None = _setting(None, _peer, "AE@HOST:PORT", "where results go")
    send_masks: bool = _setting(False, _yes, "true|false", "also send each tumour's mask, as a DICOM Segmentation")
    webhook: str | None = _setting(None, _url, "URL", "each finding is posted here as JSON")
    quiet_seconds: float = _setting(30, _amount, "S", "an exam is complete after this long without a new slice")
    keep_hours: float = _setting(24, _amount, "H", "images are deleted this long after their results are delivered")
    keep_days: float | None = _setting(
        None, _amount, "D", f"all else is deleted after this; default: {DEFAULT_KEEP_DAYS}"
    )
    max_spool_gb: float = _setting(20, _amount, "GB", "images are refused while the spool holds this much")
    watch: Path | None = _setting(None, Path, "DIR", "also take the scans that appear under this folder")
    http_port: int | None = _setting(None, _port, "N", "serve /classify, /healthz and /metrics on this port")
    queue_size: int = _setting(64, positive, "N", "HTTP requests past this many at once are refused")
    max_upload_mb: float = _setting(256, _amount, "MB", "larger HTTP requests are refused")
    bind: str = _setting("127.0.0.1", _address, "ADDRESS", "the address to listen on")
    allow_ae: tuple[str, ...] = _setting((), _titles, "AE,AE", "the only titles that may call")
    token_file: Path | None = _setting(None, Path, "FILE", "holds the bearer token that HTTP clients must send")
    tls_cert: Path | None = _setting(None, Path, "FILE", "listen with TLS, under this PEM certificate")
    tls_key: Path | None = _setting(None, Path, "FILE", "its key")
    tls_ca: Path | None = _setting(None, Path, "FILE", "the authority that DICOM peers' certificates must come from")
    send_tls: bool = _setting(False, _yes, "true|false", "send results with TLS")

    def __post_init__(self) -> None:
        has_dicom, has_http = self.dicom_port is not None, self.http_port is not None
        is_open = not ipaddress.ip_address(self.bind).is_loopback
        faults = {
            "there is nothing to serve; give --dicom-port, --http-port or --watch": not (
                has_dicom or has_http or self.watch
            ),
            "--dicom-port, --watch, --send-to and --webhook need --spool": (
                has_dicom or self.watch or self.send_to or self.webhook
            )
            and not self.spool,
            f"DICOM on {self.bind} needs --allow-ae, the titles that may call": is_open
            and has_dicom
            and not self.allow_ae,
            f"HTTP on {self.bind} needs --token-file": is_open and has_http and not self.token_file,
            "--send-masks needs --send-to": self.send_masks and not self.send_to,
            "--tls-key needs --tls-cert": self.tls_key and not self.tls_cert,
            "--tls-ca needs --tls-cert or --send-tls true": self.tls_ca and not (self.tls_cert or self.send_tls),
            f"{self.watch} is not a folder": self.watch and not self.watch.is_dir(),
            "the watched folder is inside the spool": self.watch
            and self.spool
            and self.watch.resolve().is_relative_to(self.spool.resolve()),
        }
        if found := [fault for fault, holds in faults.items() if holds]:
            raise BtError("; ".join(found))

    def token(self) -> bytes | None:
        """What HTTP clients must send."""
        token = self.token_file.read_bytes().strip() if self.token_file else None
        if token is not None and len(token) < _LEAST_TOKEN:
            raise BtError(
                f"the token in {self.token_file} has {len(token)} characters; expected {_LEAST_TOKEN} or more"
            )
        return token

    def tls(self, listening: bool, checks_callers: bool = False) -> "ssl.SSLContext | None":
        """For listening or for sending; None if that goes without TLS."""
        import ssl  # slow to load, and every `bt` command reads this file

        if not (self.tls_cert if listening else self.send_tls):
            return None
        try:
            purpose = ssl.Purpose.CLIENT_AUTH if listening else ssl.Purpose.SERVER_AUTH
            context = ssl.create_default_context(purpose, cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise BtError(
                f"can't load the TLS files ({error.strerror}); expected PEM files that belong together"
            ) from error
        if checks_callers and self.tls_ca:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """An option for each setting."""
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="any of these options, as keys; options win")
    for one in fields(Config):
        meaning = one.metadata["help"] + (f"; default: {one.default}" if one.default else "")
        parser.add_argument(f"--{one.name.replace('_', '-')}", **{**one.metadata, "help": meaning})


def with_file(options: argparse.Namespace, parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with those not given taken from the file, through the same checks."""
    if not options.config:
        return options
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table = tomllib.loads(options.config.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise BtError(f"{options.config} is not UTF-8 TOML: {error}") from error
    words = []
    for key, value in table.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words.append(f"--{key.replace('_', '-')}={text.lower() if isinstance(value, bool) else text}")
    stored, unknown = parser.parse_known_args(words)
    if unknown:
        raise BtError(f"{options.config} has the unknown key {unknown[0][2:].partition('=')[0]!r}; see bt serve --help")
    return argparse.Namespace(
        **vars(stored) | {key: value for key, value in vars(options).items() if value is not None}
    )


def from_options(options: argparse.Namespace) -> Config:
    """What was not given keeps its default."""
    return Config(**{one.name: value for one in fields(Config) if (value := getattr(options, one.name)) is not None})
