"""A half-prefilled request emits no token and pollutes no history."""

import unittest
from unittest import mock

from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=6, suite="base-a-test-cpu")


class TestChunkedReqGate(unittest.TestCase):
    def check(self, **flags):
        goldens = text_goldens()
        short, long = goldens["len3"], goldens["len33"]
        server = InProcess(device="cpu", dtype="float32", chunked_prefill_size=7, **flags)
        history, sample = server.runner.ngram.engram_hasher.history, mock.Mock(wraps=server.runner.feed_back)
        server.runner.feed_back = sample
        stream, chunked = server.submit(short.input_ids, 12), server.submit(long.input_ids, 4)

        seen = []
        server.step()
        while reqs := server.scheduler._batcher.chunked_reqs:
            (req,) = reqs
            done = req.run.launched
            seen.append(done)
            self.assertEqual(chunked.tokens, [])
            self.assertEqual(list(req.tokens), long.input_ids)
            self.assertEqual(history[req.run.allocation.slot].tolist(), long.input_ids[done - 3 : done])
            self.assertNotIn(req, [span.req for call in sample.call_args_list for span in call.args[1].spans])
            server.step()
        self.assertEqual(sorted(set(seen)), [4, 11, 18, 25, 32])  # the first chunk is shared with the short prompt
        self.assertGreater(len(stream.tokens), 3)

        server.drain()
        self.assertEqual((stream.tokens, chunked.tokens), (short.greedy_ids[:12], long.greedy_ids[:4]))

    def test_with_overlap(self):
        self.check()

    def test_without_overlap(self):
        self.check(disable_overlap_schedule=True)


if __name__ == "__main__":
    unittest.main()
