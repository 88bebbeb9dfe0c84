"""Two prefill and two decode servers change weights under traffic. No reply with status 200 mixes two sets."""

import functools
import itertools
import random
import tempfile
import threading
import time
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from testkit.fixtures import EXACT_TOLERANCE, TINY_CHECKPOINT, text_goldens
from testkit.fleet import Pair, half, start_together, wait_until_idle
from testkit.in_process import InProcess
from testkit.processes import wait_until
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import PROMPT_LOGPROBS, greedy, output_logprobs, prompt_logprobs
from testkit.trainer import read_tensors, retrained, write_checkpoint

register_cpu_ci(est_time=25, suite="base-b-test-cpu")

LONG = text_goldens()["len700"].input_ids
PROMPTS = [LONG[:length] for length in (3, 17, 40, 70)]  # each finds the pages of those before it


class FleetCase(unittest.TestCase):
    SERVERS_OF_EACH_KIND = 1
    DECODE_SLOTS = 1

    @classmethod
    def setUpClass(cls):
        tensors, folder = read_tensors(TINY_CHECKPOINT), cls.enterClassContext(tempfile.TemporaryDirectory())
        other = retrained(tensors) | {"embed.weight": tensors["embed.weight"]}
        cls.weights = {"a": TINY_CHECKPOINT, "b": write_checkpoint(folder, TINY_CHECKPOINT, other)}
        halves = [
            each
            for _ in range(cls.SERVERS_OF_EACH_KIND)
            for each in (
                half("prefill", "--page-size", 8, "--chunked-prefill-size", 32),
                half("decode", "--page-size", 8, slots=cls.DECODE_SLOTS),
            )
        ]
        cls.servers = start_together(cls.enterClassContext, *halves)
        cls.prefill, cls.decode = cls.servers[:2]
        cls.pair, cls.pool = Pair(cls.prefill, cls.decode), cls.enterClassContext(ThreadPoolExecutor(16))
        cls.oracles = {name: InProcess(folder, dtype="float32") for name, folder in cls.weights.items()}

    def setUp(self):
        for server in self.servers:
            server.post("/pause_generation", {"mode": "abort"})
            self.update(server, "a")
            server.post("/continue_generation")

    def tearDown(self):
        wait_until_idle(*self.servers)

    def update(self, server, name, labelled=True):
        label = {"weight_version": name} if labelled else {}
        server.post("/update_weights_from_disk", {"model_path": str(self.weights[name])} | label)

    def ask(self, prompt, tokens=3, pair=None, **fields):
        return prompt, (pair or self.pair).both("/generate", greedy(prompt, tokens, **fields))[1]

    @classmethod
    @functools.cache
    def scores(cls, name, ids):
        return np.array(cls.oracles[name].generate(ids, 0, prompt_start=0).prompt_logprobs)

    def weights_of(self, prompt, response):
        """Those that a whole server would have needed for each logprob, without repeats: "a", "ab" and so on."""
        self.assertEqual(response.status, 200, response.body)
        reply = response.json()
        got = output_logprobs(reply)
        if reply["meta_info"].get("input_token_logprobs"):
            got = np.concatenate([prompt_logprobs(reply, prompt), got])
        expected = {name: self.scores(name, (*prompt, *reply["output_ids"]))[-len(got) :] for name in self.weights}
        fits = [
            "".join(name for name in expected if abs(expected[name][at] - value) <= EXACT_TOLERANCE) or "?"
            for at, value in enumerate(got)
        ]
        return "".join(name for name, _ in itertools.groupby(fit for fit in fits if len(fit) == 1))


class TestOnePair(FleetCase):
    def test_updates_with_labels_under_traffic(self):
        stop, answers = threading.Event(), []

        def client(prompt):
            while not stop.is_set():
                answers.append(self.ask(prompt))

        def await_successes():
            before = len(answers)
            wait_until(lambda: sum(response.status == 200 for _, response in answers[before:]) >= 3)

        clients = [self.pool.submit(client, prompt) for prompt in PROMPTS * 2]
        try:
            for name in "ba":
                await_successes()
                for server in (self.prefill, self.decode):
                    self.update(server, name)
            await_successes()
        finally:
            stop.set()
            for each in clients:
                each.result()
        for prompt, response in answers:
            if response.status == 200:
                self.assertEqual(self.weights_of(prompt, response), response.json()["meta_info"]["weight_version"])
            else:
                self.assertIn(b"differ in --weight-version", response.body)

    def test_retraction_with_one_request_queued_on_decode_and_one_half_run(self):
        self.pool.submit(self.ask, PROMPTS[0], 3000, rid="holds the only slot")
        wait_until(lambda: self.decode.load()["num_running_reqs"])
        handed_over = self.decode.load()["num_finished_handoffs"]
        queued = self.pool.submit(self.ask, PROMPTS[3], **PROMPT_LOGPROBS)
        wait_until(lambda: self.decode.load()["num_finished_handoffs"] > handed_over)
        received = self.decode.load()["handoff_bytes"]
        half_run = self.pool.submit(self.ask, LONG)
        wait_until(lambda: self.decode.load()["handoff_bytes"] > received)
        for step in (
            lambda server: server.post("/pause_generation", {"mode": "retract"}),
            lambda server: server.post("/abort_request", {"rid": "holds"}),
            lambda server: self.update(server, "b"),
            lambda server: server.post("/continue_generation"),
        ):
            step(self.prefill), step(self.decode)
        self.assertEqual([self.weights_of(*each.result()) for each in (queued, half_run)], ["b", "b"])

    def test_checkpoints_that_share_their_embedding_and_have_no_labels(self):
        self.update(self.decode, "b", labelled=False)
        _, refused = self.ask(PROMPTS[3])
        self.assertEqual((refused.status, b"differ in model weights" in refused.body), (502, True))
        self.update(self.prefill, "b", labelled=False)
        self.assertEqual(self.weights_of(*self.ask(PROMPTS[3])), "b")

    def test_requests_wait_while_both_are_paused_and_only_one_is_updated(self):
        for name, (first, second) in zip("ba", itertools.permutations((self.prefill, self.decode)), strict=True):
            for server in (first, second):
                server.post("/pause_generation", {"mode": "retract"})
            self.update(first, name)
            asked = [self.pool.submit(self.ask, prompt) for prompt in PROMPTS[:2]]
            wait_until(lambda asked=asked: self.decode.load()["num_handoffs"] == 2 or asked[0].done())
            self.update(second, name)
            for server in (first, second):
                server.post("/continue_generation")
            self.assertEqual([self.weights_of(*each.result()) for each in asked], [name] * 2)

    def test_requests_between_two_calls_to_begin_an_update_wait(self):
        self.decode.post("/begin_weight_update")
        asked = self.pool.submit(self.ask, PROMPTS[1])
        wait_until(lambda: self.prefill.load()["num_handoffs"])
        self.prefill.post("/begin_weight_update")
        for server in (self.prefill, self.decode):
            self.update(server, "b")
            server.post("/end_weight_update")
        self.assertEqual(self.weights_of(*asked.result()), "b")


@nightly_on_cpu()
class TestRandomOrders(FleetCase):
    SERVERS_OF_EACH_KIND = DECODE_SLOTS = 2

    def play(self, seed, actions):
        """Odd seeds use no labels. Only `in_place` may leave old state in use, so no update falls in such a pause."""
        draw, paused, asked, labelled = random.Random(seed), {}, {}, seed % 2 == 0
        pairs = [Pair(*servers) for servers in itertools.product(self.servers[::2], self.servers[1::2])]
        newest = "a"
        for _ in range(actions):
            server = draw.choice(self.servers)
            match draw.choices(["ask", "train", "update", "pause", "continue", "abort"], [10, 1, 6, 2, 5, 1])[0]:
                case "ask" if sum(not each.done() for each in asked.values()) < 16:
                    rid, fields = uuid.uuid4().hex, draw.choice([{}, PROMPT_LOGPROBS])
                    request = draw.choice(PROMPTS), draw.choice([1, 3, 8]), draw.choice(pairs)
                    asked[rid] = self.pool.submit(self.ask, *request, rid=rid, **fields)
                case "train":
                    newest = "b" if newest == "a" else "a"
                case "update":
                    for each in draw.sample(self.servers, draw.choice([1, 4])):
                        if paused.get(each.port) != "in_place":
                            self.update(each, newest, labelled)
                case "pause":
                    paused[server.port] = draw.choice(["retract", "retract", "in_place", "abort"])
                    server.post("/pause_generation", {"mode": paused[server.port]})
                case "continue":
                    paused.pop(server.port, None)
                    server.post("/continue_generation")
                case "abort" if asked:
                    server.post("/abort_request", {"rid": draw.choice(list(asked)[-4:])})
            time.sleep(draw.random() * 0.05)
        for server in self.servers:
            server.post("/continue_generation")
        return [self.check(*each.result(), labelled) for each in asked.values()]

    def check(self, prompt, response, labelled):
        """Returns the weights that answered, if any did."""
        if response.status != 200:
            self.assertRegex(response.body, b"the servers differ in (--weight-version|model weights)")
            return None
        if not response.json()["output_ids"]:
            return None
        used, info = self.weights_of(prompt, response), response.json()["meta_info"]
        self.assertNotIn("?", used)
        self.assertLessEqual(len(used), 1 + info["num_retractions"], used)  # a retracted request keeps its tokens
        if labelled and info["finish_reason"]["type"] != "abort":
            self.assertEqual(used[-1], info["weight_version"])
        return used

    def test_seeded_orders(self):
        answered = []
        for seed in range(2, 6):
            with self.subTest(seed=seed):
                self.setUp()
                answered += self.play(seed, 150)
                wait_until_idle(*self.servers)
        print(f"{len(answered)} requests, of which {sum(map(bool, answered))} were answered")
        self.assertLessEqual({"a", "b"}, set(answered))


if __name__ == "__main__":
    unittest.main()
