"""Two ranks with NCCL's collectives inside their graphs. Each is a "machine" of its own, so one GPU is enough."""

import tempfile
import unittest

from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.registry import register_cuda_ci
from testkit.replies import DEVICE, assert_greedy_paths, request_for, shortened
from testkit.server import launch_second_machine, launch_server, two_machines
from testkit.trainer import read_tensors, retrained, write_checkpoint

register_cuda_ci(est_time=45, stage="base-b", runner_config="1-gpu-small")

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

        drafts = "--speculative-algorithm", "DSPARK", "--speculative-verify", "static"
        self.check("--ep-size", 2, "--attn-dp-size", 2, *drafts, then=with_either_group_idle)


if __name__ == "__main__":
    unittest.main()
