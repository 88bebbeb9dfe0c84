"""The requests of a soak. Each kind sends one request to v41-tiny, and raises if its reply is wrong or lost."""

import base64
import contextlib
import json
import random
from collections.abc import Callable, Iterator
from typing import Any

from testkit.chat import tool, user
from testkit.chat_goldens import chat_as_generate, chat_goldens
from testkit.fixtures import Golden, text_goldens
from testkit.replies import PROMPT_LOGPROBS, ROUTING, assert_exact, check_until_fork, fresh_salt, request_for, shortened
from testkit.server import Server

Json = dict[str, Any]

_PLACES = ("north", "south", "east", "west")
_CALL_RESULTS = ("token_ids", "logprobs")
_SHARED_SALTS, _IMAGE_SALTS = 4, 64


class Requests:
    """With `exact` every reply meets the exact tier. Without, each leaves its golden only at a narrow margin.

    With `same_bits` it also has the bits of that request sent alone to a cold cache.
    """

    def __init__(self, server: Server, exact: bool, same_bits: bool = False) -> None:
        tier = "exact" if exact else "released"
        self._server, self._exact, self._same_bits = server, exact, same_bits
        self._texts, self._chats = list(text_goldens(tier).values()), chat_goldens(tier)
        self._calls = {place: self._call(place, {}) for place in _PLACES}  # made alone, as no golden has a tool
        self._alone = dict(self._run_alone()) if same_bits else {}
        self.errors: list[float] = []  # of the logprobs of replies on their golden paths
        self.kinds: dict[str, tuple[Callable[[random.Random], Json], int]] = {  # each with its share, in percent
            "text": (self.text, 35),
            "streamed": (self.streamed, 15),
            "scored and routed": (self.scored, 5),
            "chat": (self.chat, 15),
            "images": (self.images, 15),
            "tools": (self.tools, 5),
            "disconnected": (self.disconnected, 5),
            "aborted": (self.aborted, 5),
        }

    def text(self, draw: random.Random) -> Json:
        golden, request = _ask(draw, draw.choice(self._texts))
        return self._check(self._server.post("/generate", request), request, golden)

    def streamed(self, draw: random.Random) -> Json:
        golden, request = _ask(draw, draw.choice(self._texts))
        *_, reply = self._server.stream("/generate", request)
        return self._check(reply, request, golden)

    def scored(self, draw: random.Random) -> Json:
        golden, request = _ask(draw, draw.choice(self._texts), **PROMPT_LOGPROBS, **ROUTING)
        return self._check(self._server.post("/generate", request), request, golden)

    def chat(self, draw: random.Random, name: str = "chat", **fields: Any) -> Json:
        whole, _, messages = self._chats[name]
        golden, request = _ask(draw, whole, **fields)
        return self._check(chat_as_generate(self._server, messages, request), request, golden)

    def images(self, draw: random.Random) -> Json:
        """Few salts, since the front keeps an image for each, and that store's filling up would hide a leak."""
        return self.chat(draw, draw.choice(["image1", "image2"]), cache_salt=str(draw.randrange(_IMAGE_SALTS)))

    def tools(self, draw: random.Random) -> Json:
        place = draw.choice(_PLACES)
        choice = self._call(place, _salt(draw))
        (call,) = choice["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"])["gate"] in (place, "main"), call
        assert not self._exact or choice["token_ids"] == self._calls[place]["token_ids"], choice
        assert not self._same_bits or all(choice[key] == self._calls[place][key] for key in _CALL_RESULTS), choice
        return dict(choice["meta_info"])

    def disconnected(self, draw: random.Random) -> Json:
        golden = draw.choice(self._texts)
        request = request_for(golden, **_salt(draw))
        with contextlib.closing(self._server.stream("/generate", request)) as events:
            return self._check_start(next(events), request, golden)

    def aborted(self, draw: random.Random) -> Json:
        golden = draw.choice(self._texts)
        request = request_for(golden, rid=f"{draw.getrandbits(64):016x}", **_salt(draw))
        events = self._server.stream("/generate", request)
        first = next(events)
        self._server.post("/abort_request", {"rid": request["rid"]})
        reply = [first, *events][-1]
        assert reply["meta_info"]["finish_reason"]["type"] in ("abort", "length"), reply
        return self._check_start(reply, request, golden)

    def _call(self, place: str, fields: Json) -> Json:
        gates = {"type": "object", "properties": {"gate": {"enum": [place, "main"]}}, "required": ["gate"]}
        camera = tool("camera", gates | {"additionalProperties": False})
        body = {"messages": [user(f"Look {place}.")], "tools": [camera], "tool_choice": camera, "temperature": 0}
        fields = fields | {"logprobs": True}
        extras = {"parallel_tool_calls": False, "max_tokens": 200, "return_token_ids": True, "return_meta_info": True}
        (choice,) = self._server.post("/v1/chat/completions", body | extras | fields)["choices"]
        assert choice["finish_reason"] == "tool_calls", choice
        return dict(choice)

    def _run_alone(self) -> Iterator[tuple[str, Json]]:
        """The texts come last. One of them is also a chat, and only its run as a text has scores and routing."""
        for golden, _, messages in self._chats.values():
            reply = chat_as_generate(self._server, messages, request_for(golden, **fresh_salt()))
            yield golden.name, reply["meta_info"]
        for golden in self._texts:
            request = request_for(golden, **fresh_salt(), **PROMPT_LOGPROBS, **ROUTING)
            yield golden.name, self._server.post("/generate", request)["meta_info"]

    def _check_start(self, reply: Json, request: Json, golden: Golden) -> Json:
        return self._check(reply, request, shortened(golden, len(reply["output_ids"])))

    def _check(self, reply: Json, request: Json, golden: Golden) -> Json:
        if self._exact:
            assert_exact(reply, request, golden)
        if self._same_bits:
            _assert_same_bits(reply["meta_info"], self._alone[golden.name], request)
        self.errors.extend(check_until_fork(reply, golden))
        return dict(reply["meta_info"])


def _assert_same_bits(meta: Json, alone: Json, request: Json) -> None:
    """The lone reply may be the longer one."""
    own = meta["output_token_logprobs"]
    assert own == alone["output_token_logprobs"][: len(own)], "the output differs from a lone run's"
    if "logprob_start_len" in request:
        assert meta["input_token_logprobs"] == alone["input_token_logprobs"], "the scores differ from a lone run's"
    if "return_routed_experts" in request:
        routing, whole = (base64.b64decode(each["routed_experts"]) for each in (meta, alone))
        assert whole.startswith(routing), "the routing differs from a lone run's"


def _ask(draw: random.Random, whole: Golden, **fields: Any) -> tuple[Golden, Json]:
    golden = shortened(whole, draw.choice([1, 2, 4, 8, 12, 32]))
    return golden, request_for(golden, **_salt(draw) | fields)


def _salt(draw: random.Random) -> Json:
    """Most requests can hit what others have cached. The rest keep the cache evicting."""
    return {"cache_salt": str(draw.randrange(_SHARED_SALTS) if draw.random() < 0.7 else draw.getrandbits(64))}
