"""A hit from the host cache is exact in float32, and has the cold run's bits in the default number format."""

import re
import tempfile
import unittest
from pathlib import Path

from testkit import fleet
from testkit.chat_goldens import chat_goldens
from testkit.drafts import DRAFT_FLAGS
from testkit.fixtures import text_goldens
from testkit.processes import children
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import ROUTING, assert_exact, fresh_salt, greedy, request_for, serve, shortened
from testkit.tiny_llama import prompt, write_llama
from testkit.tiny_longcat import goldens_of, write_longcat
from testkit.transformers_oracle import golden_from

register_cpu_ci(est_time=60, suite="base-b-test-cpu")
register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")

POOL = 128
FLAGS = ("--page-size", 8, "--hicache-ratio", 8, "--max-stored-windows", 1, "--enable-metrics")
GOLDEN = shortened(text_goldens()["len33"], 6)


def evict(server):
    """Fills the device's pool and its stored window with another prompt."""
    server.post("/generate", greedy([7] * (POOL - 2), 2, **fresh_salt()))


def host_hits(server):
    metrics = server.request("GET", "/metrics").body.decode()
    return float(re.search(r"^sglang:host_cached_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1])


def mapped_bytes(server):
    """Of shared memory, in each rank."""
    maps = (Path(f"/proc/{pid}/maps").read_text() for pid in children(server.process.pid))
    spans = (re.findall(r"^(\w+)-(\w+) .* (\d+) +/memfd:sgl-engram-host-cache", text, re.MULTILINE) for text in maps)
    return [{(inode, int(end, 16) - int(start, 16)) for start, end, inode in found} for found in spans]


class HostCacheCase(unittest.TestCase):
    def cold_and_hit(self, server, request, length, owner=None):
        cold = server.post("/generate", request)
        evict(server)
        before, hit = host_hits(owner or server), server.post("/generate", request)
        cached = (length - 1) // 8 * 8
        self.assertEqual((hit["meta_info"]["cached_tokens"], host_hits(owner or server) - before), (cached, cached))
        return cold, hit

    def check(self, server, golden, owner=None, **fields):
        request = request_for(golden, **fields)
        for reply in self.cold_and_hit(server, request, len(golden.input_ids), owner):
            assert_exact(reply, request, golden)


class TestExactTier(HostCacheCase):
    def test_two_ranks_that_share_one_copy_with_drafts_routing_and_images(self):
        server = self.enterContext(
            serve(*FLAGS, *DRAFT_FLAGS, "--tp-size", 2, "--enable-return-routed-experts", tokens=POOL)
        )
        image, native, _ = chat_goldens("exact")["image2"]
        request = request_for(image := shortened(image, 4), **ROUTING) | native
        for reply in self.cold_and_hit(server, request, len(image.input_ids)):
            assert_exact(reply, request, image)
        self.check(server, GOLDEN, **ROUTING)
        self.assertEqual(server.load()["num_replayed_tokens"], 0)  # the windows came back too
        first, second = mapped_bytes(server)
        self.assertEqual((len(first), first), (1, second))


@nightly_on_cpu()
class TestOtherLayouts(HostCacheCase):
    def test_on_a_prefill_server(self):
        halves = (fleet.half(mode, *FLAGS, tokens=POOL) for mode in ("prefill", "decode"))
        pair = fleet.Pair(*fleet.start_together(self.enterContext, *halves))
        self.check(pair, GOLDEN, pair.prefill, **ROUTING)
        fleet.wait_until_idle(pair.prefill, pair.decode)

    def test_llama_on_four_ranks_of_which_two_hold_each_kv_head(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        golden = golden_from(write_llama(folder), prompt(90), 5)
        self.check(self.enterContext(serve(*FLAGS, "--tp-size", 4, model=folder, tokens=POOL)), golden)

    def test_data_parallel_groups_keep_their_own(self):
        server = self.enterContext(serve(*FLAGS, "--tp-size", 2, "--attn-dp-size", 2, tokens=POOL))
        for rank in (0, 1, 0, 1):
            request = request_for(GOLDEN, routed_dp_rank=rank)
            assert_exact(server.post("/generate", request), request, GOLDEN)
            server.post("/generate", greedy([7 + rank] * (POOL - 2), 2, routed_dp_rank=rank, **fresh_salt()))
        self.assertEqual(host_hits(server), 2 * 32)

        request = greedy(list(range(100)), 1)
        server.post("/generate", request | {"routed_dp_rank": 1})
        for _ in range(3):
            server.post("/generate", greedy([7] * (POOL - 2), 2, routed_dp_rank=1, **fresh_salt()))
        self.assertEqual(server.post("/generate", request)["meta_info"]["cached_tokens"], 96)  # it finds its group

    def test_longcat_whose_embedding_reads_the_tokens_before_a_hit(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        golden = goldens_of(write_longcat(folder), 5)[-1]
        self.check(self.enterContext(serve(*FLAGS, model=folder, tokens=POOL)), golden)


@nightly_on_cpu()
class TestSameBits(HostCacheCase):
    def test_a_hit_gives_the_cold_runs_bits(self):
        server = self.enterContext(serve(*FLAGS, dtype="bfloat16", tokens=POOL))
        ids = text_goldens()["len300"].input_ids[:100]
        cold, hit = self.cold_and_hit(server, greedy(ids, 12, top_logprobs_num=8), len(ids))
        self.assertEqual(hit["meta_info"]["output_top_logprobs"], cold["meta_info"]["output_top_logprobs"])


if __name__ == "__main__":
    unittest.main()
