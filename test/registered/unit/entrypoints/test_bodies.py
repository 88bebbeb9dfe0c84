"""The limit on all bodies together."""

import asyncio
import unittest
from unittest import mock

from starlette.requests import ClientDisconnect, Request

from sgl_engram.entrypoints.http import bodies
from sgl_engram.frontend.errors import ServerError
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


class BodiesTest(unittest.IsolatedAsyncioTestCase):
    def setUp(self):
        self.enterContext(mock.patch.object(bodies, "MAX_TOTAL_BODY_BYTES", 100))
        self.buffers = bodies.BodyBuffers()

    async def upload(self, size, finished=False, parsed=None):
        messages = asyncio.Queue()

        async def read():
            async with self.buffers.receive(Request({"type": "http", "headers": []}, messages.get)) as body:
                if parsed:
                    await parsed.wait()
                return body

        task = asyncio.create_task(read())
        await self.send(messages, size, finished)
        return messages, task

    async def send(self, messages, size, finished):
        messages.put_nowait({"type": "http.request", "body": b"x" * size, "more_body": not finished})
        await asyncio.sleep(0.01)

    async def test_the_largest_stalled_body_makes_room_for_a_small_one(self):
        (more, medium), (_, large) = await self.upload(40), await self.upload(55)
        _, small = await self.upload(10, finished=True)
        self.assertEqual(await small, b"x" * 10)
        with self.assertRaisesRegex(ServerError, "100 bytes together"):
            await asyncio.wait_for(large, 30)
        await self.send(more, 60, finished=True)
        self.assertEqual(await medium, b"x" * 100)

    async def test_a_body_that_is_itself_the_largest_is_refused_and_never_cut(self):
        (_, stalled), (_, large) = await self.upload(40), await self.upload(70, finished=True)
        self.assertEqual((large.exception().status, stalled.done()), (503, False))

    async def test_bodies_that_wait_to_be_parsed_count_but_leave_room_for_small_ones(self):
        self.enterContext(mock.patch.object(bodies, "MAX_TOTAL_BODY_BYTES", 2560))
        parsed = asyncio.Event()
        tasks = [(await self.upload(size, True, parsed))[1] for size in (2000, 600, 500, 240, 10)]
        parsed.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        self.assertEqual([getattr(each, "status", 200) for each in outcomes], [200, 503, 503, 200, 200])
        self.assertEqual(len(await (await self.upload(2560, finished=True))[1]), 2560)

    async def test_every_ending_returns_its_room(self):
        messages, left = await self.upload(90)
        messages.put_nowait({"type": "http.disconnect"})
        with self.assertRaises(ClientDisconnect):
            await left
        (await self.upload(90))[1].cancel()
        for _ in range(2):
            self.assertEqual(len(await (await self.upload(100, finished=True))[1]), 100)


if __name__ == "__main__":
    unittest.main()
