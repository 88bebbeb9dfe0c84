"""What the log says of requests. It has none of their text unless --log-requests asks for it."""

import logging
import re
import reprlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger(__name__)  # --log-requests turns on its `info` lines

request_id: ContextVar[str] = ContextVar("request_id", default="-")  # of the HTTP request that is being served

# Where a refusal can show a request's text: in quotes, in a URL, or in a library's or a template's words after a colon.
_USER_TEXT = re.compile(r"""(?<!\w)b?'(?:.*'(?!\w)|.*)|"(?:.*"|.*)|\b\w+://\S+|(?<=\D: ).*""", re.DOTALL)
_MAX_CAUSE_CHARACTERS = 500

_abridged = reprlib.Repr()
_abridged.maxstring, _abridged.maxdict, _abridged.maxlist, _abridged.maxlevel = 2048, 32, 8, 5


def loggable(cause: str, may_quote_prompt: bool) -> str:
    """An error message as one line."""
    cause = cause[:_MAX_CAUSE_CHARACTERS]
    if may_quote_prompt and not logger.isEnabledFor(logging.INFO):
        cause = _USER_TEXT.sub("...", cause)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in cause)


def log_body(fields: Mapping[str, Any]) -> None:
    if fields and logger.isEnabledFor(logging.INFO):
        logger.info("Request %s: %.16384s", request_id.get(), _abridged.repr(fields))


def log_failure(http_id: str, rid: str, status: int, cause: str) -> None:
    level = logging.ERROR if status >= 500 else logging.WARNING
    logger.log(level, "Request %s, rid %r, failed with %d: %s", http_id, rid, status, loggable(cause, status < 500))


def log_finish(http_id: str, rid: str, reason: str, prompt_tokens: int, new_tokens: int) -> None:
    logger.info("Request %s, rid %r, ended (%s): %d + %d tokens", http_id, rid, reason, prompt_tokens, new_tokens)
