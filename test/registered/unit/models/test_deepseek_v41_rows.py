"""The model's insides against the goldens: which rows each layer runs, what it picks, and what it never reads."""

import unittest
from unittest import mock

import torch

from sgl_engram.models.deepseek import indexer
from sgl_kernel_ext.ops import Ops
from testkit.fixtures import golden_tensors, text_goldens, tolerances
from testkit.in_process import InProcess
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close

register_cpu_ci(est_time=50, suite="base-a-test-cpu")
register_cuda_ci(est_time=40, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens()
LONG = GOLDENS["len700"]
LAYERS, INDEX_SOURCES = 12, (2, 4, 6, 8, 10)


class Watch:
    """Notes the positions that each layer's attention runs, and their picks."""

    def __init__(self):
        self._layers = {}
        self.clear()

    def clear(self):
        self.positions, self.picks = [[] for _ in range(LAYERS)], [[] for _ in range(LAYERS)]

    def __call__(self, ops):
        def attend(q, sink, rope, rows, recent, window, picked, *more):
            layer = self._layers.setdefault(sink.data_ptr(), len(self._layers))
            self.positions[layer] += rows.positions.tolist()
            self.picks[layer] += picked.picks.tolist() if picked else []
            return ops.attend(q, sink, rope, rows, recent, window, picked, *more)

        return Ops(vars(ops) | {"attend": attend})


def start(**flags):
    watch = Watch()
    return InProcess(wrap_ops=watch, **{"dtype": "float32", "page_size": 8} | flags), watch


class TestRows(unittest.TestCase):
    def assert_exact(self, reply, golden):
        self.assertEqual(reply.tokens, golden.greedy_ids[: len(reply.tokens)])
        assert_close(reply.logprobs, golden.greedy_logprobs[: len(reply.tokens)])

    def first_rows(self, server, watch, hit=0, **request):
        """Each layer's first row for `LONG` after a hit, checking that it runs every row from there, once."""
        if hit:
            server.generate([*LONG.input_ids[:hit], 0], 1)
        server.poison_free_memory()
        watch.clear()
        reply = server.generate(LONG.input_ids, 4, **request)
        self.assertEqual((reply.cached_tokens, len(reply.tokens)), (hit, 4))
        if server.args.decoder_replay != "bounded":
            self.assert_exact(reply, LONG)
        for positions in watch.positions:
            self.assertEqual(positions, list(range(positions[0], 703)))
        return [positions[0] for positions in watch.positions]

    def test_a_cold_prompt_runs_the_cone(self):
        decoder = [513, 544, 575, 606, 637, 668]  # 31 rows more for each layer, back from row 699
        for chunk in (64, -1):
            self.assertEqual(
                self.first_rows(*start(max_stored_windows=0, chunked_prefill_size=chunk)), [0] * 6 + decoder
            )

    def test_a_hit_without_a_window_runs_the_cone_below_it(self):
        decoder = [513, 544, 575, 606, 637, 668]
        for hit, lowest in [(256, 70), (384, 198), (640, 327)]:
            encoder = list(range(lowest, lowest + 6 * 31, 31))
            self.assertEqual(
                self.first_rows(*start(max_stored_windows=0, chunked_prefill_size=100), hit), encoder + decoder
            )

    def test_a_stored_window_spares_the_rows_before_it(self):
        decoder = [509, 540, 571, 602, 633, 664]  # back from the row before the last page edge, whose window is stored
        for hit in (256, 384, 640):
            self.assertEqual(self.first_rows(*start(), hit), [hit] * 6 + [max(hit, row) for row in decoder])

    def test_other_replay_modes(self):
        self.assertEqual(self.first_rows(*start(decoder_replay="off")), [0] * 12)
        self.assertEqual(self.first_rows(*start(decoder_replay="off"), 256), [256] * 12)
        self.assertEqual(self.first_rows(*start(decoder_replay="bounded")), [0] * 6 + [668] * 6)

    def test_keep_all_leaves_its_neighbour_trimmed(self):
        server, watch = start(max_stored_windows=0)
        scored, plain = server.submit(GOLDENS["len300"].input_ids, 1, prompt_start=0), server.submit(LONG.input_ids, 1)
        server.drain()
        self.assertEqual(watch.positions[-1], [*range(300), *range(668, 700)])
        assert_close(scored.prompt_logprobs, GOLDENS["len300"].next_logprobs)
        self.assert_exact(plain, LONG)

    def test_retraction_and_slot_reuse_over_poisoned_memory(self):
        for serial in (False, True):
            server, _ = start(max_total_tokens=96, max_running_requests=2, disable_overlap_schedule=serial)
            replies = {name: server.submit(GOLDENS[name].input_ids, 20) for name in ("len31", "len33", "len1", "len17")}
            while server.scheduler.busy:
                server.poison_free_memory()
                server.step()
            self.assertGreater(sum(reply.retractions for reply in replies.values()), 0)
            for name, reply in replies.items():
                self.assertEqual(len(reply.tokens), 20)
                self.assert_exact(reply, GOLDENS[name])

    def test_the_longest_prompt_is_scored_in_tiles_beside_a_stream(self):
        longest, budget, sizes = GOLDENS["len300"], 5000, []

        def measured(ops):
            def index_scores(*arguments):
                sizes.append((scores := ops.index_scores(*arguments)).numel())
                return scores

            return Ops(vars(ops) | {"index_scores": index_scores})

        server = InProcess(wrap_ops=measured, dtype="float32", context_length=len(longest.input_ids) + 2)
        stream = server.submit(GOLDENS["len17"].input_ids, 5)
        server.step()
        with mock.patch.object(indexer, "SCORES_AT_ONCE", budget):
            self.assert_exact(server.generate(longest.input_ids, 2), longest)
        self.assert_exact(stream, GOLDENS["len17"])
        self.assertEqual(len(stream.tokens), 5)
        self.assertTrue(budget / 2 < max(sizes) <= budget, max(sizes))


@nightly_on_cpu("test_released_tier")
class TestPicks(unittest.TestCase):
    def picks(self, name, **flags):
        """[positions, index sources, top-k] for the prompt."""
        server, watch = start(decoder_replay="off", disable_cuda_graph=True, **flags)
        server.generate(GOLDENS[name].input_ids, 1)
        return torch.tensor([watch.picks[layer] for layer in INDEX_SOURCES]).transpose(0, 1)

    def test_exact_tier(self):
        """Small chunks take the short-context shortcut at first, and must still write their keys."""
        expected = golden_tensors("exact")["len300.index_picks"][:300].tolist()
        self.assertEqual(self.picks("len300", chunked_prefill_size=15).tolist(), expected)
        with mock.patch.object(indexer, "SCORES_AT_ONCE", 5000):
            self.assertEqual(self.picks("len300").tolist(), expected)

    def test_released_tier(self):
        found = wanted = 0
        for name in ("len300", "len301", "len700"):
            picks = self.picks(name, dtype="bfloat16", chunked_prefill_size=64)
            golden = golden_tensors("released")[f"{name}.index_picks"][: len(picks)]
            found += ((golden[..., None] == picks[..., None, :]).any(-1) & (golden >= 0)).sum()
            wanted += (golden >= 0).sum()
        self.assertGreaterEqual(found / wanted, tolerances("released")["picks"])


if __name__ == "__main__":
    unittest.main()
