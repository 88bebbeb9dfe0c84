"""Two ranks with NCCL's collectives inside their graphs. Each is a "machine" of its own, so one GPU is enough."""

import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

from testkit.drafts import DRAFT_FLAGS
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.real_widths import write_real_widths
from testkit.registry import register_cuda_ci
from testkit.replies import DEVICE, assert_greedy_paths, greedy, request_for, shortened
from testkit.server import launch_second_machine, launch_server, scheduler_env, two_machines
from testkit.trainer import read_tensors, retrained, write_checkpoint

register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")

GOLDENS = [shortened(text_goldens("released")[name], 8) for name in ("len300", "len301")]
SIZES = ("--max-total-tokens", 4096, "--max-running-requests", 2, "--chunked-prefill-size", 128)


def own_host(name):
    return {"NCCL_HOSTID": name, "NCCL_NET": "Socket"}


@unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
class TestNcclRanks(unittest.TestCase):
    def check(self, *flags, then=lambda server: None):
        """The graphs are captured on other weights, so this covers an update as well."""
        folder = self.enterContext(tempfile.TemporaryDirectory())
        other = write_checkpoint(folder, TINY_CHECKPOINT, retrained(read_tensors(TINY_CHECKPOINT)))
        flags += (*two_machines(), *SIZES)
        self.enterContext(launch_second_machine(*flags, model=other, env=own_host("second")))
        with launch_server(*flags, model=other, env=own_host("first")) as server:
            self.assertIn("Capturing graphs", server.log())
            server.post("/update_weights_from_disk", {"model_path": str(TINY_CHECKPOINT)})
            assert_greedy_paths(self, GOLDENS, server.post_together("/generate", list(map(request_for, GOLDENS))))
            then(server)

    def test_tensor_parallel(self):
        self.check()

    def test_expert_and_data_parallel(self):
        self.check("--ep-size", 2, "--attn-dp-size", 2)

    def test_data_parallel_with_drafts(self):
        def with_either_group_idle(server):
            for group in (0, 1):
                replies = server.post_together(
                    "/generate", [request_for(each, routed_dp_rank=group) for each in GOLDENS]
                )
                assert_greedy_paths(self, GOLDENS, replies)
                self.assertTrue(all(reply["meta_info"]["spec_verify_ct"] for reply in replies))

        self.check("--ep-size", 2, "--attn-dp-size", 2, *DRAFT_FLAGS, then=with_either_group_idle)


@unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
class TestPeerMemory(unittest.TestCase):
    def replies(self, model, *flags):
        """At the published widths. The long prompt's first chunk is divided among the ranks, and its rest is not."""
        env = scheduler_env("peer_memory_scheduler")
        flags += ("--tp-size", 2, "--load-format", "dummy", "--language-only", "--no-enable-hierarchical-cache")
        with launch_server(*flags, *SIZES[:4], model=model, env=env) as server:
            replies = server.post_together("/generate", [greedy(list(range(5, end)), 6) for end in (20, 1300)])
            return [reply["meta_info"]["output_token_logprobs"] for reply in replies], server.log()

    def test_it_and_divided_rows_give_the_bits_of_nccl_on_whole_rows(self):
        write_real_widths(folder := self.enterContext(tempfile.TemporaryDirectory()))
        with ThreadPoolExecutor() as pool:
            plain = pool.submit(self.replies, folder, "--disable-custom-all-reduce", *SIZES[4:])
            found, log = self.replies(folder, "--chunked-prefill-size", 1100)
        expected, plain_log = plain.result()
        self.assertEqual([each.count("use peer memory for up to 64 rows") for each in (log, plain_log)], [1, 0])
        self.assertEqual(found, expected)


if __name__ == "__main__":
    unittest.main()
