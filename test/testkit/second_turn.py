"""Which entries attention is given on a long cached prefix, by graphs that were captured at position 0 or eagerly."""

from dataclasses import replace
from unittest import mock

from sgl_engram.layers.step import bounded_by
from sgl_engram.model_executor.decode_graphs import DecodeGraphs
from sgl_engram.model_executor.stage_graphs import StageGraphs
from sgl_kernel_ext.ops import Ops

# Padding can change which kernel serves a product, and with it the rounding. This is a whole bucket.
SUFFIX = 64


class Picks:
    """Wraps ops so that, in a graph too, each attention copies its picks to where the test can read them."""

    def __init__(self):
        self.by_layer = {}

    def __call__(self, ops):
        def attend(q, sink, rope, rows, recent, window, picked, *rest):
            if picked is not None and picked.picks is not None:
                if sink.data_ptr() not in self.by_layer:
                    self.by_layer[sink.data_ptr()] = picked.picks.new_zeros(SUFFIX, picked.picks.shape[1])
                self.by_layer[sink.data_ptr()][: len(q)] = picked.picks[:SUFFIX]
            return ops.attend_and_project(q, sink, rope, rows, recent, window, picked, *rest)

        return Ops(vars(ops) | {"attend_and_project": attend})

    def latest(self, rows):
        return [picks[:rows].tolist() for picks in self.by_layer.values()]


def second_turn(start, prompt, suffix=SUFFIX, **flags):
    """A graph's worth of new tokens on a long cached prefix, then decoding: the picks of each, and the reply."""
    picks = Picks()
    server = start(wrap_ops=picks, decoder_replay="off", chunked_prefill_size=1024, **flags)
    server.poison_free_memory()
    with mock.patch.object(server.runner, "stage_graphs", None):  # the same prefix, bit for bit
        server.generate(prompt[: -suffix + 1], 1)
    reply = server.submit(prompt, 12)
    server.step()
    prefill = picks.latest(suffix)
    server.drain()
    assert reply.cached_tokens == len(prompt) - suffix
    return prefill, picks.latest(1), reply


def check_that_shortcuts_show(start, prompt, suffix=SUFFIX):
    """Each kind of graph picks other entries than an eager forward if it keeps the context that it was captured on."""
    eager_prefill, eager_decode, _ = second_turn(start, prompt, suffix, disable_cuda_graph=True)
    run, decode = StageGraphs.run, DecodeGraphs._forward

    def as_captured(graphs, stage, carry, step):
        return run(graphs, stage, carry, replace(step, with_longest=bounded_by(1)))

    with mock.patch.object(StageGraphs, "run", as_captured):
        assert second_turn(start, prompt, suffix)[0] != eager_prefill
    with mock.patch.object(
        DecodeGraphs, "_forward", lambda self, size, longest, streams: decode(self, size, 1, streams)
    ):
        prefill, decoded, _ = second_turn(start, prompt, suffix)
    assert prefill == eager_prefill
    assert decoded != eager_decode
