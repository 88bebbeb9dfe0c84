"""The exact tier holds with a cache of experts, whatever its size, wherever the others are and whatever else is on."""

import tempfile
import unittest

from testkit import fleet
from testkit.cached_experts import counts_of, from_disk, from_host
from testkit.chat_goldens import chat_goldens
from testkit.drafts import DRAFT_FLAGS, DRAFTS
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.in_process import InProcess
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import (
    DEVICE,
    PROMPT_LOGPROBS,
    ROUTING,
    assert_close,
    assert_exact,
    check_alone,
    check_together,
    request_for,
    serve,
    shortened,
)
from testkit.server import scheduler_env
from testkit.slow_link_scheduler import LONG_STEP
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint
from testkit.trainer import read_tensors, retrained, write_checkpoint

register_cpu_ci(est_time=150, suite="base-b-test-cpu")
register_cuda_ci(est_time=200, stage="base-b", runner_config="1-gpu-small")

GOLDENS = [shortened(text_goldens()[name], 6) for name in ("len2", "len33")]
QUARTER, SMALLEST = 36, 12  # of 12 layers of 12 experts


@nightly_on_cpu("test_the_other_sizes_and_sources", "test_deepseek_v4_with_drafts_from_the_host")
class TestOneRank(unittest.TestCase):
    def check(self, config, goldens=GOLDENS, **flags):
        with self.subTest(config, **flags):
            engine = InProcess(device=DEVICE, dtype="float32", expert_config=config, **flags)
            replies = [engine.submit(golden.input_ids, len(golden.greedy_ids)) for golden in goldens]
            engine.drain()
            for reply, golden in zip(replies, goldens, strict=True):
                self.assertEqual(reply.tokens, golden.greedy_ids)
                assert_close(reply.logprobs, golden.greedy_logprobs, golden.name)
            self.assertGreater(counts_of(engine).misses, QUARTER)

    def check_v4(self, config, **flags):
        goldens = sorted(V4_GOLDENS.values(), key=lambda golden: len(golden.input_ids))[:3]
        self.check(config, [shortened(golden, 6) for golden in goldens], model=v4_checkpoint(), **flags)

    def test_a_quarter_from_the_host(self):
        self.check(from_host(QUARTER))

    def test_the_smallest_from_disk_with_drafts(self):
        self.check(from_disk(SMALLEST, 0), **DRAFTS)

    def test_the_other_sizes_and_sources(self):
        for config in (from_host(SMALLEST), from_disk(QUARTER, 40), from_disk(SMALLEST, 0)):
            self.check(config)
        for config in (from_host(SMALLEST), from_disk(QUARTER, 40), from_host(QUARTER)):
            self.check(config, **DRAFTS)

    def test_deepseek_v4_from_disk(self):
        self.check_v4(from_disk(7, 10))

    def test_deepseek_v4_with_drafts_from_the_host(self):
        self.check_v4(from_host(6), **DRAFTS)


@nightly_on_cpu()
class TestTwoRanks(unittest.TestCase):
    def test_halves_of_experts_of_every_size_and_source(self):
        sources = [(from_host(QUARTER), ()), (from_host(SMALLEST), DRAFT_FLAGS)]
        sources += [(from_disk(QUARTER, 0), ()), (from_disk(SMALLEST, 30), DRAFT_FLAGS)]
        for config, flags in sources:
            with self.subTest(config), serve("--tp-size", 2, "--expert-config", config, *flags) as server:
                check_together(server, GOLDENS, **PROMPT_LOGPROBS)

    def test_whole_experts_from_disk_with_an_idle_group(self):
        layout = ("--tp-size", 2, "--ep-size", 2, "--attn-dp-size", 2, "--enable-return-routed-experts")
        with serve(*layout, "--expert-config", from_disk(SMALLEST // 2, 20)) as server:
            check_alone(server, GOLDENS[1], routed_dp_rank=1, **ROUTING)
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)

    def test_a_pair_whose_halves_keep_their_experts_differently(self):
        """The halves refuse each other unless the weights' checksums agree, which include the experts on disk."""
        prefill = fleet.half("prefill", "--tp-size", 2, "--ep-size", 2, "--expert-config", from_disk(SMALLEST, 20))
        decode = fleet.half("decode", "--expert-config", from_host(QUARTER), *DRAFT_FLAGS)
        pair = fleet.Pair(*fleet.start_together(self.enterContext, prefill, decode))
        check_together(pair, GOLDENS, **ROUTING)
        fleet.wait_until_idle(pair.prefill, pair.decode)


@nightly_on_cpu()
class TestLongPromptsOnTwoRanks(unittest.TestCase):
    def options(self, config):
        flags = "--device=cpu", "--tp-size=2", "--chunked-prefill-size=24", "--expert-config", config, *DRAFT_FLAGS
        env = scheduler_env("slow_link_scheduler")
        return flags, {"env": env, "slots": 2}

    def check(self, server, prefill, *cases):
        before = prefill.log().count(LONG_STEP)
        requests = [request_for(golden) | fields for golden, fields in cases]
        for reply, request, (golden, _) in zip(server.post_together("/generate", requests), requests, cases):
            assert_exact(reply, request, golden)
        self.assertGreater(prefill.log().count(LONG_STEP), before)

    def test_groups_with_unequal_rows_or_none(self):
        (flags, options), short = self.options(from_disk(60, 8)), GOLDENS[1]
        long, other = (shortened(text_goldens()[name], 3) for name in ("len300", "len301"))
        with serve(*flags, "--ep-size=2", "--attn-dp-size=2", "--enable-return-routed-experts", **options) as server:
            self.check(server, server, (long, {"routed_dp_rank": 1, **ROUTING}))
            self.check(
                server,
                server,
                (other, {"routed_dp_rank": 0, **PROMPT_LOGPROBS}),
                (short, {"routed_dp_rank": 1, **ROUTING}),
            )

    def test_a_prefill_server_with_an_image(self):
        flags, options = self.options(from_disk(120, 10))
        halves = fleet.half("prefill", *flags, **options), fleet.half("decode", "--device=cpu", *DRAFT_FLAGS)
        pair = fleet.Pair(*fleet.start_together(self.enterContext, *halves))
        golden, with_image, _ = chat_goldens("exact")["image2"]
        self.check(pair, pair.prefill, (shortened(text_goldens()["len300"], 3), ROUTING))
        self.check(pair, pair.prefill, (shortened(golden, 3), ROUTING | with_image))


class TestAllAtOnce(unittest.TestCase):
    def test_two_ranks_with_an_update_from_disk_images_routing_and_prefix_hits(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        other = write_checkpoint(folder, TINY_CHECKPOINT, retrained(read_tensors(TINY_CHECKPOINT)))
        golden, with_image, _ = chat_goldens("exact")["image1"]
        request = request_for(golden := shortened(golden, 3), **ROUTING) | with_image
        flags = ("--tp-size", 2, "--page-size", 8, "--enable-return-routed-experts")
        with serve(*flags, "--expert-config", from_disk(QUARTER, 40), model=other) as server:
            self.assertNotEqual(server.post("/generate", request)["output_ids"], golden.greedy_ids)
            server.post("/update_weights_from_disk", {"model_path": str(TINY_CHECKPOINT)})
            for cached in (0, 40):
                assert_exact(reply := server.post("/generate", request), request, golden)
                self.assertEqual(reply["meta_info"]["cached_tokens"], cached)


if __name__ == "__main__":
    unittest.main()
