"""Getting the bytes of an image that a request names. Anything but inline data needs an allow-list."""

import asyncio
import base64
import binascii
import contextlib
import functools
import logging
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote, unquote_to_bytes

import httpx2

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.text_files import typed_path
from sgl_engram.multimodal.errors import ImageError

logger = logging.getLogger(__name__)
logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every URL, and a signed URL is a secret

MAX_BYTES = 32 << 20
FETCH_SECONDS = 10.0  # for one image, redirects included
MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": "sgl-engram", "Accept-Encoding": "identity"}
_INVALID_URL = "An image's URL, or one that it redirects to, is not a valid HTTP(S) URL."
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
                data = asyncio.run(self._fetch(source))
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

    async def _fetch(self, url: str) -> bytes:
        """Async for its deadline: httpx's timeouts are for each read, which a host that drips bytes never exceeds."""
        try:
            # The environment's proxies and credentials are not for clients to use.
            client = httpx2.AsyncClient(headers=_HEADERS, timeout=None, trust_env=False, verify=_tls_context())
            async with asyncio.timeout(FETCH_SECONDS), client:
                request = client.build_request("GET", url)
                for _ in range(MAX_REDIRECTS + 1):
                    self._check_host(request.url)
                    async with contextlib.aclosing(await client.send(request, stream=True)) as response:
                        if response.next_request is None:
                            return await _read_body(response)
                        request = response.next_request
        except (httpx2.InvalidURL, UnicodeError):
            raise ImageError(_INVALID_URL) from None
        except (TimeoutError, httpx2.HTTPError) as error:
            reason = f"it took over {FETCH_SECONDS:g} s" if isinstance(error, TimeoutError) else type(error).__name__
            raise ImageError(f"An image could not be fetched from {request.url.host}: {reason}.") from None
        raise ImageError(f"An image's URL redirects more than {MAX_REDIRECTS} times.")

    def _check_host(self, url: httpx2.URL) -> None:
        if url.scheme not in _PORTS:
            raise ImageError(_INVALID_URL)
        host, port = f"[{url.host}]" if ":" in url.host else url.host, url.port or _PORTS[url.scheme]
        names = {host, url.raw_host.decode()}  # an international name may be listed in either form
        ports = (f":{port}", "") if port == _PORTS[url.scheme] else (f":{port}",)
        if self.hosts.isdisjoint(name + suffix for name in names for suffix in ports):
            raise ImageError(f"Images from {host}:{port} are not allowed; see --allowed-media-domains.")


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Loading the certificates takes longer than fetching most images."""
    return httpx2.create_ssl_context(trust_env=False)


async def _read_body(response: httpx2.Response) -> bytes:
    if response.status_code != httpx2.codes.OK:
        raise ImageError(f"An image could not be fetched from {response.url.host}: status {response.status_code}.")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_BYTES:
            raise ImageError(_TOO_LARGE)
    return bytes(body)


def _from_base64(text: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are all fine."""
    if len(text) > 2 * MAX_BYTES:
        raise ImageError(_TOO_LARGE)
    packed = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(packed + "=" * (-len(packed) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ImageError("An image is neither valid base64, nor a URL, nor an absolute path.") from None
