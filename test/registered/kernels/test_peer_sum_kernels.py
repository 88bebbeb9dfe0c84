"""Sums through mailboxes, with the ranks as streams of one GPU. `test_rank_sums.py` has them as processes."""

import functools
import random
import unittest

import torch

from sgl_kernel_ext.hopper import hyper as hopper
from sgl_kernel_ext.mailboxes import CALLS, Mailboxes, mailbox_shape
from sgl_kernel_ext.reference.hyper import HyperWeights
from testkit.op_cases import EPS, ON_GPU, ON_HOPPER, randn
from testkit.registry import register_cuda_ci

register_cuda_ci(est_time=20, stage="base-b", runner_config="1-gpu-small")

WIDTH = 4096
KINDS = ["all_reduce", "reduce_scatter", *["hyper_step", "hyper_enter"] * ON_HOPPER]


def connect(ranks, rows, timeout):
    boxes = [torch.zeros(mailbox_shape(ranks, rows * WIDTH), dtype=torch.int64, device="cuda") for _ in range(ranks)]
    return [Mailboxes(boxes, rank, timeout) for rank in range(ranks)]


def same_bits(found, expected):
    return all(a.view(torch.int16).equal(b.view(torch.int16)) for a, b in zip(found, expected, strict=True))


class Call:
    """One sum, with every rank's inputs."""

    def __init__(self, kind, ranks, rows):
        width = WIDTH if kind.startswith("hyper") else WIDTH - 1021
        self.kind, self.parts = kind, randn(ranks, ranks if kind == "reduce_scatter" else 1, rows, width)
        float32 = functools.partial(randn, dtype=torch.float32)
        self.streams, self.step = randn(rows, 4, WIDTH), (float32(rows, 24), randn(WIDTH), EPS)
        reader = HyperWeights(float32(4, 4 * WIDTH, scale=0.01), float32(4), float32(1), 0, 1e-6, EPS)
        self.reader = reader if kind == "hyper_enter" else None
        self.renew()

    def renew(self):
        """With values of such unlike sizes that the order of a sum shows."""
        self.parts.copy_(randn(*self.parts.shape) * 2.0 ** torch.randint_like(self.parts, -14, 14))
        self.parts[..., 0] = -0.0

    def run(self, mailboxes, rank):
        if self.kind == "reduce_scatter":
            return [mailboxes.reduce_scatter(self.parts[rank])]
        if self.kind == "all_reduce":
            return [mailboxes.all_reduce(self.parts[rank, 0])]
        return hopper.sum_and_step(self.streams, self.parts[rank, 0], mailboxes, *self.step, self.reader)

    def expected(self, rank):
        total = functools.reduce(torch.add, self.parts[:, rank % self.parts.shape[1]].float()).bfloat16()
        if self.reader:
            return hopper.hyper_enter(self.streams, total, *self.step, self.reader)
        return hopper.hyper_step(self.streams, total, *self.step) if self.kind == "hyper_step" else [total]


@unittest.skipUnless(ON_GPU and torch.version.hip is None, "needs an NVIDIA GPU")
class TestPeerSum(unittest.TestCase):
    def test_the_last_rank_to_arrive_gets_the_sum_in_rank_order(self):
        """The others wait for nobody, so no two kernels have to run at once, and a sanitizer can watch."""
        for ranks, rows in [(2, 1), (3, 5), (8, 70)]:
            views = connect(ranks, rows, timeout=0)
            for turn, kind in enumerate(KINDS):
                call, last = Call(kind, ranks, rows), turn % ranks
                for rank in set(range(ranks)) - {last}:
                    call.run(views[rank], rank)
                with self.subTest(ranks=ranks, kind=kind):
                    self.assertTrue(same_bits(call.run(views[last], last), call.expected(last)))

    def run_together(self, ranks, calls, delay, first_count=0):
        views, graphs, results = connect(ranks, 6, timeout=0), [], []
        for rank, view in enumerate(views):
            for call in calls:  # loading a kernel may wait for those that are running
                call.run(view, rank)
        for rank, view in enumerate(connect(ranks, 6, timeout=10)):
            views[rank], view.state[CALLS:] = view, first_count
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                results.append([(delay(rank), call.run(view, rank))[1] for call in calls])
        streams = [torch.cuda.Stream() for _ in views]
        for _ in range(20):
            for call in calls:
                call.renew()
            torch.cuda.synchronize()
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            torch.cuda.synchronize()
            self.assertEqual([view.missing_rank() for view in views], [None] * ranks)
            for rank, own in enumerate(results):
                self.assertTrue(all(same_bits(found, call.expected(rank)) for call, found in zip(calls, own)))

    def test_ranks_that_overtake_each_other_in_graphs(self):
        draw = random.Random(0)
        for ranks in (2, 4):
            calls = [Call(draw.choice(KINDS), ranks, draw.randint(1, 6)) for _ in range(31)]
            self.run_together(ranks, calls, lambda _: torch.cuda._sleep(draw.choice([1, 1, 3_000, 200_000])))

    def test_calls_back_to_back_while_the_counts_wrap(self):
        self.run_together(2, [Call(kind, 2, 1) for kind in KINDS * 3], lambda _: None, first_count=2**32 - 7)

    def test_a_rank_that_is_a_call_ahead_spoils_nothing(self):
        """Rank 1 gets its first sum while rank 0 is looking away, and sends its part of the second."""
        for kind in KINDS:
            (slow, fast), first, second = connect(2, 3, timeout=0), Call(kind, 2, 3), Call(kind, 2, 3)
            first.run(fast, 1)
            second.run(fast, 1)
            with self.subTest(kind):
                self.assertTrue(same_bits(first.run(slow, 0), first.expected(0)))
                self.assertTrue(same_bits(second.run(slow, 0), second.expected(0)))

    def test_a_rank_that_never_comes_is_named_and_only_waited_for_once(self):
        for kind in KINDS:
            views, call = connect(3, 2, timeout=0), Call(kind, 3, 2)
            call.run(views[2], 2)
            views[0].set_timeout(0.01)
            with self.subTest(kind):
                self.assertTrue(call.run(views[0], 0)[-1].isnan().all())
                self.assertEqual((views[0].missing_rank(), views[0].state[0].item()), (1, 0))
                self.assertTrue(call.run(views[0], 0)[-1].isnan().all())
                self.assertEqual(views[0].missing_rank(), 1)

    def test_what_does_not_fit_is_refused(self):
        view, _ = connect(2, 1, timeout=0)
        for tensor in (randn(WIDTH + 1), randn(8, dtype=torch.float32)):
            self.assertRaisesRegex(ValueError, "mailboxes hold 4096 bfloat16 values", view.all_reduce, tensor)


if __name__ == "__main__":
    unittest.main()
