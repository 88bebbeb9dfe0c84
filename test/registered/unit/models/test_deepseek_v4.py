"""DeepSeek-V4 in float32, in process: its state under each serving feature, its drafts, and what it refuses."""

import contextlib
import itertools
import random
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import from_command_line
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_loader.updates import UpdateBroken
from sgl_engram.models.deepseek.dspark import DSpark
from sgl_engram.protocol.messages import Continue, Control, FlushCache, Pause
from testkit.drafts import DRAFTS
from testkit.in_process import InProcess
from testkit.make_v4_fixture import Shape
from testkit.plain_v4 import PlainV4
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close, continued, shortened
from testkit.rerun_graphs import use_rerun_decode_graphs, use_rerun_graphs
from testkit.scripted_drafts import REAL_DRAFT, right_for, scripted
from testkit.second_turn import check_that_shortcuts_show, second_turn
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint, write_v4_config
from testkit.trainer import read_tensors, retrained, trainer_of, write_checkpoint
from testkit.transformers_oracle import assert_follows, check_batch, golden_along
from testkit.transformers_v4 import load_model

register_cpu_ci(est_time=45, suite="base-a-test-cpu")
register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")

LONG, FORK = V4_GOLDENS["len600"], V4_GOLDENS["fork300"]


def start(folder=None, **flags):
    server = InProcess(folder or v4_checkpoint(), **{"dtype": "float32", "enable_hierarchical_cache": False} | flags)
    server.poison_free_memory()
    return server


def follow(server, golden, **fields):
    """With NaN wherever an earlier request has left its state."""
    server.poison_free_memory()
    return check_batch(server, [golden], **fields)[0]


def replayed(server):
    return server.scheduler.load().num_replayed_tokens


class TestState(unittest.TestCase):
    def test_a_hit_on_a_stored_window_runs_only_the_overlap_again(self):
        server = start()
        for golden, cached in [(V4_GOLDENS["len129"], 128), (V4_GOLDENS["len257"], 256), (LONG, 512)]:
            self.assertEqual(follow(server, golden).cached_tokens, 0)
            before = replayed(server)
            self.assertEqual((follow(server, golden).cached_tokens, replayed(server) - before), (cached, 4))

    def test_a_hit_without_a_window_rebuilds_the_overlap_too(self):
        for flags in ({}, {"chunked_prefill_size": 75, "decoder_replay": "off"}, {"page_size": 256}):
            server = start(max_stored_windows=0, **flags)
            hits = [follow(server, shortened(golden, 5)).cached_tokens for golden in (LONG, FORK, LONG)]
            self.assertEqual(hits, [0, 256, 512])

    def test_a_hit_on_a_page_that_a_reply_completed(self):
        for flags in ({}, DRAFTS):
            server, golden = start(**flags), V4_GOLDENS["len250"]
            follow(server, golden)
            self.assertEqual((follow(server, continued(golden, 7, 5)).cached_tokens, replayed(server)), (256, 4))

    def test_a_hit_from_the_host_cache(self):
        server = start(enable_hierarchical_cache=True, hicache_ratio=8, max_total_tokens=384, max_stored_windows=1)
        follow(server, FORK)
        server.generate([7] * 380, 2)
        self.assertEqual((follow(server, FORK).cached_tokens, replayed(server)), (256, 4))
        self.assertEqual(server.scheduler._kv_cache.host_hit_tokens, 256)

    def test_retraction_with_groups_open(self):
        golden = V4_GOLDENS["len250"]
        for steps, flush in itertools.product((3, 9), (False, True)):
            server = start()
            reply = server.submit(golden.input_ids, 12)
            for _ in range(steps):
                server.step()
            for command in (Pause("retract"), *[FlushCache()] * flush, Continue()):
                server.scheduler.handle(Control(0, command))
            server.poison_free_memory()
            server.drain()
            assert_follows(reply, golden)
            self.assertEqual(reply.retractions, 1)

    def test_routed_experts_cold_and_from_the_cache(self):
        server = start(enable_return_routed_experts=True, **DRAFTS)
        expected = PlainV4(v4_checkpoint()).run(FORK.input_ids + FORK.greedy_ids[:-1]).experts.tolist()
        for cached in (0, 256):
            reply = follow(server, FORK, routing_start=0)
            self.assertEqual((reply.cached_tokens, reply.routing_rows(5, 3).tolist()), (cached, expected))

    def test_mixed_steps_in_the_stage_graphs_buffers(self):
        server = start(device="cpu", mixed_prefill_size=50, **DRAFTS)
        use_rerun_graphs(server.runner, [16, 64])
        goldens, replies = [V4_GOLDENS[name] for name in ("len3", "len122", "fork300")], []
        for golden in goldens:
            replies.append(server.submit(golden.input_ids, 12))
            server.step()
        server.drain()
        for reply, golden in zip(replies, goldens, strict=True):
            assert_follows(reply, golden)


class TestGraphsOnALongCachedPrefix(unittest.TestCase):
    """These graphs run their work again, knowing of a batch only what real ones do. `test_cuda_graphs.py` has those."""

    PROMPT, SUFFIX = LONG.input_ids[:572], 60

    def start(self, disable_cuda_graph=False, **flags):
        server = start(device="cpu", **flags)
        if not disable_cuda_graph:
            use_rerun_graphs(server.runner, [64])
            use_rerun_decode_graphs(server.runner, [1])
        return server

    def test_both_kinds_pick_what_eager_does(self):
        *picks, reply = second_turn(self.start, self.PROMPT, self.SUFFIX)
        *eager_picks, eager_reply = second_turn(self.start, self.PROMPT, self.SUFFIX, disable_cuda_graph=True)
        self.assertEqual([len(layers) for layers in picks], [2, 2])
        self.assertEqual((picks, reply.tokens), (eager_picks, eager_reply.tokens))

    def test_a_captured_shortcut_would_be_noticed(self):
        check_that_shortcuts_show(self.start, self.PROMPT, self.SUFFIX)


class TestDrafts(unittest.TestCase):
    def test_every_accept_count_as_groups_of_both_ratios_close(self):
        server = start(**DRAFTS)
        for accepted, name in itertools.product(range(6), ("len122", "len127")):
            with scripted(server, right_for(V4_GOLDENS[name], accepted)):
                self.assertEqual(follow(server, V4_GOLDENS[name]).steps[:2], [1, accepted + 1])

    def test_logits_and_confidences_equal_the_plain_models(self):
        """Cold, where only the cone reaches the last layer, and after a hit that the draft's window reaches into."""
        plain, golden = PlainV4(v4_checkpoint()), shortened(V4_GOLDENS["len257"], 4)
        features, seen = plain.run(golden.input_ids + golden.greedy_ids).features, []

        def watched(dspark, anchors, step, draw):
            logits = []
            guesses, confidence = REAL_DRAFT(dspark, anchors, step, lambda row, i: logits.append(row) or draw(row, i))
            ids = [int(anchors), *guesses[0, :-1].tolist()]
            seen.append((int(step.rows.positions[0]), ids, torch.cat(logits).cpu(), confidence[0].cpu()))
            return torch.zeros_like(guesses), confidence

        for windows in (0, 4):
            server = start(max_stored_windows=windows, **DRAFTS)
            with mock.patch.object(DSpark, "__call__", watched):
                self.assertEqual([follow(server, golden).cached_tokens for _ in range(2)], [0, 256])
        self.assertEqual(sum(position == 257 for position, *_ in seen), 4)
        for position, ids, *results in seen:
            for actual, expected in zip(results, plain.draft(features[:position], ids), strict=True):
                assert_close(actual, expected, f"the draft at {position}")


class TestAnotherShape(unittest.TestCase):
    def test_a_preview_that_starts_like_pro_equals_transformers(self):
        shape = Shape(
            vocab=701,
            hidden=256,
            heads=3,
            head_dim=256,
            rope_dim=128,
            q_rank=256,
            o_groups=1,
            o_rank=128,
            expert_width=128,
            experts=5,
            experts_per_token=2,
            hash_layers=1,
            window=3,
            ratios=(128, 4, 4, 0),
            index_heads=6,
            index_dim=128,
            index_topk=9,
            routed_scale=2.5,
            draft="mtp",
        )
        folder = v4_checkpoint(shape, seed=11)
        server, model = start(folder, chunked_prefill_size=50, max_stored_windows=0), load_model(folder)
        for length in (2, 126, 270):
            prompt = random.Random(length).choices(range(3, 600), k=length)
            reply = server.generate(prompt, 6, prompt_start=0)
            golden = golden_along(model, prompt, reply.tokens)
            assert_follows(reply, golden)
            self.assertEqual(follow(server, golden).cached_tokens, length // 128 * 128)

    def test_a_window_as_long_as_a_page_equals_transformers(self):
        """As published. With the overlap, a stored window then reaches into the page before, or before the start."""
        folder = v4_checkpoint(Shape(window=128, ratios=(128, 4, 4), experts=4, index_heads=8), seed=3)
        model, ids = load_model(folder), random.Random(1).choices(range(3, 900), k=260)
        server = start(folder, **DRAFTS)
        for length in (129, 260):
            golden = golden_along(model, ids[:length], server.generate(ids[:length], 4).tokens)
            before = replayed(server)
            self.assertEqual(
                (follow(server, golden).cached_tokens, replayed(server) - before), (length // 128 * 128, 4)
            )


class TestWeights(unittest.TestCase):
    def setUp(self):
        self.root, self.tensors = Path(self.enterContext(tempfile.TemporaryDirectory())), read_tensors(v4_checkpoint())

    def test_updates_from_the_disk_and_from_a_trainer(self):
        other, prompt = retrained(self.tensors), V4_GOLDENS["len129"].input_ids
        flags = {"dtype": "auto", "disable_radix_cache": True, **DRAFTS}
        server = start(write_checkpoint(self.root, v4_checkpoint(), other), **flags)
        before, identity = server.generate(prompt, 4), server.runner.updater.identity
        server.runner.updater.from_disk(str(v4_checkpoint()))
        self.assertEqual(server.generate(prompt, 4), fresh := start(**flags).generate(prompt, 4))
        self.assertNotEqual(fresh.logprobs, before.logprobs)
        with contextlib.closing(trainer_of(server)) as trainer:
            for late in (False, True):  # each call rewrites half of every stack
                trainer.send({name: t for name, t in other.items() if (".wkv." in name or ".w3." in name) == late})
        self.assertEqual((server.generate(prompt, 4), server.runner.updater.identity), (before, identity))

    def test_a_table_that_names_no_expert(self):
        name = "layers.1.ffn.gate.tid2eid"
        self.tensors[name][5, 0] = 6
        cause = f"{name} names an expert outside 0 to 5"
        with self.assertRaisesRegex(StartupError, cause):
            start(write_checkpoint(self.root, v4_checkpoint(), self.tensors))
        server = start()
        with contextlib.closing(trainer_of(server)) as trainer, self.assertRaisesRegex(UpdateBroken, cause):
            trainer.send({name: self.tensors[name]})


class TestConfig(unittest.TestCase):
    def load(self, shape=Shape(), flags=(), **changes):  # noqa: B008
        folder = write_v4_config(self.enterContext(tempfile.TemporaryDirectory()), shape, **changes)
        return ModelConfig.load(ServerArgs(model_path=str(folder), **dict(flags)), config_only=True)

    def test_the_page_and_wo_as_rounding_are_its_own_unless_flags_say(self):
        for flags, expected in [({}, (128, False)), ({"page_size": 256, "round_wo_a_input": True}, (256, True))]:
            config = self.load(flags=flags)
            self.assertEqual((config.page_size, config.round_wo_a_input), expected)

    def test_sglangs_flags_for_a_previews_mtp_layer_are_refused_by_name(self):
        with self.assertRaisesRegex(StartupError, "drafting by MTP or EAGLE"):
            from_command_line(["--speculative-algo", "EAGLE", "--speculative-num-steps", "3"])

    def test_refusals_name_their_cause(self):
        cases = {
            "Base checkpoint": {"expert_dtype": "fp8"},
            "vision checkpoint": {"vision_n_layers": 32},
            "previews, whose MTP layer is not used": {"shape": Shape(draft="mtp"), "flags": DRAFTS},
            "--page-size 64 is not a multiple of the compression ratio 128": {"flags": {"page_size": 64}},
            "--decoder-replay bounded": {"flags": {"decoder_replay": "bounded"}},
            r"\[1, 2\] divides it; this one with --attn-dp-size \[2, 4\] and --ep-size \[2\]": {
                "flags": {"tp_size": 4}
            },
            "weight_block_size": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}},
            "compress_ratios": {"compress_ratios": [0, 2, 128, 4, 128]},
            "q_lora_rank must be a multiple of 128": {"q_lora_rank": 96},
            "index_head_dim must be a power of two": {"index_head_dim": 96},
            "names a layer twice": {"dspark_target_layer_ids": [3, 3, 4], "flags": DRAFTS},
            "must be 0 for each DSpark stage": {"compress_ratios": [0, 4, 128, 4, 128, 0, 4, 0], "flags": DRAFTS},
        }
        for cause, case in cases.items():
            with self.subTest(cause), self.assertRaisesRegex(StartupError, cause):
                self.load(**case)


if __name__ == "__main__":
    unittest.main()
