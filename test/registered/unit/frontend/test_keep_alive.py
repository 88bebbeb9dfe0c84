"""The events that /generate and /v1/completions send while they have no new token."""

import asyncio
import json
import unittest
from unittest import mock

from benchmark.load_client import _Stream
from sgl_engram.entrypoints.http import exchange, native, openai_completions
from sgl_engram.protocol.messages import Finish, Output, TokenLogprobs
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")


class KeepAliveTest(FrontCase):
    async def open(self, handler, seconds, **fields):
        self.enterContext(mock.patch.object(exchange, "KEEP_ALIVE_SECONDS", seconds))
        self.writes = asyncio.Queue()
        request = exchange.Exchange(fields | {"stream": True}, {}, {}, self.writes.put)
        self.addCleanup(asyncio.create_task(handler(self.manager, request)).cancel)
        self.assertEqual((await self.writes.get())["status"], 200)

    async def event(self):
        return json.loads((await asyncio.wait_for(self.writes.get(), 30))["body"].removeprefix(b"data: "))

    async def test_generate_repeats_what_it_has_and_loses_no_prompt_logprob(self):
        for incremental in (False, True):
            self.start(incremental_streaming_output=incremental)
            await self.open(native.generate, 0.01, input_ids=[[5, 6]], return_logprob=True, logprob_start_len=0)
            event = await self.event()
            self.assertEqual((event["index"], event["text"], event["output_ids"]), (0, "", []))
            for token in (7, 8):
                prompt = [TokenLogprobs(-2.0)] * (token == 7)
                self.manager.on_outputs(
                    [Output(self.sent[0].id, [token], [TokenLogprobs(-1.0)], prompt_logprobs=prompt)]
                )
                while token not in (event := await self.event())["output_ids"]:
                    pass
                self.assertEqual(
                    len(event["meta_info"]["input_token_logprobs"]), 0 if incremental and token == 8 else 2
                )
                idle = await self.event()
                self.assertEqual(idle["output_ids"] if incremental else idle, [] if incremental else event)
            self.manager.on_outputs([Output(self.sent[0].id, [], finish=Finish("length"))])

    async def test_completions_open_at_once(self):
        await self.open(openai_completions.completions, 3600, prompt="Hi", echo=True)
        self.assertEqual((await self.event())["choices"][0]["text"], "")

    async def test_the_load_client_does_not_take_one_for_the_first_token(self):
        stream = _Stream()
        events = [json.dumps({"meta_info": {"completion_tokens": count}}).encode() for count in (0, 1)]
        stream.on_body(b"".join(b"data: %b\n\n" % event for event in events))
        self.assertEqual(stream.first[1], events[1])


if __name__ == "__main__":
    unittest.main()
