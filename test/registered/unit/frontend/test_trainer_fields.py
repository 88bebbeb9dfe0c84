"""What trainers ask for is served or refused, and never ignored."""

import base64
import os
import unittest
from array import array
from unittest import mock

from sgl_engram.configs.flags import from_keywords
from sgl_engram.entrypoints.dialects.anthropic_request import read_messages
from sgl_engram.entrypoints.dialects.responses_request import read_response
from sgl_engram.frontend import input_processor
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.protocol.messages import Finish, Output, SamplingMask, TokenLogprobs
from testkit.fixtures import TINY_CHECKPOINT
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SLIME = {"custom_params": {"return_top_p_token_ids": True}}


def drawn(message, token, kept, finish=None):
    scores = TokenLogprobs(-1.0, [], [], [], SamplingMask(array("i", kept).tobytes(), -0.5))
    return Output(message.id, [token], [scores], finish=finish)


class TrainerFieldsTest(FrontCase):
    async def generate(self, **fields):
        self.sent.clear()
        generation = await self.manager.submit(parse_generate({"input_ids": [5]} | fields).prompts)
        return self.manager.replies(generation, batched=len(self.sent) > 1)

    async def test_what_is_not_served_is_refused_by_name(self):
        for name in ("return_indexer_topk", "return_hidden_states", "return_entropy"):
            with self.assertRaisesRegex(RequestError, f"`{name}` is not supported"):
                await self.generate(**{name: True})
            await self.assert_refused(HELLO | {name: True}, f"`{name}` is not supported")
            await self.generate(**{name: False})
        await self.assert_refused(HELLO | {"return_token_ids": True}, "`return_token_ids` is not", read_messages)
        for fields in ({"return_sampling_mask": True}, SLIME):
            await self.assert_refused(HELLO | fields, "`return_meta_info`")
            self.assertTrue((await self.submit(HELLO | fields | {"return_meta_info": True})).logprobs.sampling_mask)
        for fields, name in (
            ({"sampling_params": {"custom_params": {"return_top_p_log_probs": True}}}, "return_top_p_log_probs"),
            ({"sampling_logprobs_mode": "support"}, "sampling_logprobs_mode"),
        ):
            with self.assertRaisesRegex(RequestError, name):
                await self.generate(**fields)

    async def test_another_routes_field_is_not_silently_ignored(self):
        foreign = {"top_logprobs_num": 2, "token_ids_logprob": [5], "chat_template": "x", "logprobs": True}
        for name, value in foreign.items():
            await self.assert_refused(HELLO | {name: value}, f"`{name}` is not", read_messages)
        for name, value in (foreign | {"continue_final_message": True}).items():
            await self.assert_refused({"input": "Hello", name: value}, f"`{name}` is not", read_response)
        await self.assert_refused(HELLO | {"top_logprobs_num": 2}, "`top_logprobs_num` is not")

    async def test_sglangs_variable_leaves_temperature_out(self):
        for value, expected in (("1", False), ("0", True)):
            with mock.patch.dict(os.environ, SGLANG_RETURN_ORIGINAL_LOGPROB=value):
                args = from_keywords({"model_path": str(TINY_CHECKPOINT)})
            self.start(return_original_logprob=args.return_original_logprob)
            self.assertEqual((await self.submit(HELLO | {"logprobs": True})).logprobs.with_temperature, expected)

    async def test_a_stream_accumulates_the_masks(self):
        events = (await self.generate(return_sampling_mask=True, sampling_params=SLIME)).events(incremental=False)
        for output in (drawn(self.sent[0], 7, [3, 7]), drawn(self.sent[0], 8, [8], Finish("length"))):
            self.manager.on_outputs([output])
            (event,) = await anext(events)
        meta_info = event["meta_info"]
        self.assertEqual(meta_info["output_token_sampling_mask"], [[3, 7], [8]])
        self.assertEqual(meta_info["output_token_sampling_logprobs"], [-0.5, -0.5])
        self.assertEqual(array("i", base64.b64decode(meta_info["top_p_token_offsets"])).tolist(), [0, 2, 3])

    async def test_a_sample_whose_masks_outgrow_its_share_fails_alone(self):
        with mock.patch.object(input_processor, "MAX_MASK_IDS", 6):
            replies = await self.generate(return_sampling_mask=True, sampling_params={"n": 2})
        end = Finish("length")
        self.manager.on_outputs([drawn(self.sent[0], 1, [1, 2, 3, 4], end), drawn(self.sent[1], 3, [1, 2, 3], end)])
        failed, served = (reply["meta_info"]["finish_reason"] for reply in await replies.whole())
        self.assertEqual((failed["status_code"], served["type"]), (400, "length"))
        self.assertIn("3 ids", failed["message"])


if __name__ == "__main__":
    unittest.main()
