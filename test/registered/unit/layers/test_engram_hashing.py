"""Engram's constants and hashes, against figures from the reference."""

import dataclasses
import json
import tempfile
import unittest
from pathlib import Path

import msgspec
import torch
from tokenizers import Tokenizer, models

from benchmark.slice_config import PUBLISHED
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.layout import EngramLayout, is_prime
from sgl_engram.layers.engram.vocabulary import compress_vocabulary, load_token_map
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import Rows
from testkit.fixtures import TINY_CHECKPOINT, golden_json, golden_tensors
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

REAL = msgspec.convert(json.loads(PUBLISHED.read_text())["text_config"], DeepseekV41Config)
TINY = ModelConfig.load(ServerArgs(model_path=str(TINY_CHECKPOINT)))


def hash_sequence(config, token_map, ids):
    hasher = EngramHasher(EngramLayout.from_config(config), token_map, 2, 1, Ops(), torch.device("cpu"))
    positions, zeros = torch.arange(len(ids)), torch.zeros(len(ids), dtype=torch.int64)
    rows = Rows.build(positions=positions, slots=zeros, before=positions, after=positions.flip(0))
    return hasher(torch.tensor(ids, dtype=torch.int32), rows)


class TestLayout(unittest.TestCase):
    def test_primality(self):
        sieved = [n for n in range(2, 3000) if all(n % divisor for divisor in range(2, n))]
        self.assertEqual(list(filter(is_prime, range(3000))), sieved)
        self.assertTrue(is_prime(2**61 - 1))
        for strong_pseudoprime in (2047, 3215031751, 3825123056546413051):
            self.assertFalse(is_prime(strong_pseudoprime))

    def test_published_constants(self):
        layout = EngramLayout.from_config(REAL)
        self.assertEqual(
            [prime - 16_000_000 for prime in layout.primes[0][:4] + layout.primes[1][-2:]], [57, 79, 81, 97, 879, 889]
        )
        self.assertEqual(
            layout.multipliers,
            (
                (76632096046245, 4839876093313, 35959672319349, 73987337458391),
                (67716810739261, 51510806800915, 30921347202721, 82619226485591),
            ),
        )

    def test_tables_of_another_size_are_refused(self):
        with self.assertRaisesRegex(StartupError, r"engram_num_embeddings is \[1524, 2304\]"):
            EngramLayout.from_config(msgspec.structs.replace(TINY.family, engram_vocab_size=200))


class TestHashes(unittest.TestCase):
    def test_published_example(self):
        rows = hash_sequence(REAL, range(5000), [4000, 3000, 2000, 1000])[-1, :, [0, 8, 16, 23]]
        expected = [[2490620, 141932547, 264700880, 375488643], [13209604, 136676902, 262006302, 372276798]]
        self.assertEqual(rows.tolist(), expected)

    def test_real_size_with_images(self):
        size = REAL.engram_compressed_vocab_size
        for case in golden_json("engram_real_size")["cases"]:
            ids = [size + 5 if token < 0 else token for token in case["compressed_ids"]]
            self.assertEqual(hash_sequence(REAL, range(size), ids).tolist(), case["hash_ids"])

    def test_tiny(self):
        goldens = golden_tensors()
        rows = hash_sequence(TINY.family, load_token_map(TINY), goldens["len300.input_ids"].tolist())
        self.assertEqual(rows.tolist(), goldens["len300.engram_ids"][:300].tolist())


class TestVocabulary(unittest.TestCase):
    def test_tiny(self):
        self.assertEqual(load_token_map(TINY), golden_tensors("inputs")["engram.token_map"].tolist())

    def test_folding(self):
        alike = [
            [" The", "the", "THE\t"],
            ["É", "e", "\uff25"],
            ["\n\n", " ", "\t \r"],
            ["ΟΣ", "\u03bf\u03c3"],
            ["\u2028"],
            ["\x1ca"],
            ["a"],
        ]
        words = [word for group in alike for word in group]
        tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
        self.assertEqual(compress_vocabulary(tokenizer), [index for index, group in enumerate(alike) for _ in group])

    def test_a_tokenizer_that_folds_differently_is_refused(self):
        text = TINY.tokenizer_file.read_text(encoding="utf-8")
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "tokenizer.json"
            file.write_text(text, encoding="utf-8-sig")
            self.assertEqual(load_token_map(dataclasses.replace(TINY, tokenizer_file=file)), load_token_map(TINY))
            file.write_text(text.replace("<think>", "<THINK>").replace("</think>", "<think>"), encoding="utf-8")
            with self.assertRaisesRegex(StartupError, "fold to 643.*engram_compressed_vocab_size is 644"):
                load_token_map(dataclasses.replace(TINY, tokenizer_file=file))

    def test_without_a_tokenizer_ids_fold_by_remainder(self):
        self.assertEqual(load_token_map(dataclasses.replace(TINY, tokenizer_file=None))[643:646], [643, 0, 1])


if __name__ == "__main__":
    unittest.main()
