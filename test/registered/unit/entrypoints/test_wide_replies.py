"""A reply with many logprobs, or one that is not read, must not keep the front from its other clients."""

import asyncio
import contextlib
import json
import socket
import tracemalloc
import unittest
from unittest import mock

from sgl_engram.entrypoints.http import chat, exchange, native, openai_completions, responses
from sgl_engram.frontend import pace
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.protocol import listening
from testkit.front_case import FrontCase
from testkit.parrot_scheduler import Parrot
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

TOKENS, TOP = 40, 50
SAYS = {"cache_salt": "say 300", "priority": TOKENS}  # all in one step
TALK = [{"role": "user", "content": "hi"}]
SCORED = {"return_logprob": True, "top_logprobs_num": TOP, "return_text_in_logprobs": True}
CALLS = [
    (
        native.generate,
        {"input_ids": [5] * TOKENS, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 1}} | SCORED,
    ),
    (openai_completions.completions, {"prompt": [5], "logprobs": TOP, "max_tokens": TOKENS}),
    (chat.chat_completions, {"messages": TALK, "logprobs": True, "top_logprobs": TOP, "max_tokens": TOKENS}),
    (responses.create, {"input": TALK, "top_logprobs": TOP, "max_output_tokens": TOKENS}),
]


class TestWideReplies(FrontCase):
    async def answer(self, handler, fields):
        """The writes, and the most tokens that were spelled between two turns of the event loop."""
        writes, most = [], 0

        async def send(message):
            writes.append(message.get("body", b""))

        self.sent.clear()
        answering = asyncio.create_task(handler(self.manager, exchange.Exchange(fields | SAYS, {}, {}, send)))
        while not self.sent and not answering.done():
            await asyncio.sleep(0.001)
        tokenizer = self.manager.tokenizer
        with mock.patch.object(tokenizer, "token_bytes", wraps=tokenizer.token_bytes) as spell:
            self.manager.on_outputs([Parrot(message, 1).step() for message in self.sent])
            while not answering.done():
                before = spell.call_count
                await asyncio.sleep(0)
                most = max(most, spell.call_count - before)
            self.assertGreaterEqual(spell.call_count, (TOKENS - 1) * TOP)
        await answering
        return writes, most

    @mock.patch.object(pace, "TURN_SECONDS", 0)
    @mock.patch.object(exchange, "WRITE_BYTES", 4096)
    async def test_every_route_gives_way_between_positions(self):
        for handler, fields in CALLS:
            for stream in (False, True):
                with self.subTest(handler.__name__, stream=stream):
                    writes, most = await self.answer(handler, fields | {"stream": stream})
                    self.assertLessEqual(most, 4 * TOP)
                    self.assertLess(max(map(len, writes)), 2 * 4096)
                    for line in b"".join(writes).splitlines():
                        if not line.startswith((b"event:", b"data: [DONE]")) and line:
                            json.loads(line.removeprefix(b"data: "))

    async def test_logprobs_that_wait_to_be_read_are_kept_small(self):
        wide = CALLS[0][1] | {"top_logprobs_num": 1000}
        with await self.manager.submit(parse_generate(wide).prompts):
            tracemalloc.start()
            self.addCleanup(tracemalloc.stop)
            self.manager.on_outputs([Parrot(self.sent[0], 1).step()])
            self.assertLess(tracemalloc.get_traced_memory()[0], 16 * TOKENS * 1000)


class TestUnreadReplies(unittest.TestCase):
    def test_a_peer_that_takes_nothing_is_cut_off(self):
        with contextlib.ExitStack() as stack, mock.patch.object(listening, "UNREAD_SECONDS", 0.2):
            listener = stack.enter_context(listening.listen("127.0.0.1", 0))
            stack.enter_context(socket.create_connection(listener.getsockname()))
            served = stack.enter_context(listener.accept()[0])
            served.settimeout(30)
            with self.assertRaises(OSError) as raised:
                while True:
                    served.sendall(bytes(2**20))
        self.assertIsNotNone(raised.exception.errno)  # the kernel's error, and not the end of the test's patience


if __name__ == "__main__":
    unittest.main()
