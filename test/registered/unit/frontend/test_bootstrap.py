"""How the front of a prefill or decode server reads a request's rooms, and what it tells the other half."""

import asyncio
import unittest

from sgl_engram.frontend.errors import ApiError
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.protocol.messages import BootstrapRoom, Finish, Output, RejectRooms
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

BOOKED = {"input_ids": [5, 6], "bootstrap_host": "localhost", "bootstrap_port": None, "bootstrap_room": 7}
BATCH = {"input_ids": [[5], [6]], "sampling_params": {"n": 2}}


class TestBooking(FrontCase):
    def start(self, disaggregation_mode="decode", **flags):
        super().start(disaggregation_mode=disaggregation_mode, **flags)

    async def generate(self, **changes):
        self.sent.clear()
        with self.manager.bootstrap(BOOKED | changes) as bootstrap:
            return await self.manager.submit(parse_generate(BOOKED | changes).prompts, bootstrap=bootstrap)

    async def test_a_room_for_all_for_each_prompt_or_for_each_sample(self):
        for given, expected in [
            (7, [(7, 0), (7, 1), (7, 2), (7, 3)]),
            ([7, 0], [(7, 0), (7, 1), (0, 0), (0, 1)]),
            ([4, 3, 2, 2**63 - 1], [(4, 0), (3, 0), (2, 0), (2**63 - 1, 0)]),
        ]:
            await self.generate(**BATCH, bootstrap_room=given)
            self.assertEqual([(message.room.number, message.room.index) for message in self.sent], expected)

    async def test_addresses_as_lists_with_the_default_port(self):
        await self.generate(
            **BATCH, bootstrap_room=[1, 2], bootstrap_host=["localhost", "::1"], bootstrap_port=[9, None]
        )
        self.assertEqual(
            [message.room for message in self.sent[::2]],
            [BootstrapRoom(1, "localhost", 9), BootstrapRoom(2, "::1", 8998)],
        )

    async def test_bad_bookings(self):
        for changes, cause in [
            ({"bootstrap_room": None}, "decode server.*router"),
            ({"bootstrap_host": None}, "decode server.*router"),
            ({"bootstrap_room": -1}, "bootstrap_room"),
            ({"bootstrap_room": 2**63}, "bootstrap_room"),
            ({"bootstrap_port": 65536}, "bootstrap_port"),
            ({"bootstrap_room": [1, 1]}, "twice"),
            ({"bootstrap_port": [1, 2]}, "`bootstrap_port` has 2 entries"),
            (BATCH | {"bootstrap_room": [1, 2, 3]}, "3 bootstrap rooms"),
        ]:
            with self.subTest(changes), self.assertRaisesRegex(ValueError, cause):
                await self.generate(**changes)

    async def test_a_whole_server_takes_only_nulls(self):
        self.start("null")
        with self.assertRaisesRegex(ValueError, "--disaggregation-mode"):
            await self.generate()
        await self.generate(bootstrap_room=None, bootstrap_host=None)
        self.assertIsNone(self.sent[0].room)

    async def test_every_refusal_is_passed_on(self):
        self.start(max_queued_requests=2)
        await self.generate()
        for changes, status, seats in [
            ({"priority": "high"}, 400, 1),
            ({"return_routed_experts": True}, 400, 1),
            ({"sampling_params": {"n": 2}}, 503, 2),
        ]:
            with self.assertRaises(ApiError) as raised:
                await self.generate(**changes)
            rooms = [BootstrapRoom(7, "localhost", 8998, seat) for seat in range(seats)]
            self.assertEqual(self.sent, [RejectRooms(rooms, str(raised.exception), status)])

    async def test_so_is_an_abort_before_the_scheduler_has_the_request(self):
        for leaves in (True, False):
            submitting = asyncio.create_task(self.generate())
            await asyncio.sleep(0)
            submitting.cancel() if leaves else await self.manager.admin.abort("")
            await asyncio.wait([submitting])
            self.assertEqual([(type(message), message.status) for message in self.sent], [(RejectRooms, None)])

    async def test_a_prefill_server_computes_the_prompts_results_and_returns_none(self):
        self.start("prefill", enable_return_routed_experts=True)
        generation = await self.generate(return_logprob=True, logprob_start_len=0, return_routed_experts=True)
        (message,) = self.sent
        self.assertEqual((message.logprobs.prompt_start, message.routing_start), (0, 0))
        self.manager.on_outputs([Output(message.id, finish=Finish("length"))])
        meta_info = (await self.manager.replies(generation, batched=False).whole())["meta_info"]
        self.assertEqual((meta_info["input_token_logprobs"], meta_info.get("routed_experts")), ([], None))


if __name__ == "__main__":
    unittest.main()
