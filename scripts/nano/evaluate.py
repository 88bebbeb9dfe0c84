"""Asks a served v41-nano newly drawn questions, and counts the replies that are exactly right."""

import argparse
import asyncio
import base64
import io
import json
import random
from typing import Any

import PIL.Image

from scripts.nano import lessons
from scripts.nano.pictures import COLOURS
from sgl_engram import Engine
from sgl_engram.chat.conversation import Conversation, ImagePart, Message

Json = dict[str, Any]


def questions(rng: random.Random, count: int) -> dict[str, list[Conversation]]:
    """`count` conversations for each kind of reply, which is named by its reasoning. Each ends with that reply."""
    found: dict[str, list[Conversation]] = {}
    for _ in range(100 * count):
        drawn = lessons.conversation(rng)
        end = rng.choice([at for at, message in enumerate(drawn.messages, 1) if lessons.is_taught(message)])
        asked = Conversation(drawn.messages[:end], drawn.tools, drawn.thinking, drawn.effort)
        found.setdefault(asked.messages[-1].reasoning, []).append(asked)
    return {kind: conversations[:count] for kind, conversations in sorted(found.items())}


def _part(rng: random.Random, part: str | ImagePart) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file, size = io.BytesIO(), rng.choice([(8, 8), (64, 64), (100, 100), (640, 480), (90, 160)])
    PIL.Image.new("RGB", size, rng.choice(COLOURS[part.source or ""])).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _message(rng: random.Random, message: Message) -> Json:
    sent: Json = {"role": message.role, "content": [_part(rng, part) for part in message.parts]}
    if message.role == "tool":
        sent["tool_call_id"] = message.call_id
    if message.role == "assistant":
        sent["reasoning_content"] = message.reasoning
        sent["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return sent


async def _is_answered(engine: Engine, rng: random.Random, conversation: Conversation, temperature: float) -> bool:
    *history, wanted = conversation.messages
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in conversation.tools]
    reply = await engine.async_chat(
        [_message(rng, message) for message in history],
        tools=[{"type": "function", "function": function} for function in functions],
        reasoning_effort=conversation.effort if conversation.thinking else "none",
        temperature=temperature,
        seed=rng.randrange(2**31),
        max_tokens=100,
    )
    message = reply["choices"][0]["message"]
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls") or []]
    actual = message["content"] or "", calls
    expected = "".join(map(str, wanted.parts)), [(call.name, json.loads(call.arguments)) for call in wanted.calls]
    if actual != expected:
        print(f"  after {history[-1].parts}: {actual}")
    return actual == expected


async def _report(engine: Engine, count: int, temperature: float) -> None:
    rng = random.Random("evaluation")
    for kind, conversations in questions(rng, count).items():
        marks = await asyncio.gather(*(_is_answered(engine, rng, asked, temperature) for asked in conversations))
        print(f"{sum(marks)} of {len(marks)}: {kind}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.nano.evaluate", description=__doc__)
    parser.add_argument("--model-path", help="by default, the v41-nano in the package")
    parser.add_argument("--dtype")
    parser.add_argument("--speculative-algorithm")
    parser.add_argument("--count", type=int, default=50, help="questions for each kind of reply")
    parser.add_argument("--temperature", type=float, default=1)
    flags = vars(parser.parse_args())
    count, temperature = flags.pop("count"), flags.pop("temperature")
    with Engine(**flags, log_level="warning") as engine:
        asyncio.run(_report(engine, count, temperature))


if __name__ == "__main__":
    main()
