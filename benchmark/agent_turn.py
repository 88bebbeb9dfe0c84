"""Times one more turn of an agent's long conversation, from sending the body to its first token.

python -m benchmark.agent_turn (--url URL | --tokenizer-path DIR) [--tokens 100000] [--turns 20] [--output FILE]

Each turn adds a call and its result, 1,000 characters of Python's own library, and asks for one token. The server needs
--enable-cache-report. With a tokenizer in place of a URL, this times a front in this process instead: its CPU time from
the body's bytes to the scheduler's message.
"""

import asyncio
import gc
import itertools
import json
import statistics
import sysconfig
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2
import msgspec

from benchmark.record import parser, record
from benchmark.slice_config import slice_settings
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.http.json_body import read_fields
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.messages import Ready, ToScheduler

RESULT_CHARACTERS = 1000
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "offset": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": f"read_{at}", "description": "Reads a file.", "parameters": PARAMETERS}}
    for at in range(20)
]


def turns() -> Iterator[list[Json]]:
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = file.read_text(encoding="utf-8")
        for offset in range(0, len(source), RESULT_CHARACTERS):
            call_id, arguments = f"{file.stem}_{offset}", json.dumps({"path": file.name, "offset": offset})
            call = {"id": call_id, "type": "function", "function": {"name": "read_0", "arguments": arguments}}
            yield [
                {"role": "assistant", "content": f"Reading on from {offset}.", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "content": source[offset : offset + RESULT_CHARACTERS]},
            ]


def bodies(tokens: int, count_tokens: Callable[[Json], int]) -> Iterator[bytes]:
    """The first has at least `tokens` tokens, and each later one has one more turn."""
    messages: list[Json] = [{"role": "user", "content": "Review this library."}]
    body: Json = {"messages": messages, "tools": TOOLS, "max_tokens": 1}
    history = turns()
    while count_tokens(body) < tokens:
        messages += itertools.chain.from_iterable(itertools.islice(history, 5))
    body["cache_salt"] = uuid.uuid4().hex
    for turn in history:
        yield json.dumps(body).encode()
        messages += turn


def measure(url: str, tokens: int, count: int) -> dict[str, float]:
    seconds = []
    with httpx2.Client(base_url=url, timeout=600, trust_env=False) as client:
        sent = bodies(tokens, lambda body: client.post("/tokenize", json=body).raise_for_status().json()["count"])
        for body in itertools.islice(sent, count + 1):
            start = time.perf_counter()
            reply = client.post("/v1/chat/completions", content=body, headers={"content-type": "application/json"})
            seconds.append(time.perf_counter() - start)
            usage = reply.raise_for_status().json()["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return {"chat_prompt_tokens": usage["prompt_tokens"], "chat_cached_tokens": cached} | _figures("chat", seconds)


async def measure_front(tokenizer_path: str, tokens: int, count: int) -> dict[str, float]:
    args, config = slice_settings(tokenizer_path=tokenizer_path)
    assert config.tokenizer_file
    ready, seconds = Ready("cpu", config.context_len, 1, {}), []
    manager = TokenizerManager(args, config, Tokenizer(config.tokenizer_file), ready, _serialize)
    sent = bodies(tokens, lambda body: manager.chat_processor.count_tokens(read_chat_completion(body, args)[0]))
    gc.freeze()  # as the server does
    for body in itertools.islice(sent, count + 1):
        start = time.process_time()
        chat, _ = read_chat_completion(await read_fields(bytearray(body)), args)
        with await manager.submit_chat(chat):
            seconds.append(time.process_time() - start)
    return {"front_messages": len(chat.conversation.messages)} | _figures("front", seconds)


def _serialize(message: ToScheduler) -> None:
    msgspec.msgpack.encode(message)


def _figures(prefix: str, seconds: list[float]) -> dict[str, float]:
    return {
        f"{prefix}_first_turn_ms": 1e3 * seconds[0],
        f"{prefix}_next_turn_ms": 1e3 * statistics.median(seconds[1:]),
        f"{prefix}_worst_next_turn_ms": 1e3 * max(seconds[1:]),
    }


def main() -> None:
    command = parser(__doc__)
    target = command.add_mutually_exclusive_group(required=True)
    target.add_argument("--url")
    target.add_argument("--tokenizer-path")
    command.add_argument("--tokens", type=int, default=100_000, help="of the conversation before the timed turns")
    command.add_argument("--turns", type=int, default=20)
    options = command.parse_args()
    if options.url:
        record(options.output, measure(options.url, options.tokens, options.turns))
    else:
        record(options.output, asyncio.run(measure_front(options.tokenizer_path, options.tokens, options.turns)))


if __name__ == "__main__":
    main()
