"""Engram history and the token table follow a request's tokens, whatever its slot held before."""

import unittest
from types import SimpleNamespace

import torch

from sgl_engram.batch.forward_batch import ForwardBatch
from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.row_plan import RowPlan
from sgl_engram.batch.schedule_batch import ScheduleBatch, Span
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.layout import EngramLayout
from sgl_engram.mem_cache.kv_cache_manager import Allocation
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager
from sgl_engram.protocol.messages import Generate, SamplingParams
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import Rows
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

CPU, SLOTS = torch.device("cpu"), 3
CONFIG = ModelConfig.load(ServerArgs(model_path=str(TINY_CHECKPOINT)))
STALE = [91, 92, 93]


def span(tokens, start, end, slot):
    req = Req(Generate(slot, tokens, SamplingParams(8)), 0)
    run = Run(Allocation(req.cache_key, slot, [], 0, None), RowPlan((0,), 0), len(tokens), None, start, start)
    return Span(req, run, start, end)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class TestEngramHistory(unittest.TestCase):
    def setUp(self):
        layout = EngramLayout.from_config(CONFIG.family)
        self.hasher = EngramHasher(layout, [token % 644 for token in range(1536)], 2, SLOTS, Ops(), CPU)
        self.hasher.history[:] = ints(STALE)
        self.manager = NgramEmbeddingManager.from_model(SimpleNamespace(engram_hasher=self.hasher), CONFIG, None)

    def extend(self, *spans):
        batch = ForwardBatch.mixed(self.manager.prepare_for_forward(ScheduleBatch([], list(spans))), None, 1536, CPU)
        self.manager.load_history(batch.engram_history, list(spans))
        return batch, self.forward(batch.input_ids, batch.stages[0].rows)

    def forward(self, ids, rows):
        table_rows = self.hasher(ids, rows)
        self.manager.update_after_forward(ids, rows)
        return table_rows

    def test_an_engram_model_has_history_and_no_table(self):
        self.assertEqual((CONFIG.use_engram, CONFIG.use_ngram_embedding, CONFIG.ngram_embedding_n), (True, False, 0))
        self.assertEqual((self.manager.enabled, self.manager.table, self.manager.n), (False, None, 0))
        self.assertEqual((self.hasher.history.shape, self.hasher.history.dtype), ((SLOTS + 1, 3), torch.int32))

    def test_only_an_extend_is_given_history(self):
        decode = ScheduleBatch([span([5, 6], 1, 2, 0)])
        self.assertIsNone(self.manager.prepare_for_forward(decode).engram_history)

    def test_an_extend_reads_the_ids_before_it_and_stores_its_last(self):
        tokens = [5, 6, 7, 8, 9, 10]
        batch, _ = self.extend(span(tokens, 0, 2, 2), span(tokens, 2, 3, 0), span(tokens, 4, 6, 1))
        self.assertEqual(batch.engram_history.tolist(), [[0, 0, 0], [0, 5, 6], [6, 7, 8]])
        self.assertEqual(self.hasher.history.tolist(), [[5, 6, 7], [8, 9, 10], [0, 5, 6], STALE])

    def test_every_way_to_a_position_hashes_alike(self):
        tokens = [11, 12, 13, 14, 15, 16, 17]
        _, whole = self.extend(span(tokens, 0, 7, 0))
        for start in range(1, 7):
            self.hasher.history[:] = ints(STALE)
            self.assertTrue(torch.equal(self.extend(span(tokens, start, 7, 1))[1], whole[start:]))
        self.extend(span(tokens, 0, 1, 2))
        for position in range(1, 7):
            rows = Rows.build(positions=ints([position]), slots=ints([2]))
            self.assertTrue(torch.equal(self.forward(ints([tokens[position]]), rows)[0], whole[position]))

    def test_a_verify_leaves_history_to_the_commit(self):
        _, whole = self.extend(span([1, 2, 3, 4, 5], 0, 5, 1))
        self.extend(span([1, 2, 3], 0, 3, 0))
        rows = Rows(ints([[3, 4], [0, 0], [0, 1], [1, 0], [0, 0], [0, 0]]))
        self.assertTrue(torch.equal(self.hasher(ints([4, 5]), rows), whole[3:]))
        self.assertEqual(self.hasher.history[0].tolist(), [1, 2, 3])

    def test_a_commit_takes_the_anchor_and_the_accepted_drafts(self):
        verified = ints([[10, 11, 12, 13, 14], [20, 21, 22, 23, 24], [30, 31, 32, 33, 34]])
        self.manager.update_after_verify(verified, ints([2, 0, 1]), ints([1, 5, 2]))
        self.assertEqual(self.hasher.history.tolist(), [[22, 23, 24], [93, 30, 31], [92, 93, 10], STALE])


class TestTokenTable(unittest.TestCase):
    def setUp(self):
        config = SimpleNamespace(use_ngram_embedding=True, use_engram=False, ngram_embedding_n=3)
        self.table = torch.full((SLOTS + 1, 8), 99, dtype=torch.int32)
        pools = SimpleNamespace(tokens=self.table)
        self.manager = NgramEmbeddingManager.from_model(SimpleNamespace(engram_hasher=None), config, pools)

    def assert_only_slot_1_holds(self, tokens):
        self.assertEqual(self.table.tolist(), [[99] * 8, tokens, [99] * 8, [99] * 8])

    def test_an_extend_writes_its_tokens_and_a_draw_the_next(self):
        self.assertTrue(self.manager.enabled)
        extend = ScheduleBatch(prefills=[span([1, 2, 3, 4, 5, 6], 4, 6, 1)])
        self.assertIsNone(self.manager.prepare_for_forward(extend).engram_history)
        self.manager.update_after_decode(ints([9]), ints([1]), ints([6]))
        self.assert_only_slot_1_holds([99, 99, 3, 4, 5, 6, 9, 99])

    def test_a_request_prefilled_elsewhere_gets_what_its_next_row_reads(self):
        self.manager.seed([span([5, 6, 7, 8], 0, 4, 1)])
        self.assert_only_slot_1_holds([99, 99, 7, 8, 99, 99, 99, 99])

    def test_a_failed_draw_leaves_a_valid_token(self):
        self.manager.update_after_decode(ints([-1]), ints([1]), ints([0]))
        self.assert_only_slot_1_holds([0, *[99] * 7])


if __name__ == "__main__":
    unittest.main()
