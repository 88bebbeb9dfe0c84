"""Times one more turn of an agent's long conversation, from sending the body to its first token.

python -m benchmark.agent_turn --url http://127.0.0.1:30000 [--tokens 100000] [--turns 20] [--output FILE]

The server needs --enable-cache-report. Each turn adds a call and its result, some 1,000 characters of Python's own
library, and asks for one token.
"""

import itertools
import json
import statistics
import sysconfig
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2

from benchmark.record import parser, record

RESULT_CHARACTERS = 1000
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "offset": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": f"read_{at}", "description": "Reads a file.", "parameters": PARAMETERS}}
    for at in range(20)
]


def turns() -> Iterator[list[dict[str, Any]]]:
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = file.read_text(encoding="utf-8")
        for offset in range(0, len(source), RESULT_CHARACTERS):
            call_id, arguments = f"{file.stem}_{offset}", json.dumps({"path": file.name, "offset": offset})
            call = {"id": call_id, "type": "function", "function": {"name": "read_0", "arguments": arguments}}
            yield [
                {"role": "assistant", "content": f"Reading on from {offset}.", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "content": source[offset : offset + RESULT_CHARACTERS]},
            ]


def measure(url: str, tokens: int, count: int) -> dict[str, float]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Review this library."}]
    body = {"messages": messages, "tools": TOOLS, "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
    history, seconds = turns(), []
    with httpx2.Client(base_url=url, timeout=600, trust_env=False) as client:
        while (
            client.post("/tokenize", json=body | {"cache_salt": "sizing"}).raise_for_status().json()["count"] < tokens
        ):
            messages += itertools.chain.from_iterable(itertools.islice(history, 5))
        for turn in itertools.islice(history, count + 1):
            messages += turn
            content, start = json.dumps(body).encode(), time.perf_counter()
            reply = client.post("/v1/chat/completions", content=content, headers={"content-type": "application/json"})
            seconds.append(time.perf_counter() - start)
            usage = reply.raise_for_status().json()["usage"]
    return {
        "chat_messages": len(messages),
        "chat_prompt_tokens": usage["prompt_tokens"],
        "chat_cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        "chat_first_turn_ms": 1e3 * seconds[0],
        "chat_next_turn_ms": 1e3 * statistics.median(seconds[1:]),
        "chat_worst_next_turn_ms": 1e3 * max(seconds[1:]),
    }


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--url", required=True)
    command.add_argument("--tokens", type=int, default=100_000, help="of the conversation before the timed turns")
    command.add_argument("--turns", type=int, default=20)
    options = command.parse_args()
    record(options.output, measure(options.url, options.tokens, options.turns))


if __name__ == "__main__":
    main()
