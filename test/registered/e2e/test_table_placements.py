"""The exact tier holds wherever the Engram tables are, for one rank and for two."""

import re
import unittest
from pathlib import Path

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.table_placement import HOST_LAYOUT, HOST_TABLE
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.in_process import InProcess
from testkit.processes import children
from testkit.registry import register_cpu_ci
from testkit.replies import DEVICE, PROMPT_LOGPROBS, assert_close, check_alone, check_together, serve, shortened
from testkit.tables import CONFIGS

register_cpu_ci(est_time=35, suite="base-b-test-cpu")

GOLDENS = [shortened(text_goldens()[name], 4) for name in ("len2", "len33")]


class TestOneRank(unittest.TestCase):
    def test_every_placement(self):
        for placement, config in CONFIGS.items():
            with self.subTest(placement), self.assertLogs("sgl_engram") as logs:
                engine = InProcess(device=DEVICE, dtype="float32", engram_config=config, chunked_prefill_size=20)
                replies = [engine.submit(golden.input_ids, 4) for golden in GOLDENS]
                engine.drain()
                self.assertEqual(sum(f"placement {placement}:" in line for line in logs.output), 2)
                for reply, golden in zip(replies, GOLDENS, strict=True):
                    self.assertEqual(reply.tokens, golden.greedy_ids)
                    assert_close(reply.logprobs, golden.greedy_logprobs, golden.name)

    def test_random_weights_have_no_file(self):
        with self.assertRaisesRegex(StartupError, "--load-format dummy"):
            InProcess(device=DEVICE, load_format="dummy", engram_config=CONFIGS["file"])


class TestTwoRanks(unittest.TestCase):
    """Shards on the device are the default, which test_parallel_layouts covers."""

    def mappings(self, server, pattern):
        """For each rank, the permissions and inodes of its mappings whose names match."""
        maps = [Path(f"/proc/{rank}/maps").read_text() for rank in children(server.process.pid)]
        return [set(re.findall(rf"^\S+ (\S+) \S+ \S+ (\d+) +{pattern}", text, re.MULTILINE)) for text in maps]

    def test_shared_is_one_copy_of_each_table(self):
        with serve("--tp-size", 2, "--engram-config", CONFIGS["shared"]) as server:
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)
            first, second = self.mappings(server, "/memfd:sgl-engram-table")
            self.assertEqual((len(first), first), (2, second))

    def test_per_rank_by_the_variables_with_an_idle_group(self):
        with serve("--tp-size", 2, "--attn-dp-size", 2, env={HOST_TABLE: "1", HOST_LAYOUT: "per_rank"}) as server:
            check_alone(server, GOLDENS[1], routed_dp_rank=1, **PROMPT_LOGPROBS)
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)
            self.assertIn("placement per_rank:", server.log())

    def test_file_is_mapped_read_only(self):
        with serve("--tp-size", 2, "--engram-config", CONFIGS["file"]) as server:
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)
            mapped = self.mappings(server, re.escape(str(TINY_CHECKPOINT)))
            self.assertEqual([{access for access, _ in rank} for rank in mapped], [{"r--s"}] * 2)


if __name__ == "__main__":
    unittest.main()
