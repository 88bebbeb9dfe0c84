"""A large body is parsed in slices, and a large batch is sent in turns. Neither may change what a client gets."""

import asyncio
import base64
import contextlib
import json
import random
import threading
import unittest
from unittest import mock

import orjson

from sgl_engram.entrypoints.http import json_body
from sgl_engram.entrypoints.http.lazy_json import LazyList, encode, fill
from sgl_engram.frontend import routing_rows
from sgl_engram.frontend.errors import RequestError, ServerError
from sgl_engram.frontend.long_text import LongText
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.frontend.thread_pools import ThreadPools, in_thread
from sgl_engram.protocol.channel import STEP_MESSAGES, FrontChannel, SchedulerChannel
from sgl_engram.protocol.messages import Cancel, Failed, Generate
from sgl_engram.protocol.token_ids import TokenIds
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=6, suite="base-a-test-cpu")


def random_json(draw, depth=0):
    """As text, with repeated keys and any spacing."""
    comma = draw.choice([",", " , ", ",\n"])
    kind = "object" if not depth else draw.choice(["number", "text", *["array", "object"] * (depth < 4)])
    if kind == "number":
        return draw.choice(["1", "-70000", "2.5e3", "true", "null"])
    if kind == "text":
        text = "".join(draw.choices('a,"\\[]{}\n漢🦜', k=draw.choice([0, 2, 40])))
        return json.dumps(text, ensure_ascii=draw.random() < 0.5)
    items = [random_json(draw, depth + 1) for _ in range(draw.choice([0, 1, 3, 5]))]
    if kind == "array":
        return f"[{comma.join(items)}]"
    return (
        "{" + comma.join(f"{json.dumps(draw.choice(['', 'a', 'b,', 'c', 'input_ids']))}:{item}" for item in items) + "}"
    )


def read(body):
    return asyncio.run(json_body.read_fields(bytearray(body)))


class TestSlices(unittest.TestCase):
    def test_any_body_reads_as_it_would_whole(self):
        refused = 0
        for seed in range(1500):
            draw = random.Random(seed)
            body = bytearray(random_json(draw).encode())
            if seed % 2:
                at = draw.randrange(len(body))
                body[at : at + draw.randrange(2)] = draw.choice([b"", b",", b"]", b"}", b"[", b'"', b"\\", b"\xff"])
            with mock.patch.object(json_body, "SLICE_BYTES", draw.choice([13, 16, 50])):
                try:
                    expected = json.loads(body.decode())
                    orjson.loads(body)  # a lone surrogate is refused too
                except ValueError:
                    refused += 1
                    self.assertRaises(RequestError, json_body._SlicedParser(body).parse)
                else:
                    self.assertEqual(json_body._SlicedParser(body).parse(), expected, seed)
        self.assertGreater(refused, 300)

    def test_no_call_of_the_parser_gets_much_of_the_body(self):
        fields = {"input_ids": [list(range(10**5))] * 3, "text": "é\n" * 10**6, "x": [{"a": [1.5] * 99}] * 3000}
        with mock.patch.object(orjson, "loads", wraps=orjson.loads) as loads:
            parsed = read(b"\xef\xbb\xbf" + json.dumps(fields).encode())
        self.assertEqual(parsed, fields)
        self.assertEqual(set(map(type, parsed["input_ids"])), {TokenIds})
        self.assertLess(max(len(call.args[0]) for call in loads.call_args_list), 3 * json_body.SLICE_BYTES)

    def test_an_error_names_its_place_or_its_limit(self):
        start = b'{"x":[' + b"1," * 10**5
        for body, cause in (
            (start + b"?]}", f"not valid JSON.* at byte {len(start)}"),
            (start + b'"\xff"]}', f"not UTF-8.* at byte {len(start) + 1}"),
            (start + b'"open', f"not valid JSON.* at byte {len(start)}"),
            (start + b"[" * 1025 + b"1," * 10**5, "depth"),
            (start + b"1," * json_body.MAX_VALUES + b"1]}", "values besides"),
            (b'{"%b":1}' % (b"k" * 2**20), "bytes in one key"),
            (b" " * 2**18 + b"[]", "must be a JSON object"),
        ):
            self.assertRaisesRegex(RequestError, cause, read, body)

    @mock.patch.object(json_body, "MAX_STRING_BYTES", 2**21)
    def test_a_string_is_limited_by_its_widest_character(self):
        for last, limit in (("a", 2**21), ("漢", 2**20), ("🦜", 2**19)):
            text, padding = "a" * (limit - 1) + last, " " * 2**20
            self.assertEqual(read((json.dumps({"text": text}) + padding).encode()), {"text": text})
            with self.assertRaisesRegex(RequestError, f"{limit} characters"):
                read((json.dumps({"text": text + "a"}) + padding).encode())

    def test_an_ordinary_request_does_not_queue_behind_bulky_ones(self):
        gate = threading.Event()
        self.addCleanup(gate.set)

        async def serve(fields, work):
            await json_body.read_fields(bytearray(orjson.dumps(fields)))
            await asyncio.gather(in_thread(work), ThreadPools().tokenize(work, 0))

        async def flood(bulky):
            gate.clear()
            waiting = asyncio.gather(*(serve(bulky, gate.wait) for _ in range(40)))
            await asyncio.sleep(0.2)
            try:
                await asyncio.wait_for(serve({"input_ids": [1] * 10**5}, lambda: None), 20)
            finally:
                gate.set()
                await waiting

        for bulky in ({"text": ["a"] * 2000}, {"text": "a" * 2**20}):
            asyncio.run(flood(bulky))

    def test_ids_that_are_not_plain_integers_are_left_to_the_route(self):
        for odd, outcome in ((8.0, 8), ("8", 8), (2**40, 2**40), (True, None)):
            fields = read(json.dumps({"input_ids": [1] * 10**5 + [odd]}).encode())
            if outcome:
                self.assertEqual(parse_generate(fields).prompts[0].input_ids[-1], outcome)
            else:
                self.assertRaisesRegex(RequestError, r"input_ids\[100000\]", parse_generate, fields)

    def test_lazy_values_encode_as_plain_ones(self):
        ids, data, text = list(range(40_000)), random.Random(0).randbytes(500_001), '"漢\n' * 30_000
        lazy = {"ids": LazyList(TokenIds.of(ids)), "data": LongText.base64(memoryview(data)), "none": LazyList([])}
        content, lazies = LazyList([lazy, {"text": LongText.if_long(text)}, [1]]), []
        pieces = asyncio.run(fill(encode(content, lazies), lazies))
        plain = {"ids": ids, "data": base64.b64encode(data).decode(), "none": []}
        self.assertEqual(json.loads(b"".join(pieces)), [plain, {"text": text}, [1]])
        self.assertLess(max(map(len, pieces)), 400_000)

    @mock.patch.object(routing_rows, "_BLOCK_BYTES", 3 << 17)
    def test_routing_is_cut_anywhere_in_its_blocks(self):
        data, rows = random.Random(0).randbytes(10**6), routing_rows.RoutingRows()
        for start, end in ((0, 7), (7, 900_000), (900_000, None)):
            rows.extend(data[start:end])
        for size in (0, 5, 3 << 17, 800_001, 2 * 10**6):
            self.assertEqual(base64.b64decode(str(rows.base64(size)), validate=True), data[:size])


class TestLargeBatches(FrontCase):
    async def submit_samples(self, prompts, n=1):
        body = {"input_ids": [[5]] * prompts, "sampling_params": {"n": n}}
        return await self.manager.submit(parse_generate(body).prompts)

    async def test_a_batch_that_fills_the_queue_neither_shuts_out_nor_delays_another_request(self):
        with await self.submit_samples(16, 1024), await self.submit_samples(1, 8) as other:
            with self.assertRaisesRegex(ServerError, "queue is full"):
                await self.submit_samples(16, 1024)
            while len(self.sent) < 2**14 + 8:
                before = len(self.sent)
                await asyncio.sleep(0)
                self.assertLessEqual(len(self.sent) - before, 256)
            places = [at for at, message in enumerate(self.sent) if message.id >= 2**14 + 1]
            self.assertEqual([self.sent[at].batch_index for at in places], list(range(len(other.samples))))
        with await self.submit_samples(2):
            self.assertEqual(self.manager._live.excess_over(1), 1)

    async def test_a_batch_is_sent_no_faster_than_the_scheduler_reads(self):
        with mock.patch.object(asyncio.get_running_loop(), "call_later") as call_later:
            await self.submit_samples(1, 1024)
            await asyncio.sleep(0)
        self.assertLess(len(self.sent) / call_later.call_args.args[0], STEP_MESSAGES / 0.05)  # in a step of 50 ms

    async def test_small_requests_still_fill_the_queue(self):
        self.start(max_queued_requests=4)
        for prompts in (4, 1, 1, 1):
            await self.submit_samples(prompts)
        with self.assertRaisesRegex(ServerError, "queue is full"):
            await self.submit_samples(1)

    async def test_ever_smaller_batches_overfill_the_queue_at_most_twice(self):
        self.start(max_queued_requests=256)
        for requests in range(1, 257):
            with contextlib.suppress(ServerError):
                await self.submit_samples(1, 256 // requests)
            if requests == 20:
                await self.submit_samples(1, 2)
        self.assertEqual(len(self.manager._live), 2 * 256)

    async def test_a_client_that_leaves_stops_the_rest_from_being_sent(self):
        with await self.submit_samples(1, 1024):
            pass
        await asyncio.sleep(0.01)
        sent = [message.id for message in self.sent if isinstance(message, Generate)]
        self.assertLess(len(sent), 1024)
        self.assertEqual([key for message in self.sent if isinstance(message, Cancel) for key in message.ids], sent)
        self.assertTrue(self.manager.idle)

    async def test_the_scheduler_takes_a_flood_in_over_several_steps(self):
        self.addCleanup((front := FrontChannel()).close)
        self.addCleanup((scheduler := SchedulerChannel(front.address)).close)
        scheduler.send(Failed("hello"))
        await front.receive(30)
        await self.submit_samples(1)
        for _ in range(3 * STEP_MESSAGES):
            front.send(self.sent[0])
        await asyncio.sleep(0.2)
        steps = []
        while sum(map(len, steps)) < 3 * STEP_MESSAGES:
            steps.append(scheduler.receive(30))
        self.assertLessEqual(max(map(len, steps)), STEP_MESSAGES)
        self.assertEqual(steps[-1][-1], self.sent[0])


if __name__ == "__main__":
    unittest.main()
