"""Asking any chat route, streamed or not, and reading its reply into one shape."""

import json
from dataclasses import dataclass, field


@dataclass
class ChatReply:
    """Of Responses and Messages, only `raw` is filled in: the final response, or the usage."""

    raw: dict = field(default_factory=dict)
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    logprobs: list = field(default_factory=list)
    dropped: int = 0


def events(server, route, body):
    """Yields the JSON of each event. Closing the generator disconnects."""
    return server.stream(route, body, ends_with_done=route not in ("/v1/responses", "/v1/messages"))


def ask(server, route, body, stream):
    replies = list(events(server, route, body)) if stream else [server.post(route, body | {"stream": False})]
    if route == "/v1/responses":
        return ChatReply(replies[-1]["response"] if stream else replies[0])
    if route == "/v1/messages":
        return ChatReply(replies[-2] if stream else replies[0])
    reply = ChatReply()
    for choice in (choice for each in replies for choice in each["choices"]):
        message = choice["delta" if stream else "message"]
        reply.reasoning += message.get("reasoning_content") or ""
        reply.text += message.get("content") or ""
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        reply.calls += [(function["name"], json.loads(function["arguments"])) for function in functions]
        reply.logprobs += [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content", ())]
        reply.dropped += choice.get("dropped_tool_calls", 0)
    return reply
