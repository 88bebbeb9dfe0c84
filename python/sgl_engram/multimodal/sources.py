"""Getting the bytes of an image that a request names. Anything but inline data needs an allow-list."""

import base64
import binascii
import contextlib
import http.client
import logging
import os
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.text_files import typed_path
from sgl_engram.multimodal.errors import ImageError

logger = logging.getLogger(__name__)

MAX_BYTES = 32 << 20
FETCH_SECONDS = 10.0  # for one image, redirects included
MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_JPEG_IN_BASE64 = "/9j/"  # which would otherwise pass for a path
_TOO_LARGE = f"An image may have at most {MAX_BYTES >> 20} MiB."


@dataclass(frozen=True)
class ImageSources:
    hosts: frozenset[str] = frozenset()  # each a host, for its usual ports, or host:port
    folder: Path | None = None

    @classmethod
    def from_args(cls, args: ServerArgs) -> Self:
        folder = typed_path(args.allowed_local_media_path).resolve() if args.allowed_local_media_path else None
        hosts = (args.allowed_media_domains or "").lower().replace(",", " ").split()
        if useless := [host for host in hosts if "/" in host or "*" in host]:
            logger.warning("--allowed-media-domains takes HOST or HOST:PORT, so these allow nothing: %s", useless)
        if folder and not os.path.isdir(folder):  # noqa: PTH112 - Path raises where permission is lacking
            logger.warning("--allowed-local-media-path %s is not a folder.", folder)
        return cls(frozenset(hosts), folder)

    def read(self, source: str) -> bytes:
        """`source` is a data URL, bare base64, an HTTP(S) or file URL, or an absolute path."""
        source = source.strip()
        scheme, colon, rest = source.partition(":")
        match scheme.lower() if colon else "":
            case "data":
                kind, _, payload = rest.partition(",")
                is_base64 = kind.rpartition(";")[2].strip().lower() == "base64"
                data = _from_base64(unquote(payload)) if is_base64 else unquote_to_bytes(payload)
            case "http" | "https":
                data = self._fetch(source)
            case "file":
                data = self._open(unquote(rest.removeprefix("//localhost").removeprefix("//")))
            case _ if source.startswith("/") and not source.startswith(_JPEG_IN_BASE64):
                data = self._open(source)
            case _:
                data = _from_base64(source)
        if len(data) > MAX_BYTES:
            raise ImageError(_TOO_LARGE)
        return data

    def _open(self, name: str) -> bytes:
        if self.folder is None:
            raise ImageError("Images from local paths are off; --allowed-local-media-path turns them on.")
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            path = Path(name).resolve()
            if path.is_relative_to(self.folder) and path.is_file():
                with path.open("rb") as file:
                    return file.read(MAX_BYTES + 1)
        # One answer for all, so that a client learns nothing of the files outside the folder.
        raise ImageError("An image's path is not that of a readable file under --allowed-local-media-path.")

    def _fetch(self, url: str) -> bytes:
        deadline = time.monotonic() + FETCH_SECONDS
        for _ in range(MAX_REDIRECTS + 1):
            place = self._allowed(url)
            try:
                status, location, body = _get(place, deadline)
            except (OSError, ValueError, http.client.HTTPException) as error:
                reason = f"it took over {FETCH_SECONDS:g} s" if time.monotonic() >= deadline else type(error).__name__
                raise ImageError(f"An image could not be fetched from {place.hostname}: {reason}.") from None
            if status == http.client.OK:
                return body
            if location is None:
                raise ImageError(f"An image could not be fetched from {place.hostname}: status {status}.")
            url = location
        raise ImageError(f"An image's URL redirects more than {MAX_REDIRECTS} times.")

    def _allowed(self, url: str) -> SplitResult:
        try:
            place = urlsplit(url)
            usual = _PORTS[place.scheme]
            port = place.port or usual
        except (ValueError, KeyError):
            raise ImageError("An image's URL, or one that it redirects to, is not a valid HTTP(S) URL.") from None
        host = f"[{place.hostname}]" if ":" in (place.hostname or "") else place.hostname
        if f"{host}:{port}" not in self.hosts and not (port == usual and host in self.hosts):
            raise ImageError(f"Images from {host}:{port} are not allowed; see --allowed-media-domains.")
        return place


def _get(place: SplitResult, deadline: float) -> tuple[int, str | None, bytes]:
    """The status, the URL redirected to, and the body."""
    kind = http.client.HTTPSConnection if place.scheme == "https" else http.client.HTTPConnection
    port = place.port or _PORTS[place.scheme]  # without one, the end of an IPv6 address would be taken for it
    with contextlib.closing(kind(place.hostname or "", port, timeout=max(deadline - time.monotonic(), 1e-3))) as link:
        link.connect()
        # A socket's timeout is for each read, so a host that drips its answer would never meet it.
        cutoff = threading.Timer(deadline - time.monotonic(), _hang_up, [link.sock])
        cutoff.start()
        try:
            target = (place.path or "/") + (f"?{place.query}" if place.query else "")
            link.request("GET", quote(target, safe="%/?=&:+,;@~!$'()*"), headers={"User-Agent": "sgl-engram"})
            with link.getresponse() as response:
                body = response.read(MAX_BYTES + 1) if response.status == http.client.OK else b""
                location = response.getheader("Location") if response.status in (301, 302, 303, 307, 308) else None
        finally:
            cutoff.cancel()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return response.status, location and urljoin(place.geturl(), location), body


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _from_base64(text: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are all fine."""
    if len(text) > 2 * MAX_BYTES:
        raise ImageError(_TOO_LARGE)
    packed = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(packed + "=" * (-len(packed) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ImageError("An image is neither valid base64, nor a URL, nor an absolute path.") from None
