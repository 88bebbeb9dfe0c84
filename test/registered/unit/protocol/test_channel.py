import asyncio
import contextlib
import os
import subprocess
import sys
import unittest

from sgl_engram.protocol.channel import BURST_BYTES, FrontChannel, SchedulerChannel
from sgl_engram.protocol.messages import Cancel, Failed, Generate, Output, Outputs, SamplingParams
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

SPEAK_AS = """
import os, sys
from sgl_engram.protocol.channel import SchedulerChannel
from sgl_engram.protocol.messages import Failed
os.seteuid(int(sys.argv[2]))
channel = SchedulerChannel(sys.argv[1])
channel.send(Failed(sys.argv[2]))
channel.close()
"""


class ChannelTest(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        self.front = self.enterContext(contextlib.closing(FrontChannel()))

    async def connect(self):
        scheduler = self.enterContext(contextlib.closing(SchedulerChannel(self.front.address)))
        scheduler.send(Failed("hello"))
        self.assertEqual(await self.front.receive(30), [Failed("hello")])
        return scheduler

    async def test_messages_reach_the_scheduler_whole_and_in_order(self):
        scheduler = await self.connect()
        self.assertEqual(scheduler.receive(0), [])
        self.assertEqual(scheduler.receive(0.01), [])
        sent = [Generate(1, [5] * 1000, SamplingParams(3, logit_bias={7: -1.5}, stop_token_ids=(1,))), Cancel([1])] * 2
        for message in sent:
            self.front.send(message)
        received = []
        while len(received) < len(sent):
            received += scheduler.receive(30)
        self.assertEqual(received, sent)

    async def test_a_front_that_does_not_read_neither_blocks_the_scheduler_nor_loses_anything(self):
        scheduler = await self.connect()
        for index in range(5000):
            scheduler.send(Outputs([Output(index, routing=bytes(1000))]))
        ids = []
        while len(ids) < 5000 and (messages := await self.front.receive(30)):
            ids += [message.outputs[0].id for message in messages]
        self.assertEqual(ids, list(range(5000)))

    async def test_large_messages_are_taken_one_at_a_time(self):
        scheduler = await self.connect()
        for index in range(3):
            scheduler.send(Outputs([Output(index, routing=bytes(BURST_BYTES))]))
        await asyncio.sleep(0.1)
        self.assertEqual([len(await self.front.receive(30)) for _ in range(3)], [1, 1, 1])

    async def test_sending_to_a_peer_that_has_gone_does_nothing(self):
        (await self.connect()).close()
        await asyncio.sleep(0.05)
        self.front.send(Cancel([1]))
        self.assertEqual(await self.front.receive(0), [])

    @unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")
    async def test_other_users_are_turned_away(self):
        for user in ("65534", "0"):
            subprocess.run([sys.executable, "-c", SPEAK_AS, self.front.address, user], check=True)
        self.assertEqual(await self.front.receive(30), [Failed("0")])


if __name__ == "__main__":
    unittest.main()
