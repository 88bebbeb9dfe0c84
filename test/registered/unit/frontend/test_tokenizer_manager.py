"""`TokenizerManager` with the test in the scheduler's place."""

import asyncio
import base64
import random
import threading
import unittest
from array import array
from unittest import mock

import tokenizers

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import RequestError, ServerError
from sgl_engram.frontend.requests import Prompt, SamplingOptions, parse_generate
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.messages import Cancel, Finish, Generate, Load, LogprobParams, Output, Ready, SamplingParams
from testkit.fixtures import TINY_CHECKPOINT
from testkit.parrot_scheduler import Parrot
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

CONFIG = ModelConfig.load(ServerArgs(model_path=str(TINY_CHECKPOINT)))
TOKENIZER = Tokenizer(CONFIG.tokenizer_file)
LIBRARY = tokenizers.Tokenizer.from_file(str(CONFIG.tokenizer_file))
ROW_WIDTH = CONFIG.num_layers * CONFIG.experts_per_token
EOS = 1


def sampling(**options):
    return {"input_ids": [5, 6], "sampling_params": options}


class ManagerCase(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)
        self.start(enable_return_routed_experts=True)

    def start(self, tokenizer=TOKENIZER, pool_tokens=10**6, **flags):
        self.sent = []
        args = ServerArgs(model_path="m", **flags)
        self.manager = TokenizerManager(args, CONFIG, tokenizer, Ready("cpu", pool_tokens, 8, {}), self.sent.append)

    async def submit(self, body):
        request = parse_generate(body)
        self.sent.clear()
        self.generation = await self.manager.submit(request.prompts)
        self.parrots = [Parrot(message, ROW_WIDTH) for message in self.sent]
        return self.manager.replies(self.generation, request.batched)

    def step(self):
        outputs = [parrot.step() for parrot in self.parrots]
        self.parrots = [parrot for parrot, output in zip(self.parrots, outputs) if not output.finish]
        self.manager.on_outputs(outputs)

    async def generate(self, body):
        replies = await self.submit(body)
        while self.parrots:  # as a real scheduler does, the parrots go on for a while after a cancel
            self.step()
        return await replies.whole()

    async def assert_refused(self, body, cause):
        with self.subTest(cause=cause, body=str(body)[:150]):
            self.sent.clear()
            with self.assertRaisesRegex(RequestError, cause):
                await self.submit(body)
            self.assertEqual(self.sent, [])


class RequestsTest(ManagerCase):
    async def test_every_field_reaches_the_scheduler(self):
        shared = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "min_new_tokens": 2, "max_new_tokens": 9}
        shared |= {"frequency_penalty": 0.25, "presence_penalty": -1, "repetition_penalty": 1.5}
        body = sampling(**shared, sampling_seed=-1, logit_bias={"3": 2}, stop_token_ids=[9, 4], n=2)
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3, "token_ids_logprob": [8]}
        await self.submit(body | {"return_routed_experts": True, "routed_experts_start_len": 1, "priority": -4})
        self.assertEqual(len(self.sent), 2)
        for index, message in enumerate(self.sent):
            params = SamplingParams(
                **shared, seed=2**63 - 1, sample_index=index, logit_bias={3: 2.0}, stop_token_ids=(EOS, 4, 9)
            )
            self.assertEqual(
                message, Generate(message.id, [5, 6], params, LogprobParams(0, 3, (8,)), 1, "", -4, batch_index=index)
            )

    async def test_either_name_chooses_the_data_parallel_rank(self):
        self.start(tp_size=2, attn_dp_size=2)
        await self.submit({"input_ids": [[5], [6], [7]], "routed_dp_rank": [1, 0, None]})
        self.assertEqual([message.dp_rank for message in self.sent], [1, 0, None])
        await self.submit({"input_ids": [5], "data_parallel_rank": 1})
        self.assertEqual(self.sent[0].dp_rank, 1)

    async def test_speculation_is_reported(self):
        replies = await self.submit(sampling())
        key = self.sent[0].id
        self.manager.on_outputs(
            [Output(key, [5] * 6, verifies=2, verified_tokens=5), Output(key, finish=Finish("length"))]
        )
        meta_info = (await replies.whole())["meta_info"]
        self.assertEqual((meta_info["spec_verify_ct"], meta_info["spec_accept_length"]), (2, 2.5))
        load = Load(**dict.fromkeys(Load.__struct_fields__, 0) | {"num_verifies": 4, "num_verified_tokens": 6})
        with mock.patch.object(self.manager, "load", mock.AsyncMock(return_value=load)):
            self.assertEqual((await self.manager.server_info())["internal_states"][0]["avg_spec_accept_length"], 1.5)

    async def test_nulls_and_unknown_fields_change_nothing(self):
        await self.submit(sampling(sampling_seed=1))
        (plain,) = self.sent
        body = dict.fromkeys([*Prompt.__struct_fields__, "stream", "image_data"]) | {"added_by_a_router": 1}
        await self.submit(body | sampling(**dict.fromkeys(SamplingOptions.__struct_fields__) | {"sampling_seed": 1}))
        self.assertEqual(self.sent, [Generate(self.sent[0].id, [5, 6], plain.sampling)])
        self.assertEqual(plain.sampling, SamplingParams(128, seed=1, stop_token_ids=(EOS,)))

    async def test_a_batch_takes_shared_or_separate_values(self):
        body = {"input_ids": [[5], [6, 7]], "sampling_params": [{"max_new_tokens": 1, "n": 2}, None], "rid": "r"}
        replies = await self.generate(body | {"return_logprob": [False, True], "token_ids_logprob": [3, 4]})
        self.assertEqual([reply["meta_info"]["id"] for reply in replies], ["r_0_0", "r_0_1", "r_1"])
        self.assertEqual([len(reply["output_ids"]) for reply in replies], [1, 1, 128])
        self.assertEqual([message.logprobs for message in self.sent], [None, None, LogprobParams(None, 0, (3, 4))])

    async def test_seeds_differ_between_requests_and_follow_the_servers(self):
        runs = []
        for seed in (1, 1, 2):
            self.start(random_seed=seed)
            await self.submit({"input_ids": [[5], [5]]})
            runs.append([message.sampling.seed for message in self.sent])
        self.assertEqual(runs[0], runs[1])
        self.assertEqual(len({*runs[0], *runs[2]}), 4)

    async def test_salts_and_extra_keys_cannot_be_confused(self):
        await self.submit({"input_ids": [[5]] * 4, "cache_salt": ["ab", "a", "", ""], "extra_key": ["", "b", "ab", ""]})
        self.assertEqual(len({message.cache_salt for message in self.sent}), 4)

    async def test_bad_requests_name_the_cause_and_send_nothing(self):
        ids, scored = {"input_ids": [5, 6]}, {"input_ids": [5, 6], "return_logprob": True}
        for body, cause in (
            ({}, "exactly one"),
            (ids | {"text": "a"}, "exactly one"),
            ({"text": ""}, "empty"),
            ({"input_ids": []}, "empty"),
            ({"text": []}, "between 1"),
            ({"text": "a\ud800"}, "surrogate"),
            ({"text": "a" * 10**7}, "10000000 characters"),
            ({"text": ["a", None]}, "Prompt 1: .*empty"),
            ({"input_ids": [5, True]}, r"input_ids\[1\]"),
            ({"input_ids": [[5], [6], [1536]]}, "Prompt 2: .*1536.* 1535"),
            ({"input_ids": [-1]}, "-1"),
            ({"input_ids": [[5], [6]], "priority": [1]}, "`priority` has 1 entries"),
            ({"input_ids": [5] * 16000, "sampling_params": {"max_new_tokens": 385}}, "16000.*385.*16385.*16384"),
            ({"input_ids": [5] * 16384}, "context holds only 16384"),
            ({"input_ids": [[5] * 16000] * 2, "sampling_params": {"n": 1000}}, "prompt tokens in all"),
            (ids | {"video_data": "x"}, "video_data"),
            (ids | {"routed_dp_rank": 1}, "routed_dp_rank"),
            (ids | {"stream": "yes"}, "stream"),
            (ids | {"priority": 2**63}, "priority"),
            (scored | {"logprob_start_len": 3}, "logprob_start_len"),
            (scored | {"top_logprobs_num": 1537}, "1537 top logprobs"),
            (scored | {"token_ids_logprob": [1536]}, "token_ids_logprob"),
            (scored | {"top_logprobs_num": 1000} | sampling(max_new_tokens=9000), "logprobs in all"),
            (ids | {"return_routed_experts": True, "routed_experts_start_len": 3}, "routed_experts_start_len"),
            (sampling(temprature=1), "temprature"),
            (sampling(temperature=float("nan")), "temperature"),
            (sampling(top_p=-0.1), "top_p"),
            (sampling(n=10**9), r"\bn\b"),
            (sampling(max_new_tokens=-1), "max_new_tokens"),
            (sampling(max_new_tokens=2, min_new_tokens=3), "at least 3"),
            (sampling(logit_bias={"1536": 1}), "logit_bias"),
            (sampling(logit_bias={"x": 1}), "logit_bias"),
            (sampling(logit_bias=dict.fromkeys(range(257), 1), n=1024), "`logit_bias` entries in all"),
            (sampling(json_schema={"description": "x" * 2**16}, n=1024), "grammar in all"),
            (sampling(stop_token_ids=[1536]), "stop_token_ids"),
            (sampling(stop=["a"] * 65), "stop"),
            (sampling(max_new_tokens=1.5), "max_new_tokens"),
            (sampling(max_new_tokens="9" * 4300), "max_new_tokens"),
            (sampling(stop_regex="("), "stop_regex"),
            ({"input_ids": [[5]] * 17, "sampling_params": [{"stop_regex": str(k)} for k in range(17)]}, "16 different"),
            (sampling(json_schema="{"), "json_schema"),
            (sampling(json_schema={"type": "knot"}), "json_schema"),
            (sampling(regex="("), "regex"),
            (sampling(ebnf="root ::= missing"), "ebnf"),
            (sampling(regex="a", json_schema={}), "only one"),
            (sampling(structural_tag="{}"), "structural_tag"),
        ):
            await self.assert_refused(body, cause)

    async def test_numbers_and_blanks_as_clients_write_them(self):
        loose = sampling(max_new_tokens=3.0, temperature="0.5", ignore_eos="true", top_p=0, stop=[""], stop_regex="")
        reply = await self.generate(loose)
        sent = self.sent[0].sampling
        self.assertEqual((sent.temperature, sent.stop_token_ids, sent.top_p), (0.5, (), 1e-6))
        self.assertEqual((reply["output_ids"], reply["meta_info"]["finish_reason"]["type"]), ([5, 6, 5], "length"))

    async def test_the_pool_limits_a_request_and_the_default_length_shrinks_to_fit(self):
        self.start(pool_tokens=10)
        await self.assert_refused(sampling(max_new_tokens=9), "11, but the KV pool holds only 10")
        await self.assert_refused(sampling() | {"return_routed_experts": True}, "--enable-return-routed-experts")
        self.assertEqual(len((await self.generate(sampling()))["output_ids"]), 8)

    async def test_without_a_tokenizer_only_ids_work(self):
        self.start(tokenizer=None)
        for body in ({"text": "a"}, sampling(stop="a")):
            await self.assert_refused(body, "needs a tokenizer")
        reply = await self.generate(sampling(max_new_tokens=3))
        self.assertEqual((reply["text"], reply["output_ids"]), ("", [5, 6, 5]))

    async def test_a_full_queue_refuses_until_there_is_room(self):
        self.start(max_queued_requests=3)
        await self.assert_refused(sampling(n=4), "--max-queued-requests is 3")
        await self.submit(sampling(n=2))
        with self.generation, self.assertRaisesRegex(ServerError, "queue is full"):
            await self.submit(sampling(n=2))
        await self.submit(sampling(n=3))
        self.assertEqual(len(self.sent), 3)


class RepliesTest(ManagerCase):
    TEXT = "one twö three 🦜 four five six"
    IDS = LIBRARY.encode(TEXT).ids

    async def test_everything_shares_one_cut_however_tokens_are_grouped(self):
        for stop, options in (("ree 🦜 f", {"stop": ["never", "ree 🦜 f"]}), ("wö", {"stop_regex": "w[öo]"})):
            count = next(k for k in range(99) if stop in LIBRARY.decode(self.IDS[:k]))
            rows = array("i", [row for row in range(2, len(self.IDS) + count - 1) for _ in range(ROW_WIDTH)])
            for block in range(1, 12):
                body = {"text": self.TEXT, "sampling_params": options, "priority": block, "return_logprob": True}
                reply = await self.generate(body | {"return_routed_experts": True, "routed_experts_start_len": 2})
                meta = reply["meta_info"]
                self.assertEqual(reply["text"], self.TEXT.partition(stop)[0])
                self.assertEqual((reply["output_ids"], meta["completion_tokens"]), (self.IDS[:count], count))
                self.assertEqual([entry[1] for entry in meta["output_token_logprobs"]], self.IDS[:count])
                self.assertEqual(base64.b64decode(str(meta["routed_experts"])), rows.tobytes())
                self.assertEqual(meta["finish_reason"], {"type": "stop", "matched": stop})
                self.assertEqual(self.sent[1:], [Cancel([self.sent[0].id])])

    async def test_endings(self):
        a, b, c = (LIBRARY.token_to_id(letter) for letter in "abc")
        eos_text = LIBRARY.id_to_token(EOS)
        for options, text, count, finish in (
            ({}, "abc", 4, {"matched": EOS}),
            ({"no_stop_trim": True, "skip_special_tokens": False}, "abc" + eos_text, 4, {"matched": EOS}),
            ({"ignore_eos": True, "max_new_tokens": 5}, "abca", 5, {"length": 5}),
            ({"stop_token_ids": [b]}, "a", 2, {"matched": b}),
            ({"stop_token_ids": [b], "no_stop_trim": True}, "ab", 2, {"matched": b}),
            ({"stop": "bc", "no_stop_trim": True}, "abc", 3, {"matched": "bc"}),
            ({"stop": "bc", "max_new_tokens": 3}, "a", 3, {"matched": "bc"}),
            ({"stop": "bc", "max_new_tokens": 2}, "ab", 2, {"length": 2}),
            ({"stop": "b", "min_new_tokens": 3, "ignore_eos": True}, "abca", 6, {"matched": "b"}),
            ({"max_new_tokens": 0}, "", 0, {"length": 0}),
        ):
            with self.subTest(options):
                reply = await self.generate({"input_ids": [a, b, c, EOS], "sampling_params": options})
                self.assertEqual((reply["text"], len(reply["output_ids"])), (text, count))
                kind = "stop" if "matched" in finish else "length"
                self.assertEqual(reply["meta_info"]["finish_reason"], {"type": kind} | finish)

    async def test_logprob_fields(self):
        a, b, c = (LIBRARY.token_to_id(letter) for letter in "abc")
        body = {"input_ids": [a, b, c], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        extras = {"top_logprobs_num": 1, "token_ids_logprob": [b], "return_text_in_logprobs": True}
        meta = (await self.generate(body | extras | {"logprob_start_len": 1}))["meta_info"]
        self.assertEqual(
            {name: value for name, value in meta.items() if "logprob" in name},
            {
                "input_token_logprobs": [[None, b, "b"], [-2, c, "c"]],
                "input_top_logprobs": [None, [[-2 - 10 / 1024, 10, LIBRARY.decode([10])]]],
                "input_token_ids_logprobs": [None, [[-2 - b / 1024, b, "b"]]],
                "output_token_logprobs": [[-3, a, "a"]],
                "output_top_logprobs": [[[-3 - 10 / 1024, 10, LIBRARY.decode([10])]]],
                "output_token_ids_logprobs": [[[-3 - b / 1024, b, "b"]]],
            },
        )
        for start, expected in ((-1, []), (2, [[None, c, None]]), (3, [])):
            meta = (await self.generate(body | {"logprob_start_len": start}))["meta_info"]
            self.assertEqual(meta["input_token_logprobs"], expected)
            self.assertIsNone(self.sent[0].logprobs.prompt_start)

    async def test_a_whole_replys_logprobs_are_written_off_the_event_loop(self):
        body = sampling(max_new_tokens=1) | {"return_logprob": True, "return_text_in_logprobs": True}
        with mock.patch.object(TOKENIZER, "decode", lambda *_, **__: threading.current_thread()):
            ((_, token, writer),) = (await self.generate(body))["meta_info"]["output_token_logprobs"]
        self.assertEqual((token, writer is threading.current_thread()), (5, False))

    async def test_streams_add_up_to_the_whole_reply_however_slowly_they_are_read(self):
        body = {"text": self.TEXT, "sampling_params": {"stop": "five six"}, "rid": "r", "return_logprob": True}
        body |= {"logprob_start_len": 0, "top_logprobs_num": 2}
        whole = await self.generate(body)
        lists = [name for name in whole["meta_info"] if "logprob" in name]
        generator = random.Random(0)
        for incremental in (False, True) * 10:
            stream, events = (await self.submit(body)).events(incremental), []
            while not events or not events[-1]["meta_info"]["finish_reason"]:
                for _ in range(generator.randint(1, 5)):
                    self.step()
                (event,) = await anext(stream)  # the steps were merged
                events.append(event)
            self.assertEqual(await anext(stream, "ended"), "ended")
            parts = events if incremental else events[-1:]
            self.assertEqual("".join(part["text"] for part in parts), whole["text"])
            self.assertEqual([token for part in parts for token in part["output_ids"]], whole["output_ids"])
            for name in lists:
                self.assertEqual([e for part in parts for e in part["meta_info"][name]], whole["meta_info"][name])
            self.assertTrue(incremental or all(whole["text"].startswith(event["text"]) for event in events))

    async def test_a_failed_sample_fails_its_request_but_not_a_batch(self):
        replies = await self.submit(sampling())
        self.manager.on_outputs([Output(self.sent[0].id, finish=Finish("error", "NaN"))])
        with self.assertRaisesRegex(ServerError, "NaN"):
            await replies.whole()
        replies = await self.submit(sampling(n=2, max_new_tokens=1))
        self.manager.on_outputs([Output(self.sent[0].id, finish=Finish("error", "NaN")), self.parrots[1].step()])
        failed, good = await replies.whole()
        expected = {"type": "abort", "message": "NaN", "status_code": 500, "err_type": "InternalServerError"}
        self.assertEqual((failed["meta_info"]["finish_reason"], good["output_ids"]), (expected, [6]))

    async def test_a_slow_regex_ends_its_own_request(self):
        with self.assertRaisesRegex(RequestError, "too long"):
            await self.generate({"text": "a" * 80 + "b", "sampling_params": {"stop_regex": "(a|aa)+c"}})
        self.assertIsInstance(self.sent[-1], Cancel)


class AbortsTest(ManagerCase):
    async def test_a_prefix_aborts_and_the_reader_keeps_what_it_has(self):
        replies = await self.submit({"input_ids": [[5], [6]], "rid": ["job-1", "other"]})
        self.step()
        await self.manager.admin.abort("job")
        self.assertEqual(self.sent[2:], [Cancel([self.sent[0].id])])
        while self.parrots:
            self.step()
        aborted, other = await replies.whole()
        self.assertEqual((aborted["output_ids"], aborted["meta_info"]["finish_reason"]["type"]), ([5], "abort"))
        self.assertEqual(len(other["output_ids"]), 128)
        self.assertTrue(self.manager.idle)

    async def test_an_abort_reaches_a_request_that_is_being_tokenized(self):
        submitting = asyncio.create_task(self.submit({"text": "hello " * 5000, "rid": "job"}))
        await asyncio.sleep(0)
        await self.manager.admin.abort("job")
        reply = await (await submitting).whole()
        self.assertEqual((reply["meta_info"]["finish_reason"]["type"], self.sent), ("abort", []))

    async def test_leaving_cancels_the_unfinished_samples_once(self):
        await self.submit({"input_ids": [[5], [6]], "sampling_params": [{"max_new_tokens": 1}, {}]})
        with self.generation:
            self.step()
        self.generation.close()
        self.assertEqual(self.sent[2:], [Cancel([self.sent[1].id])])

    async def test_closing_fails_open_and_later_calls(self):
        replies = await self.submit(sampling())
        open_calls = [asyncio.create_task(replies.whole()), asyncio.create_task(self.manager.admin.flush_cache())]
        await asyncio.sleep(0)
        self.manager.close("It broke.")
        for call in (*open_calls, self.submit(sampling()), self.manager.load()):
            with self.assertRaisesRegex(ServerError, "It broke"):
                await call


if __name__ == "__main__":
    unittest.main()
