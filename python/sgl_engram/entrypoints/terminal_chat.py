"""`python -m sgl_engram chat`: talk to a running server from a terminal."""

import argparse
import http.client
import io
import json
import os
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

Json = dict[str, Any]

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not be able to drive the terminal


class ChatFailed(Exception):
    pass


def main(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    for stream, encoding in ((sys.stdin, None if sys.stdin.isatty() else "utf-8-sig"), (sys.stdout, None)):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="replace")  # an unencodable character should end no chat
    opening = [{"role": "system", "content": options.system}] if options.system else []
    messages, failed = list(opening), False
    for line in _lines():
        if line == "/reset":
            messages = list(opening)
            continue
        question = {"role": "user", "content": line}
        try:
            messages += [question, _show(_chunks(options, [*messages, question]))]
        except KeyboardInterrupt:
            print("\n[stopped]", file=sys.stderr)
        except BrokenPipeError:  # the answers' reader has left, so the flush at exit must not try them again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            break
        except ChatFailed as error:
            failed = True
            print(f"\nerror: {error}", file=sys.stderr)
    sys.exit(failed and not sys.stdin.isatty())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sgl-engram chat",
        description="Chat with a running server, a line at a time. /reset starts afresh, and Ctrl-D leaves.",
    )
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="[%(default)s]")
    parser.add_argument("--api-key", default=os.environ.get("SGL_ENGRAM_API_KEY"), help="[$SGL_ENGRAM_API_KEY]")
    parser.add_argument("--system", help="A system message.")
    parser.add_argument("--reasoning-effort", help="Think first: low, high, max, or 1 to 100.")
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--max-tokens", type=int)
    return parser


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line:
            yield line


def _chunks(options: argparse.Namespace, messages: list[Json]) -> Iterator[Json]:
    body = {name: getattr(options, name) for name in ("reasoning_effort", "temperature", "max_tokens")}
    body |= {"messages": messages, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    headers = {"Content-Type": "application/json"} | ({"x-api-key": options.api_key} if options.api_key else {})
    base = options.url if "://" in options.url else f"http://{options.url}"
    url = base.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    try:
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line.removeprefix(b"data: "))
    except urllib.error.HTTPError as error:
        raise ChatFailed(f"{error.code} {_cause(error.read())}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ChatFailed(f"cannot talk to {url}: {getattr(error, 'reason', error)}") from None
    raise ChatFailed(f"{url} broke off its reply")


def _cause(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, TypeError, KeyError):
        return repr(body[:200])


def _show(chunks: Iterator[Json]) -> Json:
    """Prints the answer, and everything else on stderr. Returns the assistant's message."""
    began, said = time.perf_counter(), {"reasoning_content": "", "content": ""}
    counts: list[tuple[float, int]] = []  # when each chunk came, and how many tokens there were by then
    for chunk in chunks:
        if "error" in chunk:
            raise ChatFailed(chunk["error"]["message"])
        tokens = chunk["usage"]["completion_tokens"]
        if tokens or chunk["choices"][0]["finish_reason"]:  # chunks also come while the request waits
            counts.append((time.perf_counter(), tokens))
        delta = chunk["choices"][0]["delta"]
        if thought := delta.get("reasoning_content"):
            text = CONTROL_CHARACTERS.sub("", thought)
            print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
            said["reasoning_content"] += thought
        if answer := delta.get("content"):
            if said["reasoning_content"] and not said["content"]:
                print("\n", file=sys.stderr)
            print(CONTROL_CHARACTERS.sub("", answer), end="", flush=True)
            said["content"] += answer
    print(flush=True)
    (first, at_first), (last, tokens) = counts[0], counts[-1]
    speed = (tokens - at_first) / (last - first) if tokens > at_first else tokens / (last - began)
    print(f"[{tokens} tokens, {speed:.1f} tokens/s, first after {first - began:.2f} s]", file=sys.stderr)
    return {"role": "assistant", **said}
