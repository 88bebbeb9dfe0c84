"""Graphs without a GPU: they keep their fixed buffers, and a replay simply runs their work again."""

from unittest import mock

import torch

from sgl_engram.model_executor import decode_graphs, stage_graphs
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams


def _deriving_afresh():
    """A graph's rows change between replays, so the references may keep nothing that they derive from them."""
    return mock.patch.object(Rows, "once", lambda rows, function, *args: function(rows, *args))


def stand_in_for_cuda_streams():
    """With this patch, `SideStreams` runs its work on the CPU, at the moment when it would launch it."""
    main = mock.Mock()
    return mock.patch.multiple(torch.cuda, current_stream=lambda: main, Stream=mock.Mock, stream=mock.MagicMock())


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
        with _deriving_afresh():
            for place, result in zip(self.results, self.work(), strict=True):
                if place is not None:
                    place.copy_(result)


@torch.inference_mode()
def use_rerun_graphs(runner, buckets, streams=None):
    streams = streams or Streams()
    with mock.patch.object(stage_graphs, "BreakableGraph", Rerun):
        graphs = stage_graphs.StageGraphs(runner.model, runner.pools, buckets, (0, 0), streams, runner.dividing)
    runner.stage_graphs = graphs
    return graphs


@torch.inference_mode()
def use_rerun_decode_graphs(runner, buckets):
    with mock.patch.object(decode_graphs, "Buckets", lambda work, *_: _deriving_afresh()(work)):
        graphs = decode_graphs.DecodeGraphs(runner.model, runner.pools, buckets, (0, 0), Streams(), runner._tail)
    runner.decode_graphs = graphs
