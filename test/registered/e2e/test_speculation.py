"""With drafts, replies over HTTP are what they are without: images, stop strings, ranks and host tables included."""

import unittest

from testkit.chat_goldens import chat_goldens
from testkit.fixtures import text_goldens
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import ROUTING, assert_exact, request_for, serve, shortened
from testkit.tables import CONFIGS

register_cpu_ci(est_time=25, suite="base-b-test-cpu")

SPECULATE = ("--speculative-algorithm", "DSPARK", "--enable-return-routed-experts")
GOLDENS = text_goldens()


@nightly_on_cpu("test_a_stop_string_at_every_offset_of_a_block")
class TestSpeculation(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve(*SPECULATE, "--speculative-verify", "static"))

    def test_prompts_with_images(self):
        for golden, images, _ in chat_goldens("exact").values():
            request = request_for(golden, **ROUTING)
            reply = self.server.post("/generate", request | images)
            assert_exact(reply, request, golden)
            self.assertGreater(reply["meta_info"]["spec_accept_length"], 1.2)
        self.assertGreater(self.server.load()["avg_spec_accept_length"], 1.2)

    def test_a_stop_string_at_every_offset_of_a_block(self):
        golden, offsets = GOLDENS["len17"], set()
        for verifies, first in [(1, 2), (3, 11)]:  # these verifies accept whole blocks, which start at these tokens
            for count in range(first, first + 6):
                text = self.server.post("/detokenize", {"tokens": golden.greedy_ids[:count]})["text"]
                if text.endswith("\ufffd"):  # part of a character is not yet text
                    continue
                request = request_for(golden, **ROUTING)
                request["sampling_params"]["stop"] = text[1:]
                reply = self.server.post("/generate", request)
                assert_exact(reply, request, shortened(golden, count))
                info = reply["meta_info"]
                self.assertEqual(
                    (reply["text"], info["completion_tokens"], info["spec_verify_ct"]), (text[0], count, verifies)
                )
                offsets.add(count - first)
        self.assertEqual(offsets, set(range(6)))


@nightly_on_cpu()
class TestSpeculationWithOtherPlacements(unittest.TestCase):
    def test_per_rank_and_file(self):
        golden = GOLDENS["len17"]
        request = request_for(golden, **ROUTING)
        for config in (CONFIGS["per_rank"], CONFIGS["file"]):
            flags = ("--speculative-verify", "static", "--engram-config", config)
            with self.subTest(config), serve(*SPECULATE, *flags) as server:
                reply = server.post("/generate", request)
                assert_exact(reply, request, golden)
                self.assertGreater(reply["meta_info"]["spec_accept_length"], 1.2)


@nightly_on_cpu("test_measured_costs")
class TestSpeculationOnTwoRanks(unittest.TestCase):
    def generate_with_retraction(self, verify):
        flags = ("--tp-size", 2, "--ep-size", 2, "--page-size", 8, "--engram-config", CONFIGS["shared"])
        goldens = [shortened(GOLDENS[name], 24) for name in ("len1", "len2", "len17")]
        request = request_for(goldens[0], **ROUTING)
        with serve(*SPECULATE, *flags, "--speculative-verify", verify, tokens=64, slots=3) as server:
            replies = server.post("/generate", request | {"input_ids": [golden.input_ids for golden in goldens]})
        for reply, golden in zip(replies, goldens, strict=True):
            assert_exact(reply, request, golden)
        self.assertGreater(sum(reply["meta_info"]["num_retractions"] for reply in replies), 0)
        return [reply["meta_info"].get("spec_verify_ct", 0) for reply in replies]

    def test_every_request_is_verified(self):
        self.assertGreater(min(self.generate_with_retraction("static")), 0)

    def test_measured_costs(self):
        """Which requests draft follows the machine's timings."""
        self.assertGreater(sum(self.generate_with_retraction("adaptive")), 0)


@nightly_on_cpu()
class TestSpeculationInTwoGroups(unittest.TestCase):
    def test_one_group_retracts_while_the_other_drafts_by_measured_costs(self):
        goldens = [shortened(GOLDENS[name], 24) for name in ("len1", "len2", "len17", "len33")]
        request = request_for(goldens[0], **ROUTING, routed_dp_rank=[0, 0, 0, 1])
        with serve(*SPECULATE, "--tp-size", 2, "--attn-dp-size", 2, "--page-size", 8, tokens=64, slots=3) as server:
            replies = server.post("/generate", request | {"input_ids": [golden.input_ids for golden in goldens]})
        for reply, golden in zip(replies, goldens, strict=True):
            assert_exact(reply, request, golden)
        for count in ("num_retractions", "spec_verify_ct"):
            self.assertGreater(sum(reply["meta_info"].get(count, 0) for reply in replies), 0)


if __name__ == "__main__":
    unittest.main()
