"""SGLang's flags for truncation, stream events and chat defaults."""

import asyncio
import unittest
from unittest import mock

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.supervisor import running
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.protocol.messages import Finish, Output
from testkit.fixtures import TINY_CHECKPOINT
from testkit.front_case import FrontCase
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class ServingFlagsTest(FrontCase):
    async def generate(self, ids, **sampling):
        self.generation = await self.manager.submit(
            parse_generate({"input_ids": ids, "sampling_params": sampling}).prompts
        )
        return self.sent[-1]

    async def test_truncation_keeps_the_start_of_a_prompt_and_shortens_the_reply(self):
        ids = list(range(10, 50))
        self.start(context_length=16)
        with self.assertRaisesRegex(ValueError, "16"):
            await self.generate(ids)
        self.start(context_length=16, allow_auto_truncate=True)
        for length, wanted, kept, allowed in ((40, 8, 15, 1), (10, 8, 10, 6), (10, 2, 10, 2), (40, 0, 16, 0)):
            sent = await self.generate(ids[:length], max_new_tokens=wanted)
            self.assertEqual((sent.input_ids, sent.sampling.max_new_tokens), (ids[:kept], allowed))
        self.assertEqual(
            len((await self.submit({"messages": [{"role": "user", "content": "a b " * 20}]})).input_ids), 15
        )

    async def test_a_stream_gets_its_first_token_at_once_and_then_intervals(self):
        self.start(stream_interval=4)
        sent, sizes = await self.generate([5], max_new_tokens=11), []

        async def read():
            async for (sample,) in self.generation:
                sizes.append(len(sample.read().token_ids))

        reading = asyncio.create_task(read())
        for step in range(11):
            self.manager.on_outputs([Output(sent.id, [20], finish=Finish("length") if step == 10 else None)])
            await asyncio.sleep(0)
        await reading
        self.assertEqual(sizes, [1, 4, 4, 2])

    async def test_chat_defaults_give_way_to_a_request(self):
        switches = {"chat_template_kwargs": {"thinking": False}}, {"reasoning_effort": "none"}, {"reasoning_effort": 7}
        asked = {"chat_template_kwargs": {"thinking": True, "reasoning_effort": 30}}
        expected = [(await self.submit(HELLO | switch)).input_ids for switch in (asked, *switches)]
        self.assertEqual(len(set(map(tuple, expected))), 3)
        self.start(default_chat_template_kwargs='{"enable_thinking": true, "reasoning_effort": 30}')
        self.assertEqual([(await self.submit(HELLO | switch)).input_ids for switch in ({}, *switches)], expected)

    async def test_a_bad_chat_default_stops_the_launch_before_the_weights_load(self):
        self.enterContext(mock.patch.dict("os.environ", ENVIRONMENT | {"PARROT_START": "hang"}))
        for text, cause in (('{"thinkng": true}', "thinkng"), ('{"reasoning_effort": "much"}', "much")):
            with self.assertRaisesRegex(StartupError, f"--default-chat-template-kwargs.*{cause}"):
                async with running(ServerArgs(model_path=str(TINY_CHECKPOINT), default_chat_template_kwargs=text)):
                    pass


if __name__ == "__main__":
    unittest.main()
