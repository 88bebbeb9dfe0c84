"""Who may call what."""

import enum
import hmac
from collections.abc import Mapping

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import RequestError


class Access(enum.Enum):
    OPEN = enum.auto()
    USER = enum.auto()
    ADMIN = enum.auto()  # the route changes the server, or other people's requests


def check_access(access: Access, headers: Mapping[str, str], args: ServerArgs) -> None:
    needed = {Access.OPEN: None, Access.USER: args.api_key, Access.ADMIN: args.admin_api_key or args.api_key}[access]
    if needed is None or _has_key(headers, needed) or _has_key(headers, args.admin_api_key):
        return
    if _has_key(headers, args.api_key):
        raise RequestError("This route needs the admin API key.", 403)
    raise RequestError("This route needs a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.", 401)


def _has_key(headers: Mapping[str, str], key: str | None) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offers = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    # Headers arrive decoded as Latin-1, so this compares the bytes that were sent.
    return key is not None and any(
        hmac.compare_digest(offer.encode("latin-1").strip(), key.encode()) for offer in offers
    )
