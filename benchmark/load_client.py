"""Sends streamed /generate requests of random token ids, and reports latency and throughput.

python -m benchmark.load_client --url http://127.0.0.1:30000 --requests 64 --concurrency 8
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from urllib.parse import urlsplit

import httptools
import msgspec
import uvloop


@dataclass(frozen=True)
class Timing:
    """One request, in seconds from when it was sent."""

    first_token: float
    last_token: float
    tokens: int
    tokens_after_first_event: int  # a server may put several tokens in one event
    cached_tokens: int


@dataclass(frozen=True)
class Report:
    requests: int
    output_tokens: int
    cached_tokens: int
    seconds: float
    output_tokens_per_second: float
    median_first_token_ms: float
    worst_first_token_ms: float
    median_per_token_ms: float | None  # None if no request had a second event
    worst_per_token_ms: float | None


class _MetaInfo(msgspec.Struct):
    completion_tokens: int
    cached_tokens: int = 0
    finish_reason: dict[str, object] | None = None


class _Event(msgspec.Struct):
    meta_info: _MetaInfo | None = None


class _Stream(asyncio.Protocol):
    """One response. A load client must cost less than the server does, so it decodes just the first and last events."""

    def __init__(self) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.first: tuple[float, bytes] | None = None
        self.last: tuple[float, bytes] | None = None
        self.unparsed = b""
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        *events, self.unparsed = (self.unparsed + body).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {") and (self.first or not _is_keep_alive(event.removeprefix(b"data: "))):
                self.last = time.perf_counter(), event.removeprefix(b"data: ")
                self.first = self.first or self.last

    def on_message_complete(self) -> None:
        if not self.done.done():
            self.done.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(RuntimeError(f"The connection was lost in mid-reply: {error}"))


def _is_keep_alive(event: bytes) -> bool:
    meta_info = msgspec.json.decode(event, type=_Event).meta_info
    return meta_info is not None and not meta_info.completion_tokens and not meta_info.finish_reason


def _meta_info(event: bytes) -> _MetaInfo:
    if (meta_info := msgspec.json.decode(event, type=_Event).meta_info) is None:
        raise RuntimeError(f"The request failed: {event.decode()}")
    return meta_info


async def time_request(
    url: str, input_ids: Sequence[int], new_tokens: int, temperature: float = 0, **fields: object
) -> Timing:
    address = urlsplit(url)
    if address.scheme != "http" or not address.hostname:
        raise ValueError(f"{url} is not an http:// address.")
    sampling = {"max_new_tokens": new_tokens, "temperature": temperature, "ignore_eos": True}
    body = msgspec.json.encode({"input_ids": input_ids, "sampling_params": sampling, "stream": True} | fields)
    head = (
        f"POST {address.path.rstrip('/')}/generate HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    transport, stream = await asyncio.get_running_loop().create_connection(
        _Stream, address.hostname, address.port or 80
    )
    try:
        sent = time.perf_counter()
        transport.write(head.encode() + body)
        await stream.done
    finally:
        transport.close()
    if stream.first is None or stream.last is None:
        raise RuntimeError(f"The request was refused: {stream.unparsed.decode()}")
    first, last = _meta_info(stream.first[1]), _meta_info(stream.last[1])
    later_tokens = last.completion_tokens - first.completion_tokens
    return Timing(
        stream.first[0] - sent, stream.last[0] - sent, last.completion_tokens, later_tokens, last.cached_tokens
    )


async def run_load(
    url: str, prompts: Sequence[Sequence[int]], new_tokens: int, concurrency: int, temperature: float = 0
) -> Report:
    """Keeps `concurrency` requests open until all the prompts have been answered."""
    slots = asyncio.Semaphore(concurrency)

    async def in_turn(input_ids: Sequence[int]) -> Timing:
        async with slots:
            return await time_request(url, input_ids, new_tokens, temperature)

    began = time.perf_counter()
    timings = await asyncio.gather(*map(in_turn, prompts))
    return summarise(timings, time.perf_counter() - began)


def summarise(timings: Sequence[Timing], seconds: float) -> Report:
    tokens = sum(timing.tokens for timing in timings)
    first_token = [1000 * timing.first_token for timing in timings]
    per_token = [
        1000 * (timing.last_token - timing.first_token) / timing.tokens_after_first_event
        for timing in timings
        if timing.tokens_after_first_event
    ]
    return Report(
        requests=len(timings),
        output_tokens=tokens,
        cached_tokens=sum(timing.cached_tokens for timing in timings),
        seconds=seconds,
        output_tokens_per_second=tokens / seconds,
        median_first_token_ms=statistics.median(first_token),
        worst_first_token_ms=max(first_token),
        median_per_token_ms=statistics.median(per_token) if per_token else None,
        worst_per_token_ms=max(per_token, default=None),
    )


def random_prompts(count: int, length: int, vocab_size: int, seed: int = 0) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", required=True)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--input-len", type=int, default=512)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=1024, help="ids are drawn below this")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0, help="change it between runs to miss the prefix cache")
    args = parser.parse_args()
    if min(args.requests, args.concurrency, args.input_len, args.vocab_size) < 1:
        parser.error("--requests, --concurrency, --input-len and --vocab-size must be positive")
    prompts = random_prompts(args.requests, args.input_len, args.vocab_size, args.seed)
    report = uvloop.run(run_load(args.url, prompts, args.output_len, args.concurrency, args.temperature))
    print(msgspec.json.format(msgspec.json.encode(asdict(report))).decode())


if __name__ == "__main__":
    main()
