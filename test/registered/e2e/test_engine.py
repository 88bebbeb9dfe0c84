"""`Engine` with the real scheduler and model behind it."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import unittest
from unittest import mock

import torch

from sgl_engram import Engine
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.registry import register_cpu_ci
from testkit.trainer import Trainer, listed

register_cpu_ci(est_time=15, suite="base-b-test-cpu")

GOLDENS = [golden for golden in text_goldens().values() if len(golden.input_ids) <= 33]
GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}


def start(**flags):
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        return Engine(device="cpu", max_total_tokens=4096, log_level="warning", **flags)


class EngineTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        flags = {"model_path": TINY_CHECKPOINT, "dtype": "float32", "incremental_streaming_output": True}
        cls.engine = cls.enterClassContext(start(**flags))
        cls.expected = [golden.greedy_ids[:6] for golden in GOLDENS]

    def test_a_batch(self):
        replies = self.engine.generate(input_ids=[golden.input_ids for golden in GOLDENS], sampling_params=GREEDY)
        self.assertEqual([reply["output_ids"] for reply in replies], self.expected)

    def test_a_stream_of_text(self):
        events = list(self.engine.generate("Hello", GREEDY, stream=True))
        self.assertEqual("".join(event["text"] for event in events), self.engine.generate("Hello", GREEDY)["text"])
        self.assertEqual(sum(len(event["output_ids"]) for event in events), 6)

    def test_async_streams_side_by_side(self):
        async def tokens(golden):
            events = await self.engine.async_generate(input_ids=golden.input_ids, sampling_params=GREEDY, stream=True)
            return [token async for event in events for token in event["output_ids"]]

        async def all_tokens():
            return await asyncio.gather(*map(tokens, GOLDENS))

        self.assertEqual(asyncio.run(all_tokens()), self.expected)

    def test_a_trainers_call_that_raises_closes_its_group(self):
        engine, zeros = self.engine, torch.zeros(128, dtype=torch.bfloat16)
        update, fields = engine.update_weights_from_distributed, listed({"norm.weight": zeros})
        for mistake in ({"version": "1"}, {"shapes": [128]}, {"weight_version": object()}):
            with (
                self.subTest(mistake),
                contextlib.closing(Trainer(engine.init_weights_update_group, update)) as trainer,
            ):
                trainer.broadcast_unannounced(zeros)
                self.assertRaises(TypeError, update, **fields | mistake)
                outcome = update(**fields)
                engine.destroy_weights_update_group()
                self.assertIn("was closed", outcome[1])


class DummyWeightsTest(unittest.TestCase):
    def test_a_config_alone_serves_ids(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        shutil.copy(TINY_CHECKPOINT / "config.json", folder)
        with start(model_path=folder, load_format="dummy") as engine:
            self.assertEqual(len(engine.generate(input_ids=[5, 1500], sampling_params=GREEDY)["output_ids"]), 6)
            with self.assertRaisesRegex(ValueError, "needs a tokenizer"):
                engine.generate("Hello")


if __name__ == "__main__":
    unittest.main()
