"""The oracle is held against the reference's goldens before anything is held against it."""

import hashlib
import tempfile
import unittest
from pathlib import Path

import torch

from testkit.fixtures import EXACT_TOLERANCE, TINY_CHECKPOINT, golden_json, golden_tensors, text_goldens
from testkit.make_fixture import Shape, write_checkpoint
from testkit.oracle import NEAR_TIE, follow, make_golden, tiny_model
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

GOLDENS = text_goldens()
WINDOW = 32
LAST_KV_SOURCE = 6


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), rtol=0, atol=EXACT_TOLERANCE)


class TestAgainstTheGoldens(unittest.TestCase):
    def test_every_text_prompt(self):
        model, tensors = tiny_model(), golden_tensors()
        for name, golden in GOLDENS.items():
            with self.subTest(name):
                ids = golden.input_ids + golden.greedy_ids
                result = model.run(ids[:-1])
                logprobs = result.logprobs[range(len(ids) - 1), ids[1:]]
                assert_close(logprobs, golden.next_logprobs + golden.greedy_logprobs)
                assert_close(result.logits[tensors[f"{name}.logits_at"].long()], tensors[f"{name}.logits"])
                self.assertEqual(result.logits[len(golden.input_ids) - 1 :].argmax(1).tolist(), golden.greedy_ids)
                self.assertEqual(result.experts.tolist(), golden.routed_experts)
                self.assertEqual(result.picks.tolist(), tensors[f"{name}.index_picks"].tolist())
                rows = torch.stack([model.engram_rows(layer, ids[:-1]) for layer in model.config.engram_layer_ids], 1)
                self.assertEqual(rows.tolist(), tensors[f"{name}.engram_ids"].tolist())
                self.assertTrue(5e-5 <= result.smallest_gap < 1e-3, "the goldens promise gaps of 5e-5")

    def test_image_prompts(self):
        tensors, inputs = golden_tensors(), golden_tensors("inputs")
        for prompt in golden_json("manifest")["prompts"][-2:]:
            name = prompt["name"]
            images = [inputs[f"{i['file']}.patches"].float().view(*i["patch_grid"], -1) for i in prompt["images"]]
            ids = tensors[f"{name}.input_ids"].tolist() + tensors[f"{name}.greedy_ids"].tolist()
            result = tiny_model().run(ids[:-1], images=images)
            assert_close(result.logprobs.gather(1, tensors[f"{name}.top_ids"].long()), tensors[f"{name}.top_logprobs"])
            self.assertEqual(result.experts.tolist(), tensors[f"{name}.routed_experts"].tolist())

    def test_drafts(self):
        for name in ("len1", "len17", "len33"):
            golden, (ids, confidence, at, logits) = (
                GOLDENS[name],
                (golden_tensors()[f"{name}.draft.{field}"] for field in ("ids", "confidence", "logits_at", "logits")),
            )
            features = tiny_model().run(golden.input_ids + golden.greedy_ids).features
            before = torch.cat([torch.tensor(golden.greedy_ids[1:])[:, None], ids[:, :-1]], 1)
            drafted = tiny_model().draft(features, len(golden.input_ids) + 1 + torch.arange(len(ids)), before)
            self.assertEqual(drafted[0].argmax(-1).tolist(), ids.tolist())
            assert_close(drafted[0][at.long()], logits)
            assert_close(drafted[1], confidence)

    def test_a_batch_is_its_sequences_side_by_side(self):
        model, ids = tiny_model(), torch.tensor([GOLDENS[name].input_ids[:70] for name in ("len300", "len700")])
        windows = [model.window(70).expand(2, -1, -1)] * model.config.num_hidden_layers
        logits, _ = model.forward(ids, model.weights["embed"][ids], ids < 0, windows)
        assert_close(logits, torch.stack([model.run(row).logits for row in ids.tolist()]))

    def test_the_folded_vocabulary(self):
        self.assertEqual(tiny_model().folded_ids.tolist(), golden_tensors("inputs")["engram.token_map"].tolist())

    def test_following_a_reply_gives_its_golden(self):
        golden = GOLDENS["len17"]
        followed = follow(tiny_model(), golden.input_ids, golden.greedy_ids)
        self.assertEqual((followed.greedy_ids, followed.routed_experts), (golden.greedy_ids, golden.routed_experts))
        for field in ("next_logprobs", "greedy_logprobs", "greedy_margins"):
            assert_close(getattr(followed, field), getattr(golden, field))

    def test_following_a_wrong_reply_shows_where_it_strays(self):
        golden = GOLDENS["len17"]
        followed = follow(tiny_model(), golden.input_ids, [*golden.greedy_ids[:3], golden.greedy_ids[3] + 1])
        self.assertEqual(followed.greedy_ids, golden.greedy_ids[:4])

    def test_a_made_golden_is_greedy_and_clear_of_ties(self):
        golden = make_golden(tiny_model(), length=90, new_tokens=3)
        result = tiny_model().run(golden.input_ids + golden.greedy_ids[:-1])
        self.assertEqual(result.logits[89:].argmax(1).tolist(), golden.greedy_ids)
        self.assertGreaterEqual(result.smallest_gap, NEAR_TIE)


class TestBoundedReplay(unittest.TestCase):
    def test_a_prompt_within_one_window_is_exact(self):
        ids = GOLDENS["len32"].input_ids + GOLDENS["len32"].greedy_ids
        self.assertTrue(torch.equal(tiny_model().run(ids, bounded=WINDOW).logits, tiny_model().run(ids).logits))

    def test_only_the_late_layers_change_and_only_from_the_cut_on(self):
        ids = GOLDENS["len300"].input_ids[:100]
        exact, bounded = tiny_model().run(ids), tiny_model().run(ids, bounded=80)
        changed = (exact.logits - bounded.logits).abs().amax(1) > EXACT_TOLERANCE
        self.assertEqual(changed.nonzero()[:, 0].tolist(), list(range(80 - WINDOW, 100)))
        rerouted = (exact.experts != bounded.experts).any(2).any(0)
        self.assertEqual(rerouted.nonzero().min(), LAST_KV_SOURCE)


class TestCheckpointMaker(unittest.TestCase):
    def assert_is_v41_tiny(self, folder):
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.iterdir())))
        self.assertEqual(digest.hexdigest(), golden_json("manifest")["checkpoint_sha256"])

    def test_the_stored_checkpoint_is_the_one_the_goldens_came_from(self):
        self.assert_is_v41_tiny(TINY_CHECKPOINT)

    def test_the_default_shape_reproduces_it_and_overwrites_nothing(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        write_checkpoint(folder, Shape(), golden_json("manifest")["seed"])
        with self.assertRaises(FileExistsError):
            write_checkpoint(folder, Shape(), seed=1)
        self.assert_is_v41_tiny(folder)


if __name__ == "__main__":
    unittest.main()
