"""Stage graphs without a GPU: they keep their fixed buffers, and a replay simply runs their work again."""

from unittest import mock

import torch

from sgl_engram.model_executor import stage_graphs
from sgl_kernel_ext.rows import Rows


class Rerun:
    def __init__(self, pool, example):
        self.live = example

    def capture(self, work):
        self.work, self.results = work, work()
        return self.results

    def eager(self, call):
        return call(self.live)

    def replay(self, live):
        self.live = live
        # A graph's rows change between replays, so the references may keep nothing that they derive from them.
        with mock.patch.object(Rows, "once", lambda rows, function, *args: function(rows, *args)):
            for place, result in zip(self.results, self.work(), strict=True):
                if place is not None:
                    place.copy_(result)


@torch.inference_mode()
def use_rerun_graphs(runner, buckets):
    with mock.patch.object(stage_graphs, "BreakableGraph", Rerun):
        graphs = stage_graphs.StageGraphs(runner.model, runner.pools, buckets, (0, 0), runner.dividing)
    runner.stage_graphs = graphs
    return graphs
