"""Reusing the ids of a conversation's unchanged pieces."""

import random
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from sgl_engram.frontend import tokenizer
from testkit.chat import FULL, tool
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci
from testkit.text_models import STYLES, write_text_model

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

WORDS = ["the", " gate", "é", "你好", "\n", "\n\n", " ", "<", "12", "<think>", "<s>", "</s>"]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


class TokenCacheTest(FrontCase):
    async def encoded(self, *texts, **fields):
        """The text that reached the tokenizer's library."""
        with mock.patch.object(tokenizer, "_encode", wraps=tokenizer._encode) as encode:
            await self.submit({"messages": turns(*texts)} | fields)
        return "".join(text for call in encode.call_args_list for text in call.args[1])

    def models(self):
        yield "v41"
        for style in STYLES:
            self.start(model_path=str(write_text_model(Path(self.enterContext(tempfile.TemporaryDirectory())), style)))
            yield style

    async def test_one_more_turn_encodes_only_what_is_new(self):
        for model in self.models():
            self.assertIn("first", await self.encoded("first"))
            self.assertRegex(await self.encoded("first", "reply", "second"), "(?s)^(?!.*first).*reply.*second", model)

    async def test_nothing_is_shared_across_salts_or_keys(self):
        for scope in ({}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}):
            self.assertEqual([await self.encoded("secret", **scope) for _ in range(2)], ["secret", ""])

    async def test_an_edited_conversation_gets_the_ids_of_a_fresh_one(self):
        rng = random.Random(0)
        for model in self.models():
            texts = ["a"] * 5
            for step in range(30):
                texts[rng.randrange(5)] = "x" + "".join(rng.choices(WORDS, k=rng.randrange(3)))
                body = {"messages": turns(*texts)}
                if model == "v41":
                    body |= {"reasoning_effort": rng.choice(["none", "low", "max"]), "tools": [tool()] * (step % 2)}
                reused, fresh = [await self.submit(body | {"cache_salt": salt}) for salt in ("same", str(step))]
                self.assertEqual(reused.input_ids, fresh.input_ids, model)

    async def test_the_cache_is_bounded(self):
        with mock.patch.object(tokenizer, "CACHE_BYTES", 8000):
            self.start()
        for text in ("a" * 1000, "b" * 1000, "a" * 1000, "c" * 2000, "c" * 2000):
            self.assertIn(text, await self.encoded(text))
            self.assertIn(text, FULL.decode(list(self.sent[0].input_ids)))


if __name__ == "__main__":
    unittest.main()
